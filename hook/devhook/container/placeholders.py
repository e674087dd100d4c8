"""Mount points in the image's own directories, for the paths at which a link will not do.

The vendor's own hook may serve the same root later. It mounts on libraries' full names and on programs, and
fails on a link there. A placeholder cannot be run, and is an object file for no machine, which the loader
and ldconfig pass over in silence.
"""

import os
import struct
import sys
from contextlib import suppress

from devhook.container.driver_directory import DriverDirectory
from devhook.linux.rooted import fd_path, remove

_DRAFT, _TRIES = ".next", 8
_IDENTITY = b"\x7fELF\2" + (b"\1" if sys.byteorder == "little" else b"\2") + b"\1"
_CONTENT = (
    struct.pack("=16sHHI40x", _IDENTITY, 0, 0, 1)
    + b"\ndevhook mounts a file of a driver here. It is safe to remove while no container runs.\n"
)


def put_placeholder(driver: DriverDirectory, directory: int, name: str) -> bool:
    """It gets its name once it is whole. False if the file system will not have it."""
    for _ in range(_TRIES):
        try:
            _write_and_link(driver, directory, name)
        except FileNotFoundError:
            continue  # A start that shares the root has swept the draft away.
        except OSError as error:
            return isinstance(error, FileExistsError)
        return True
    return False


def sweep_drafts(driver: DriverDirectory) -> None:
    """A start that was killed may have left one."""
    with suppress(OSError):
        for name in os.listdir(fd_path(driver.underneath)):
            if name.endswith(_DRAFT):
                remove(name, driver.underneath)


def _write_and_link(driver: DriverDirectory, directory: int, name: str) -> None:
    draft, below = os.urandom(6).hex() + _DRAFT, driver.underneath
    fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=below)
    try:
        with open(fd, "wb", closefd=False) as file:
            file.write(_CONTENT)
        driver.root.adopt(below, draft)
        os.link(fd_path(fd), name, dst_dir_fd=directory, follow_symlinks=True)
    finally:
        os.close(fd)
        remove(draft, below)
