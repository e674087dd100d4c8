"""Debian's real libibverbs, providers and programs, for a busybox image."""

import functools
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

from .tools import missing, need

LIBRARIES = f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}"
LIBIBVERBS = f"{LIBRARIES}/libibverbs.so.1"


def plugin(provider):
    """The provider's path, which is the same in the image as here."""
    found = next(Path(LIBRARIES, "libibverbs").glob(f"lib{provider}-rdmav*.so"), None)
    return str(found or missing("ibverbs-providers"))


@functools.cache
def needed_by(*files):
    """The loader and the libraries that these files need, in one run of ldd, since a guest is slow."""
    listing = subprocess.run([need("ldd"), *files], capture_output=True, text=True, check=True).stdout
    return set(re.findall(r"(/\S+) \(0x", listing))


def add_verbs(machine, rootfs, providers=("mlx5",), programs=()):
    """Programs go in /bin. There is no ld.so.cache, and each file is a copy that a test may damage.

    A shared provider gets no lib<provider>.so.1 unless a program links it, so removing its plugin or its
    .driver file takes it away.
    """
    top = machine.path(rootfs)
    if not os.path.exists(LIBIBVERBS):
        missing("libibverbs1")
    plugins = [plugin(provider) for provider in providers]
    sources = [need(program) for program in programs]
    copies = {path: path for path in (LIBIBVERBS, *plugins)}
    for path in needed_by(LIBIBVERBS, *plugins, *sources):
        is_loader = os.path.basename(path).startswith("ld")
        copies[path if is_loader else f"{LIBRARIES}/{os.path.basename(path)}"] = path
    copies |= {f"/bin/{os.path.basename(source)}": source for source in sources}
    copies |= {path: path for path in (f"/etc/libibverbs.d/{provider}.driver" for provider in providers)}
    (top / "etc/libibverbs.d").mkdir(parents=True, exist_ok=True)
    for path, source in copies.items():
        target = top / path.lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        # From out here, a link that the image already has would lead to this machine's own file.
        target.unlink(missing_ok=True)
        shutil.copy(source, target)
