"""`make demo`: a real runc container on a simulated host, once with its devices and once refused."""

import os
import shutil
import subprocess
import sys

from devhook.samples import six_adapters
from tests.support.machine import SimulatedMachine
from tests.support.oci import Bundle

REQUEST = {"MELLANOX_VISIBLE_DEVICES": "0000:82:00.0"}
LOOK = "ls -l /dev/infiniband; echo; echo in /sys/class/infiniband: $(ls /sys/class/infiniband)"


def say(text):
    print(f"\n== {text}", flush=True)


def dry_run(reason):
    say(f"This is the dry run, because {reason}")
    argv = ["prestart", "--dry-run", "--state", "examples/state.json", "--host", "six-adapters"]
    return subprocess.run([sys.executable, "-m", "devhook", *argv]).returncode


def main():
    if os.geteuid() != 0:
        return dry_run("a real container on a simulated host needs root")
    if not (shutil.which("runc") and shutil.which("busybox")):
        return dry_run("a real container needs runc and a static busybox")
    machine = SimulatedMachine(six_adapters())
    try:
        say(f"A simulated host with six adapters and devhook's {machine.build} build, in a mount namespace")
        print(machine.devhook("list").stdout, end="")
        say("A real runc container with MELLANOX_VISIBLE_DEVICES=0000:82:00.0")
        granted = Bundle(machine, **REQUEST).run(LOOK)
        print(granted.stdout + granted.stderr, end="")
        say("The same, once the host has lost /dev/infiniband/umad4")
        machine.path("/dev/infiniband/umad4").unlink()
        refused = Bundle(machine, **REQUEST).run(LOOK)
        print(f"runc exits with {refused.returncode}, and `devhook why` says:")
        print(machine.devhook("why").stdout, end="")
    finally:
        machine.close()
    return 0 if "uverbs4" in granted.stdout and "umad4 is missing" in refused.stderr else 1


if __name__ == "__main__":
    sys.exit(main())
