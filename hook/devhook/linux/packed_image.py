"""An image in one file, as enroot and Apptainer keep them: squashfs, alone or as a part of a SIF file."""

import os
import re
import shutil
import struct
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from devhook.errors import BadInput
from devhook.linux.child import SYSTEM_DIRECTORIES, find_program
from devhook.linux.files import read_attribute

_SQUASHFS = b"hsqs"
# Its magic, how many descriptors it has, and where they are.
_SIF_HEADER = struct.Struct("<32x10s46xqq")
# Its type, whether it is in use, where its data is, and for a partition the kind of that.
_SIF_DESCRIPTOR = struct.Struct("<i?12xq176x4xi376x")
_PARTITION, _PRIMARY, _MAX_DESCRIPTORS = 0x4004, 2, 4096
# Any directory would do, since only squashfuse's own namespace has the mount.
_MOUNT_POINT = "/proc/tty"
_TIME_LIMIT = 30
_TO_UNPACK = "or unpack the image, with unsquashfs or `apptainer build --sandbox`"


@contextmanager
def as_directory(path: str) -> Iterator[str]:
    """Yields a directory as it is. The kernel never parses a packed image: squashfuse does."""
    if not os.path.isfile(path):
        yield path
        return
    with open(path, "rb") as file:
        offset = _start_of_root(file.fileno())
        if offset is None or os.pread(file.fileno(), len(_SQUASHFS), offset) != _SQUASHFS:
            raise BadInput(f"{path}: not a directory, nor a .sqsh or .sif file with a plain squashfs in it")
    argv = ["unshare", "--mount", *["--map-root-user"] * bool(os.geteuid()), "setpriv", "--pdeathsig=KILL"]
    argv += [_squashfuse(path), "-f", "-o", f"offset={offset}", os.path.abspath(path), _MOUNT_POINT]
    with subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={"PATH": ":".join(SYSTEM_DIRECTORIES)},
    ) as fuse:
        try:
            yield _await_mount(fuse, path)
        finally:
            fuse.kill()


def _start_of_root(fd: int) -> int | None:
    magic, count, first = _SIF_HEADER.unpack(os.pread(fd, _SIF_HEADER.size, 0).ljust(_SIF_HEADER.size))
    if magic != b"SIF_MAGIC\0":
        return 0
    size = _SIF_DESCRIPTOR.size
    table = (
        os.pread(fd, size * count, first) if 0 < count <= _MAX_DESCRIPTORS and 0 < first < 1 << 40 else b""
    )
    rows = _SIF_DESCRIPTOR.iter_unpack(table[: len(table) // size * size])
    roots = (at for kind, is_used, at, part in rows if (kind, is_used, part) == (_PARTITION, True, _PRIMARY))
    return next((at for at in roots if 0 < at < 1 << 60), None)


def _squashfuse(path: str) -> str:
    """Apptainer's packages bring their own."""
    own = (f"{top}/libexec/apptainer/bin" for top in ("/usr", "/usr/local"))
    program = shutil.which("squashfuse") or find_program("squashfuse")
    if not (program := program or shutil.which("squashfuse_ll", path=":".join(own)) or ""):
        raise BadInput(f"{path}: reading it takes squashfuse; install that, {_TO_UNPACK}")
    return program


def _await_mount(fuse: "subprocess.Popen[bytes]", path: str) -> str:
    root, deadline = f"/proc/{fuse.pid}/root{_MOUNT_POINT}", time.monotonic() + _TIME_LIMIT
    while fuse.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):  # It has just ended.
            if re.search(rf" {_MOUNT_POINT} .* - fuse", read_attribute(f"/proc/{fuse.pid}/mountinfo")):
                return root
        time.sleep(0.002)
    fuse.kill()
    said = " ".join(fuse.communicate()[0].decode(errors="replace").split())
    raise BadInput(f"{path}: squashfuse cannot mount it ({said}); mend that, {_TO_UNPACK}")
