"""Containers' roots: overlays of this machine's own files, less the driver."""

import glob
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.syscalls import checked, libc, mount

from .outcomes import require

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
PROGRAMS = "/gpu-test"
# An overlay shows one filesystem, and a virtual environment may be on another, so these are mounted.
PYTHON_HOMES = sorted({sys.prefix, sys.base_prefix} - {"/", "/usr", "/usr/local"})
DRIVER_TREES = ("/usr/local/nvidia", "/home/kubernetes/bin/nvidia", "/usr/lib/nvidia", "/usr/lib/*/nvidia")
DRIVER_FILES = ("libcuda.so*", "libcudadebugger.so*", "libnvcuvid.so*", "libnvidia-*", "nvidia-*")


class Roots:
    def __init__(self, directory):
        template = _overlay(directory, "/")
        # Inside a chroot, no absolute link can lead a removal to the machine's own files.
        child = multiprocessing.get_context("fork").Process(target=_prepare, args=(template,))
        child.start()
        child.join()
        require(child.exitcode == 0, "could not take the driver out of the containers' root")
        shutil.copytree(Path(__file__).with_name("inside"), f"{template}{PROGRAMS}")
        for path in (Path(f"{template}{PROGRAMS}"), *Path(f"{template}{PROGRAMS}").iterdir()):
            path.chmod(0o755)
        checked(libc.umount(bytes(template)), template)
        self.layers = f"{directory}/upper:/"

    def make(self, directory):
        """A new one each time, so that no container gains from what devhook did for the last."""
        return _overlay(directory, self.layers)


def _overlay(directory, layers):
    upper, work, root = (directory / name for name in ("upper", "work", "rootfs"))
    for path in (upper, work, root):
        path.mkdir(parents=True)
    mount("overlay", root, "overlay", options=f"lowerdir={layers},upperdir={upper},workdir={work}")
    return root


def _prepare(root):
    os.chroot(root)
    os.chdir("/")
    _remove_driver()
    # A user must reach Python even if it is in root's home.
    for home in PYTHON_HOMES:
        os.makedirs(home, exist_ok=True)
        for directory in (*Path(home).parents, *Path(home).resolve().parents):
            directory.chmod(directory.stat().st_mode | 0o001)


def _remove_driver():
    listing = subprocess.check_output(["ldconfig", "-p"], env={"PATH": PATH}, text=True)
    cached = re.findall(r"(?m)=> (.*)/[^/\n]*$", listing)
    directories = {*cached, "/usr/lib", "/usr/lib64", *PATH.split(":")}
    for pattern in (*DRIVER_TREES, *(f"{each}/{name}" for each in directories for name in DRIVER_FILES)):
        for path in glob.glob(pattern):
            (shutil.rmtree if os.path.isdir(path) and not os.path.islink(path) else os.unlink)(path)
    # Triton reads the cache, so an entry that was left over would hide that devhook made none.
    subprocess.run(["ldconfig", "-X"], env={"PATH": PATH}, check=True, capture_output=True)
