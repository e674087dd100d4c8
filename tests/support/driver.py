"""Stand-ins for the NVIDIA driver's libraries, built once and put on a simulated machine."""

import functools
import subprocess
import tempfile
from pathlib import Path

from .tools import REPO, need


@functools.cache
def compiled(source, *flags):
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "out")
        subprocess.run([need("gcc"), "-o", output, REPO / "tests/standins" / source, *flags], check=True)
        return output.read_bytes()


def install_libraries(machine):
    version = machine.path("/sys/module/nvidia/version").read_text().strip()
    for stem, source, *flags in (("libcuda", "libcuda.c", "-nostdlib"), ("libnvidia-ml", "nvml.c")):
        library = compiled(source, "-shared", "-fPIC", f"-Wl,-soname,{stem}.so.1", *flags)
        machine.write(f"/usr/lib64/{stem}.so.{version}", library, 0o755)


def nvml_reports(machine, host, watts=10, processes=(), extra=""):
    """`processes` are on the first GPU, each as pid, bytes and percent."""
    lines = []
    for gpu in host.nvml:
        lines.append(f"gpu 0000{gpu['bdf'].upper()} {gpu['uuid']} {int(watts * 1000)}")
        lines += [f"mig {mig['uuid']} {mig['gi']} {mig['ci']}" for mig in gpu["migs"]]
        lines += ["process {} {} {}".format(*process) for process in processes if gpu["index"] == 0]
    machine.write("/run/stand-in-nvml", "\n".join([*lines, extra]))
