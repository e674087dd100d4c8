"""Simulated hosts whose driver is NVIDIA's real one, from Debian's packages."""

import shlex
from pathlib import PurePosixPath

from devhook.samples.builder import DRIVER_VERSION, SimulatedHost
from tests.support.tools import need_tool

MULTIARCH, MULTIARCH_32 = "/usr/lib/x86_64-linux-gnu", "/usr/lib/i386-linux-gnu"
# What cuDriverGetVersion says.
HOSTS_CUDA, COMPAT_CUDA = "CUDA 12020", "CUDA 13020"
# The driver's root, and under it the directories of libraries, 32-bit libraries and programs.
LAYOUTS = {
    "ubuntu": ("", MULTIARCH, MULTIARCH_32, "/usr/bin"),
    "rhel": ("", "/usr/lib64", "/usr/lib", "/usr/bin"),
    "operator": ("/run/nvidia/driver", MULTIARCH, MULTIARCH_32, "/usr/bin"),
    "gke": ("/home/kubernetes/bin/nvidia", "/lib64", None, "/bin"),
    "gke-in-a-pod": ("/usr/local/nvidia", "/lib64", None, "/bin"),
}


def packages():
    return need_tool("nvidia-driver/ready").parent.resolve()


def version():
    return next(packages().glob("usr/lib/*/nvidia/*/libcuda.so.*.*")).name.removeprefix("libcuda.so.")


def node(model="Tesla T4", pci_id="10de:1eb8"):
    """Two GPUs, and none of the builder's empty driver files."""
    host = SimulatedHost()
    host.nvidia_driver()
    for entries in (host.files, host.links):
        for path in [path for path in entries if path.startswith("/usr/")]:
            del entries[path]
    host.files = {path: text.replace(DRIVER_VERSION, version()) for path, text in host.files.items()}
    host.node("/dev/nvidia-modeset", 195, 254)
    for bdf in ("0000:1a:00.0", "0000:1b:00.0"):
        host.gpu(bdf, model, pci_id)
    return host


def _placed(path, layout):
    """Where a layout has the file that Debian has at `path`."""
    if layout == "debian":
        return path
    root, libraries, libraries_32, programs = LAYOUTS[layout]
    name = PurePosixPath(path).name
    if path.startswith(MULTIARCH):
        return f"{root}{libraries}/{name}"
    if path.startswith(MULTIARCH_32):
        return libraries_32 and f"{root}{libraries_32}/{name}"
    if name == "nvidia-smi":
        return f"{root}{programs}/{name}"
    if layout.startswith("gke"):
        return root + path.removeprefix("/usr")
    return root + path


def install_driver(machine, layout="debian", under="", without=()):
    """Libraries are mounted read-only, which is quicker than a copy and keeps the originals safe."""
    if layout == "rhel":
        machine.write(f"{under}/usr/lib64/libc.so.6", "")
    mounts = []
    for source in packages().glob("*/**/*"):
        path = f"/{source.relative_to(packages())}"
        is_wanted = source.suffix in (".icd", ".json") or path.startswith("/usr/lib/")
        if source.is_dir() or not is_wanted or source.name.startswith(without):
            continue
        if not (target := _placed(path, layout)):
            continue
        place = machine.path(under + target)
        place.parent.mkdir(parents=True, exist_ok=True)
        if source.is_symlink():
            place.unlink(missing_ok=True)
            place.symlink_to(source.readlink())
        elif source.suffix in (".icd", ".json"):
            machine.write(under + target, source.read_bytes())
        else:
            machine.write(under + target, "")
            mounts.append(shlex.join(["mount", "-n", "--bind", "-o", "ro", str(source), under + target]))
    machine.run("sh", "-ec", "\n".join(mounts), check=True)
