"""The one seam through which devhook learns about a machine, so that a snapshot can stand in for it."""

import errno
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from devhook.linux import syscalls
from devhook.linux.files import ABSENT, list_directory, read_attribute, read_bytes
from devhook.model import Json

if TYPE_CHECKING:
    from devhook.linux.kernel_log import Line

# st_mode, st_uid, st_gid, st_rdev
Stat = tuple[int, int, int, int]
_MAX_LINKS = 40
_ACS = 0x000D


def resolve(path: str, readlink: Callable[[str], str], start: str = "") -> str:
    """Is realpath over any source of links. `start` is a real directory that the path is under."""
    pending, resolved, links = path.split("/")[::-1], start.rstrip("/"), 0
    while pending and links <= _MAX_LINKS:
        name = pending.pop()
        if name == "..":
            resolved = resolved.rpartition("/")[0]
        elif name not in ("", "."):
            if target := readlink(f"{resolved}/{name}"):
                links += 1
                resolved = "" if target.startswith("/") else resolved
                pending += target.split("/")[::-1]
            else:
                resolved += f"/{name}"
    return resolved or "/"


def _acs_control(config: bytes) -> int:
    """Follows the chain of extended capabilities. A header has an id, and the next one's place."""
    place = 0x100
    for _ in range(len(config) // 8):
        header = int.from_bytes(config[place : place + 4], "little")
        if header & 0xFFFF == _ACS:
            return int.from_bytes(config[place + 6 : place + 8], "little")
        if (place := header >> 20 & 0xFFC) < 0x100:
            break
    return 0


class Host:
    """The machine that this process runs on. What is absent reads as empty, and any other error is raised."""

    def read(self, path: str) -> str:
        return read_attribute(path)

    def entries(self, path: str) -> list[str]:
        return list_directory(path)

    def readlink(self, path: str) -> str:
        try:
            return os.readlink(path)
        except OSError as error:
            if isinstance(error, ABSENT) or error.errno == errno.EINVAL:  # The last: it is no link.
                return ""
            raise

    def realpath(self, path: str) -> str:
        # The kernel's own walk, which is several times as quick as Python's.
        fd = os.open(path, os.O_PATH)
        try:
            return os.readlink(f"/proc/self/fd/{fd}")
        finally:
            os.close(fd)

    def stat(self, path: str) -> Stat | None:
        try:
            found = os.stat(path)
        except ABSENT:
            return None
        return found.st_mode, found.st_uid, found.st_gid, found.st_rdev

    def denial(self, path: str, mode: int) -> int:
        """Why this process could not open a node: EPERM for its cgroup, EACCES for the mode, else 0."""
        code = syscalls.access(path, mode)
        if code not in (0, errno.EPERM, errno.EACCES):
            raise OSError(code, os.strerror(code), path)
        return code

    def is_nodev(self, path: str) -> bool:
        return bool(os.statvfs(path).f_flag & os.ST_NODEV)

    def is_off_bus(self, function: str) -> bool:
        """A PCI function that has gone stays in sysfs, and its config space reads as all ones."""
        try:
            with open(f"{function}/config", "rb", buffering=0) as config:
                # The revision and class: a healthy virtual function has all ones for its ids.
                return os.pread(config.fileno(), 4, 8) == b"\xff" * 4
        except ABSENT:
            return False
        except OSError as error:
            error.filename = f"{function}/config"
            raise

    def acs_control(self, port: str) -> int | None:
        """Returns a bridge's ACS control register, 0 if it has none, or None where only root may read it."""
        with suppress(OSError):
            if len(config := read_bytes(f"{port}/config")) > 64:
                return _acs_control(config)
        return None

    def kernel_log(self, pattern: str) -> "Sequence[Line]":
        """Returns the kernel's lines that start so, or none where only root may read them."""
        from devhook.linux.kernel_log import KernelLog

        log = KernelLog(pattern)
        log.close()
        return list(log.lines)

    def ask(self, topic: str, question: Callable[[], Json]) -> Json:
        """For what no file says. A snapshot keeps the answer under the topic's name."""
        return question()

    def follow(self, path: str) -> str:
        """Where a link in a real directory points."""
        target = self.readlink(path)
        return target and os.path.normpath(target if target[0] == "/" else f"{path}/../{target}")

    def link_name(self, path: str) -> str:
        return self.readlink(path).rpartition("/")[2]
