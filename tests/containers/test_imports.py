"""Imports are most of what the hook costs, so its success path is held to a list."""

import pytest

from devhook.samples import VGPU_UUIDS, amd_slingshot, gpu_node
from tests.support.enroot import Enroot
from tests.support.machine import PROGRAM
from tests.support.oci import Bundle, usable

# It puts a program of its own in front of the source.
pytestmark = pytest.mark.source_only

# Beside what `import os` brings, and with each one's private helpers.
ALLOWED = {
    *(
        "collections",
        "contextlib",
        "copyreg",
        "enum",
        "functools",
        "itertools",
        "json",
        "keyword",
        "operator",
    ),
    *("re", "reprlib", "types", "typing", "warnings"),
    *("bisect", "ctypes", "errno", "fcntl", "gc", "pwd", "select", "signal", "struct", "time"),
}
FOR_A_POLICY = {"tomllib", "datetime", "math", "string", "__future__"}
# Ours that only people's commands and refusals need.
SLOW = {"cli", "events", "judge", "metrics", "nvml", "reports", "samples", "snapshot", "survey"}
REQUEST = {
    "MELLANOX_VISIBLE_DEVICES": "0",
    "NVIDIA_VISIBLE_DEVICES": f"0,{VGPU_UUIDS[0]}",
    # This draws a warning.
    "NCCL_IB_HCA": "mlx5_1",
}

LOGGING_PROGRAM = """#!{python} -IS
import os, sys
log, ours = os.open("/tmp/imports", os.O_WRONLY | os.O_CREAT | os.O_APPEND), os.stat("/proc/self/ns/mnt")

def note(event, arguments):
    if event == "import":
        place = "outside" if os.path.samestat(ours, os.stat("/proc/self/ns/mnt")) else "inside"
        os.write(log, f"{{place}} {{arguments[0]}}\\n".encode())

sys.path.insert(0, "/srv/repo/hook")
sys.addaudithook(note)
from devhook.main import main
main()
"""


@pytest.mark.parametrize(
    ("route", "cgroup_version", "has_policy"),
    [("enroot", None, True), ("prestart", None, False), ("prestart", 2, True)],
)
def test_success_path_imports_only_what_is_listed(simulate, route, cgroup_version, has_policy):
    host = gpu_node()
    host.function("0000:05:00.0", "10de:1e30", "0x030200", "vgpu")
    host.mdev("0000:05:00.0", VGPU_UUIDS[0], "nvidia-258", "GRID RTX6000-3Q", 70)
    host.nodes["/dev/vfio/70"]["mode"] = 0o666
    machine = simulate(host, cgroup_version)
    if has_policy:
        machine.set_policy('deny = ["mlx5_1"]\n[checks]\nmemlock = "warn"  # here\n[expect]\nmellanox = 2\n')
    machine.write(PROGRAM, LOGGING_PROGRAM.format(python=machine.python), 0o755)

    done = (
        Enroot(machine).start(**REQUEST, ENROOT_RESTRICT_DEV="y")
        if route == "enroot"
        else Bundle(machine, **REQUEST).run()
    )

    assert {"uverbs0", "nvidia0", "vfio/70"} <= usable(done)
    places, modules = zip(*map(str.split, machine.path("/tmp/imports").read_text().splitlines()), strict=True)
    others = {
        name.partition(".")[0] for name in modules if name == "__future__" or not name.startswith("_")
    } - {"devhook"}
    assert others <= (ALLOWED | FOR_A_POLICY if has_policy else ALLOWED)
    assert not SLOW & {part for name in modules if name.startswith("devhook.") for part in name.split(".")}
    assert "devhook: warning: NCCL_IB_HCA" in done.stderr
    assert set(places) == {"outside"}


@pytest.mark.parametrize("asks", [False, True])
def test_family_is_loaded_only_for_a_request_that_needs_it(simulate, asks):
    machine = simulate(amd_slingshot() if asks else gpu_node())
    machine.write(PROGRAM, LOGGING_PROGRAM.format(python=machine.python), 0o755)
    gpus, adapters = ("AMD", "CXI") if asks else ("NVIDIA", "RDMA")

    done = Bundle(machine, **{f"{gpus}_VISIBLE_DEVICES": "0", f"{adapters}_VISIBLE_DEVICES": "auto"}).run()

    assert ("cxi0" if asks else "uverbs0") in usable(done)
    modules = machine.path("/tmp/imports").read_text().split()[1::2]
    assert (
        any(name.startswith(("devhook.families.amd.", "devhook.families.cxi.")) for name in modules) == asks
    )
    assert {name.partition(".")[0] for name in modules if name[0] != "_"} <= {*ALLOWED, "devhook"}
    assert not SLOW & {part for name in modules if name.startswith("devhook.") for part in name.split(".")}
