"""One start on each route, with an error at each of its opens, reads, listings and look-ups in turn.

`make test` takes a sample of the calls, and `make test-faults` all of them.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from devhook.samples import VGPU_UUIDS
from devhook.samples.builder import SimulatedHost
from tests.support.crashes import crashes
from tests.support.driver import compiled
from tests.support.enroot import Enroot
from tests.support.machine import GUARD
from tests.support.oci import Bundle, shown, usable
from tests.support.tools import REPO

SAMPLE = 0 if os.environ.get("DEVHOOK_TEST_EVERY_CALL") else 12
FAIL_CALL = "/usr/local/bin/fail-call"
REQUEST = {
    "MELLANOX_VISIBLE_DEVICES": "all,^mlx5_0",
    "NVIDIA_VISIBLE_DEVICES": "0",
    "NVIDIA_DRIVER_CAPABILITIES": "compute",
    "VFIO_VISIBLE_DEVICES": VGPU_UUIDS[0],
}
NODES = {"uverbs1", "umad1", "rdma_cm", "nvidia0", "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"}
NODES |= {"vfio/70", "vfio/vfio"}
# The loader's and the interpreter's calls. They fail before devhook runs, or inside an import.
OWN_CODE = ("/usr/lib/devhook", "/srv/repo", "/srv/site", "/srv/venv", "/python3", "/locale", "/gconv")


def small_host():
    host = SimulatedHost()
    host.nvidia_driver()
    host.gpu("0000:10:00.0")
    for bdf in ("0000:20:00.0", "0000:21:00.0"):
        host.mellanox(bdf)
    host.function("0000:30:00.0", "8086:56c0", "0x038000", "i915")
    host.mdev("0000:30:00.0", VGPU_UUIDS[0], "i915-1", "small", 70)
    for node in host.nodes.values():
        node["mode"] = 0o666
    return host


def starter(machine, route):
    """A function that starts a container, with the hook run by way of a command."""
    if route == "enroot":
        enroot = Enroot(machine)
        guard = machine.write("/srv/work/guard", (REPO / "enroot/hooks.d/99-devhook.sh").read_text(), 0o755)
        enroot.add_hook("99-devhook.sh", f"#!/bin/sh\nexec $BY_WAY_OF {guard}\n")
        return lambda way: enroot.start(**REQUEST, ENROOT_RESTRICT_DEV="y", BY_WAY_OF=" ".join(way))

    def start(way):
        bundle = Bundle(machine, **REQUEST)
        bundle.hooks["prestart"] = [{"path": way[0], "args": [*way, GUARD]}]
        done = bundle.through_wrapper().run(before=way) if route == "wrapper" else bundle.run()
        machine.run("rm", "-rf", bundle.directory, check=True)
        return done

    return start


def is_own_code(call):
    return any(mark in call for mark in OWN_CODE)


@pytest.mark.parametrize(
    ("route", "cgroup_version"), [("hook", None), ("hook", 2), ("wrapper", None), ("enroot", None)]
)
def test_each_failing_call_gives_the_whole_set_or_its_own_error(simulate, route, cgroup_version):
    machine = simulate(small_host(), cgroup_version)
    machine.set_policy('[rdma]\nissm = "never"\n')
    machine.write(FAIL_CALL, compiled("fail-call.c", "-pthread", "-static"), 0o755)
    start, before = starter(machine, route), machine.state()
    machine.may_crash = True  # The interpreter does when it cannot load. Each start is judged below.

    def attempt(nth):
        done = start([FAIL_CALL, str(nth), f"/tmp/calls-{nth}"])
        return done, machine.path(f"/tmp/calls-{nth}").read_text().splitlines()

    attempt(0)  # The first start makes the directories for records, and links in a root that lasts.
    calls = attempt(0)[1]
    # Until the hook reads its input, only the loader and the interpreter have run.
    first = next(
        n for n, call in enumerate(calls, 1) if "pipe:" in call or call.endswith(("environment", ".json"))
    )
    numbers = [n for n, call in enumerate(calls, 1) if not SAMPLE or (n >= first and not is_own_code(call))]
    numbers = numbers[:: len(numbers) // SAMPLE if SAMPLE else 1]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(attempt, numbers))

    wrong, refused = [], 0
    for nth, (done, made) in zip(numbers, results, strict=True):
        call = "".join(made[nth - 1 : nth])
        if done.returncode == 0:
            right = usable(done) == NODES and shown(done) == {"mlx5_1", "uverbs1", "umad1", "issm1"}
            right = right and not crashes(done.stderr)
        else:
            refused += 1
            is_clear = explains(done, call) and not crashes(done.stderr)
            right = "node " not in done.stdout and (nth < first or is_own_code(call) or is_clear)
        if not right:
            wrong.append(f"call {nth}, {call}: {done.stdout}{done.stderr}")
    print(f"{len(numbers)} calls failed in turn: {refused} refusals, {len(numbers) - refused} whole starts")
    assert not wrong, "\n".join(wrong)
    assert refused and machine.state() == before


def explains(done, call):
    """A file can be named by any path that leads to it, and one with no name by what it was for."""
    name = call.rpartition("/")[2].rpartition(" ")[2]
    # A draft is named by the file that it is to become, and a library by the link that leads to it.
    name = re.sub(r"^\.(.*)\.[0-9a-f]+\.tmp$|(.*\.so)\..*", r"\1\2", name)
    by_link = name == ".devhook-driver" and "/usr/lib/lib" in done.stderr
    named = name in done.stderr or by_link or "pipe:" in name or name.isdecimal()
    return named and "Input/output error" in done.stderr
