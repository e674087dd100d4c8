"""A container's copy of the packaged build, for the probe: read-only mounts on a tmpfs of its own."""

import os
import sys
from collections.abc import Mapping

from devhook.linux import syscalls
from devhook.linux.files import read_attribute
from devhook.linux.rooted import Root, bind, make_mount_point
from devhook.probe import GLIBC, GLIBC_PARTS, IN_DEV, LOADER

_LIBC = "libc.so.6"


def sources() -> dict[str, str]:
    """Returns the host's file for each name in the copy."""
    mapped = [
        line[line.find("/") :] for line in read_attribute("/proc/self/maps").splitlines() if "/" in line
    ]
    loader, libc = (
        next(path for path in mapped if os.path.basename(path).startswith(starts))
        for starts in (("ld-", "ld64."), ("libc.so", "libc-"))
    )
    build = {name: f"{os.path.dirname(sys.executable)}/{name}" for name in ("devhook", "_internal")}
    glibc = {f"{GLIBC}/{name}": f"{os.path.dirname(libc)}/{name}" for name in (_LIBC, *GLIBC_PARTS)}
    return {**build, LOADER: loader, **glibc}


def mount_copy(root: Root, place: str, files: Mapping[str, str], label: str = "") -> None:
    """For a process in the container's mount namespace."""
    with (
        root.open(os.path.dirname(place)) as above,
        root.open(place, above.fd if place == IN_DEV else None) as at,
    ):
        root.cover(at, label, size="8m")
    with root.open(place) as top:
        for name, source in files.items():
            directory, name = os.path.split(name)
            with root.open(f"{place}/{directory}", top.fd) as parent:
                make_mount_point(parent.fd, name, os.path.isdir(source))
                bind(source, parent.fd, name, read_only=True)


def remove_copy(place: str, top: int, above: int) -> None:
    """Goes by descriptors, since the container's processes have had the chance to change its paths."""
    os.fchdir(top)
    syscalls.detach(".")
    if place == IN_DEV:
        os.rmdir(os.path.basename(place), dir_fd=above)
