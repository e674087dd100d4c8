"""Every command and wrapper verb runs, so that the packaged build cannot lack what one of them loads."""

import argparse
import json
import re
import time

import pytest

from devhook.cli.parser import build_parser
from tests.support.cases import FIFTH, FIFTH_NODES
from tests.support.enroot import Enroot
from tests.support.machine import PROGRAM
from tests.support.oci import RUNTIMES, Bundle, refusal, usable
from tests.support.probed import stand_in


def commands_of(parser):
    """A command that has commands of its own counts as each of them."""
    groups = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    return [
        f"{name} {rest}".strip()
        for group in groups
        for name, command in group.choices.items()
        for rest in commands_of(command) or [""]
    ]


def test_every_command_does_its_work(machine):
    ran = set()

    def said(command, *options):
        ran.add(command)
        return machine.devhook(*command.split(), *options, check=True).stdout

    holder, refused = Bundle(machine, **FIFTH), Bundle(machine, MELLANOX_VISIBLE_DEVICES="9")
    pid = holder.start()
    refusal(refused.run())
    state = f"--state={machine.repo}/examples/state.json"

    assert "mlx5_4" in said("list")
    assert "uverbs4" in said("plan", "MELLANOX_VISIBLE_DEVICES=4")
    assert "mlx5_4" in said("check", f"--pid={pid}")
    assert holder.name in said("ps")
    assert holder.name in said("metrics")
    assert refused.name in said("why")
    assert "/dev/infiniband/uverbs4" in json.loads(said("snapshot"))["nodes"]
    assert "6 devices" in said("cdi", "--output=/run/cdi")
    assert "zz-devhook.json" in said("install", "podman")
    assert "it calls the hook" in said("doctor", "--engine=podman")
    assert "zz-devhook.json" in said("uninstall", "podman")
    assert "devices" in json.loads(said("schema", "plan"))["properties"]
    assert "uverbs4" in said("prestart", "--dry-run", "--debug", state)
    assert (
        said("monitor", "--once") == "" and "mlx5_4" in machine.path("/run/devhook/health.json").read_text()
    )
    assert "1 node with 6 RDMA devices" in said(
        "compare", machine.write("/tmp/line", said("compare", "--emit"))
    )

    enroot = Enroot(machine)
    enroot.add_hook("99-devhook.sh", f"#!/bin/sh\nexec {PROGRAM} enroot --debug\n")
    assert {"uverbs4", "rdma_cm"} <= usable(enroot.start(**FIFTH, ENROOT_RESTRICT_DEV="y"))
    ran.add("enroot")

    machine.write("/srv/work/lib/libibverbs.so.1", stand_in())
    assert "(mlx5_4): passed" in machine.devhook("test", env={"LD_LIBRARY_PATH": "/srv/work/lib"}).stdout
    ran.add("test")

    assert said("slurm", "health", "--no-drain") == ""
    machine.path("/dev/infiniband/uverbs0").unlink()
    assert "uverbs0 is missing" in machine.devhook("slurm", "prolog", "--no-drain").stdout

    # Only the agent's own build has its libraries, and tests/kubernetes runs that.
    expected = "has no agent" if machine.build == "packaged" else "only with the packaged build"
    assert expected in machine.devhook("agent", "--copy-to=/var/lib/devhook").stderr
    ran.add("agent")

    assert ran == set(commands_of(build_parser())), "run each new command above"


def verbs_of(machine, runtime):
    listing = (
        machine.run(runtime, "--help", check=True).stdout.partition("COMMANDS:\n")[2].partition("\n\n")[0]
    )
    return set(re.findall(r"(?m)^\s+([a-z]+)", listing)) - {"help"}


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_every_verb_works_through_the_wrapper(machine, runtime):
    bundle, once = Bundle(machine, runtime, **FIFTH), Bundle(machine, runtime, **FIFTH)
    real, name = bundle.runtime[0], bundle.name
    offered, ran = verbs_of(machine, real), {"run", "create", "exec"}

    def said(verb, *arguments, **options):
        ran.add(verb)
        return bundle.call(verb, *arguments, **options).stdout

    def status():
        return json.loads(said("state", name))["status"]

    assert usable(once.through_wrapper().run()) == FIFTH_NODES
    bundle.through_wrapper().save("sleep 100")
    # The container inherits these streams, and would hold a pipe open.
    detached = ("sh", "-c", 'exec "$@" </dev/null >/tmp/created 2>&1', "sh")
    created = machine.run(*detached, *bundle.runtime, "create", "--bundle", bundle.directory, name)
    try:
        assert created.returncode == 0, machine.path("/tmp/created").read_text()
        assert status() == "created" and name in said("list")
        said("start", name)
        assert json.loads(said("state", name))["pid"] in json.loads(said("ps", "--format=json", name))
        said("pause", name)
        assert status() == "paused"
        said("resume", name)
        assert status() == "running"
        resources = {"devices": [{"allow": False, "access": "rwm"}], "cpu": {"shares": 512}}
        said("update", "--resources", "-", name, stdin=json.dumps(resources))
        assert usable(bundle.exec()) == FIFTH_NODES
        if "events" in offered:
            assert json.loads(said("events", "--stats", name))["id"] == name
        said("kill", name, "KILL")
        deadline = time.monotonic() + 10
        while status() != "stopped":
            assert time.monotonic() < deadline
            time.sleep(0.05)
        said("delete", name)
        assert name not in said("list")
    finally:
        machine.run(real, *bundle.runtime[2:], "delete", "--force", name)
    said("spec", cwd="/tmp")
    assert "ociVersion" in json.loads(machine.path("/tmp/config.json").read_text())
    if "features" in offered:
        assert said("features") == machine.run(real, "features").stdout
    # Doing these takes CRIU, or a mount API that older kernels lack, so they only have to reach the runtime.
    for verb in offered & {"checkpoint", "restore", "mounts"}:
        assert said(verb, "--help") == machine.run(real, verb, "--help").stdout != ""

    assert ran == offered, "run each new verb above"
