"""Mount points in the image's own directories, for the paths at which a link will not do.

The vendor's own hook may serve the same root later. It mounts on programs and on libraries' full names, and
fails on a link there. A placeholder cannot be run, and is an object file for no machine, which the loader
and ldconfig pass over in silence.
"""

import errno
import os
import stat
import struct
import sys
from contextlib import suppress
from functools import cached_property

from devhook.container.holder import HOLDER, Holder
from devhook.linux.rooted import fd_path, make_mount_point, open_entry

_NAME = "placeholder"
_IDENTITY = b"\x7fELF\2" + (b"\1" if sys.byteorder == "little" else b"\2") + b"\1"
_CONTENT = (
    struct.pack("=16sHHI40x", _IDENTITY, 0, 0, 1)
    + b"\ndevhook mounts a file of a driver here. It is safe to remove while no container runs.\n"
)


class Placeholders:
    """Each is a hard link to one file, and so is never found half written."""

    def __init__(self, holder: Holder) -> None:
        self._holder = holder

    def put(self, directory: int, name: str) -> bool:
        """False if the file system will not have one."""
        try:
            original = self._original
            with suppress(OSError):
                if os.readlink(name, dir_fd=directory).startswith(f"{HOLDER}/"):
                    os.unlink(name, dir_fd=directory)
            with suppress(FileExistsError):
                os.link(fd_path(original), name, dst_dir_fd=directory, follow_symlinks=True)
        except OSError:
            return False
        return True

    @cached_property
    def _original(self) -> int:
        directory = self._holder.underneath
        with suppress(FileExistsError):
            make_mount_point(directory, _NAME)
            self._holder.root.adopt(directory, _NAME)
        entry = open_entry(directory, _NAME)
        if not stat.S_ISREG((found := os.fstat(entry)).st_mode):
            raise OSError(errno.EEXIST, "the image has something else here")
        if found.st_size != len(_CONTENT):
            # Starts that share a root write the same bytes.
            with open(os.open(fd_path(entry), os.O_WRONLY | os.O_NONBLOCK), "wb") as file:
                file.write(_CONTENT)
        return entry
