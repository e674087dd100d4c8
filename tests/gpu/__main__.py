"""`make test-gpu`: real containers on this machine's NVIDIA GPU. Arguments name the steps to run.

Such a machine may have no network, so this package imports only the standard library.
"""

import glob
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

from .outcomes import Failed, Skipped
from .rig import DEVHOOK, Rig
from .steps import STEPS


def lacks(runc):
    if os.geteuid() != 0:
        yield "root, to start containers"
    if not os.access(DEVHOOK, os.X_OK):
        yield f"{DEVHOOK}: run `make bundle` where there is a network, and bring dist/devhook"
    if not runc:
        yield "runc: put one on PATH, or name it with RUNC="


def say(outcome, name, text):
    first, _, rest = str(text).strip().partition("\n")
    print(f"{outcome:8}{name}: {first}", flush=True)
    if rest:
        print(textwrap.indent(rest, " " * 8), flush=True)


def passes(name, step):
    try:
        say("ok", name, step())
    except Skipped as reason:
        say("skipped", name, reason)
    except (Failed, OSError, subprocess.SubprocessError) as reason:
        say("failed", name, reason)
        return False
    return True


def main(names):
    if set(names) - set(STEPS):
        print(f"the steps are {', '.join(STEPS)}", file=sys.stderr)
        return 2
    # Not asked of devhook, or one that overlooked a GPU would pass.
    if not glob.glob("/proc/driver/nvidia/gpus/*") + glob.glob("/dev/nvidia[0-9]*"):
        say("skipped", "all", "no NVIDIA GPU is in /proc/driver/nvidia/gpus or /dev")
        return 0
    runc = shutil.which(os.environ.get("RUNC") or "runc")
    if missing := list(lacks(runc)):
        for each in missing:
            say("failed", "set-up", f"needs {each}")
        return 1
    rig = Rig(Path(runc).resolve())
    # Unless the root lacks the driver, no other step says anything about devhook.
    if not (passes("set-up", rig.set_up) and passes("no-driver", rig.prove_driverless)):
        return 1
    results = [passes(name, lambda name=name: STEPS[name](rig)) for name in names or STEPS]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
