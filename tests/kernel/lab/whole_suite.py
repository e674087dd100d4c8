"""Runs pytest, with the arguments given, in a guest with cgroup v2. There a cluster has the newest Slurm.

The guest's pytest loads this module as a plugin.
"""

import os
import shlex
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.kernel.lab import layout
from tests.kernel.lab.batch import CONSOLE_LINES, compile_project
from tests.kernel.lab.kernels import fetch_kernel
from tests.kernel.lab.qemu import run_machine
from tests.support.tools import REPO

BOOT = "6.12-v2"
OUTPUT, STATUS = "output", "status"
HARDWARE = (
    *("-m", "4G", "-smp", "2"),
    # While the guest is busy its clock counts instructions. So the time limits of devhook, Slurm and the
    # tests hold as on real hardware, however slow the emulation is.
    *("-icount", "shift=0"),
    # With that, QEMU 7.2 can leave wrong flags after cmpxchg16b, which crashes the kernel's allocator.
    *("-cpu", "qemu64,cx16=off"),
)
# For Apptainer. A simulated machine's /dev has no node whose opening would load them.
MODULES = ("fuse", "squashfs", "loop")


def pytest_runtest_logreport(report):
    """A run is long, so this does not wait for its end."""
    if report.failed:
        print(f"\n{report.longreprtext}", flush=True)


def script(arguments):
    environment = {name: os.environ[name] for name in ("CI", "PYXIS") if name in os.environ} | {
        layout.BOOT_VARIABLE: BOOT,
        "DEVHOOK_TEST_BUILD": "packaged",
        "HOME": "/root",
        "LANG": "C.UTF-8",
        "PATH": os.environ["PATH"],
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TMPDIR": "/scratch",
    }
    command = ["env", *(f"{name}={value}" for name, value in environment.items())]
    command += [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-p", __spec__.name]
    command += ["-v", "--color=no", "--tb=short", *arguments]
    steps = (["cd", str(REPO)], ["modprobe", "--all", *MODULES], command)
    return (
        f"exec >>{layout.EXCHANGE / OUTPUT} 2>&1\n"
        f"{' && '.join(map(shlex.join, steps))}\n"
        f"echo $? >{layout.EXCHANGE / STATUS}\n"
    )


def follow(file, guest):
    with file.open("rb") as output:
        has_ended = False
        while not has_ended:
            time.sleep(0.2)
            has_ended = guest.done()
            sys.stdout.buffer.write(output.read())
            sys.stdout.buffer.flush()


def main(arguments):
    series, cgroup_version = layout.BOOTS[BOOT]
    kernel, patience = fetch_kernel(series), float(os.environ.get("DEVHOOK_GUEST_TIMEOUT", 900))
    compile_project(REPO)
    with tempfile.TemporaryDirectory(prefix="devhook-guest-") as folder, ThreadPoolExecutor(1) as pool:
        exchange = Path(folder)
        (exchange / "run-tests").write_text(script(arguments))
        (exchange / OUTPUT).touch()
        guest = pool.submit(run_machine, kernel, cgroup_version, exchange, patience, OUTPUT, HARDWARE)
        follow(exchange / OUTPUT, guest)
        ending = guest.result()
        if (exchange / STATUS).exists():
            return int((exchange / STATUS).read_text())
        console = (exchange / "console").read_text(errors="replace").splitlines()[-CONSOLE_LINES:]
        return "\n".join((f"\nThe guest {ending} without finishing. Console:", *console))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
