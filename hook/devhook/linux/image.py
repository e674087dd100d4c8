"""A container's root filesystem, read as hostile input, and searched as its own loader would search it."""

import errno
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from devhook.linux.loader_formats import (
    MACHINE,
    PATH_MAX,
    Damaged,
    cached_paths,
    is_native_library,
    note_segments,
)
from devhook.linux.rooted import Root, fd_path

CACHE = "/etc/ld.so.cache"
MAX_CACHE = 4 << 20
MAX_ENTRIES = 16384
MAX_LOOKUPS = 4096
MAX_BYTES = 64 << 20
# Links can make one lookup cost thousands of calls. Slow storage must not count, so this is not wall time.
MAX_CPU_SECONDS = 1.0

_GNU_MACHINE = MACHINE.replace("ppc", "powerpc")
# Debian's, RHEL's, and the one that every loader has.
_LIB_NAMES = (f"lib/{_GNU_MACHINE}-linux-gnu", "lib64", "lib")


def search_path(env: Mapping[str, str], cwd: str) -> Iterator[str]:
    """The directories in LD_LIBRARY_PATH, which come before the cache."""
    if written := env.get("LD_LIBRARY_PATH"):
        for entry in dict.fromkeys(written.replace("${LIB}", "$LIB").replace(";", ":").split(":")):
            yield from dict.fromkeys(os.path.join(cwd, entry.replace("$LIB", lib)) for lib in _LIB_NAMES)


class TooMuchWork(Exception):
    """The image has used up its allowance, so nothing more can be told about it."""


class Image:
    """Only TooMuchWork is raised. A file that cannot be used reads as empty, and the reason is kept by path.

    `damage` has the image's faults, and `unreadable` the errno of the host's. Absence is in neither.
    """

    def __init__(self, root: Root, env: Mapping[str, str], cwd: str = "/") -> None:
        self.env = env
        self.damage: dict[str, str] = {}
        self.unreadable: dict[str, int] = {}
        self._root = root
        self._cwd = cwd
        self._cache: bytes | None = None
        self._lookups_left = MAX_LOOKUPS
        self._bytes_left = MAX_BYTES
        self._cpu_deadline = time.thread_time() + MAX_CPU_SECONDS

    def exists(self, path: str) -> bool:
        return self._visit(path, lambda _: None)

    def read(self, path: str, limit: int) -> bytes:
        """All of a regular file. One that is over the limit is damage."""
        content: list[bytes] = []

        def take(fd: int) -> None:
            size = self._regular_size(fd)
            if size > limit:
                raise Damaged("is too large")
            content.append(self._head(fd, size))

        self._visit(path, take)
        return b"".join(content)

    def entries(self, path: str) -> list[str]:
        names: list[str] = []

        def take(fd: int) -> None:
            # This opens with O_DIRECTORY, which turns a FIFO or a device away unopened.
            with os.scandir(fd_path(fd)) as listing:
                for entry in listing:
                    if len(names) == MAX_ENTRIES:
                        raise Damaged("has too many entries")
                    names.append(entry.name)

        self._visit(path, take)
        return sorted(names)

    def is_library(self, path: str) -> bool:
        """Whether this is a whole ELF shared object of this machine."""
        verdict: list[bool] = []

        def judge(fd: int) -> None:
            size = self._regular_size(fd)
            verdict.append(is_native_library(self._head(fd, min(size, 4096)), size))

        self._visit(path, judge)
        return any(verdict)

    def notes(self, path: str) -> bytes:
        """A library's ELF notes, one after another."""
        found: list[bytes] = []

        def take(fd: int) -> None:
            head = self._head(fd, min(self._regular_size(fd), 4096))
            found.extend(self._head(fd, min(size, 4096), start) for start, size in note_segments(head)[:8])

        self._visit(path, take)
        return b"".join(found)

    def library(self, name: str) -> str:
        """The copy that the loader takes, or "". Like the loader, this gives up at a damaged one."""
        for path in self._loader_candidates(name):
            if self.is_library(path):
                return path
            if path in self.damage:
                break
        return ""

    def libraries(self, name: str) -> Iterator[str]:
        """The loader's copy, and then that of each conda prefix, whose programs reach it by RPATH."""
        if path := self.library(name):
            yield path
        for prefix in self.prefixes():
            is_conda = prefix == self.env.get("CONDA_PREFIX") or self.exists(f"{prefix}/conda-meta")
            if is_conda and self.is_library(path := f"{prefix}/lib/{name}"):
                yield path

    def prefixes(self) -> list[str]:
        """Where the image's programs are installed: CONDA_PREFIX, and the parent of each entry of PATH."""
        parents = [entry.rstrip("/").rpartition("/")[0] for entry in self.env.get("PATH", "").split(":")]
        return [prefix for prefix in dict.fromkeys([self.env.get("CONDA_PREFIX", ""), *parents]) if prefix]

    def _loader_candidates(self, name: str) -> Iterator[str]:
        yield from (os.path.join(directory, name) for directory in search_path(self.env, self._cwd))
        yield from self._cached(name)
        for lib in _LIB_NAMES:
            yield f"/{lib}/{name}"
            yield f"/usr/{lib}/{name}"
        if self.exists(f"/lib/ld-musl-{_GNU_MACHINE}.so.1"):
            listed = os.fsdecode(self.read(f"/etc/ld-musl-{_GNU_MACHINE}.path", 65536)) or "/usr/local/lib"
            yield from (f"{entry}/{name}" for entry in listed.replace("\n", ":").split(":") if entry)

    def _cached(self, name: str) -> list[str]:
        if self._cache is None:
            self._cache = self.read(CACHE, MAX_CACHE)
        try:
            return cached_paths(self._cache, name) if self._cache else []
        except Damaged as fault:
            self.damage[CACHE] = str(fault)
            return []

    def _visit(self, path: str, use: Callable[[int], None]) -> bool:
        """Calls `use` with an O_PATH descriptor, and says whether all went well."""
        self._lookups_left -= 1
        if self._lookups_left < 0 or time.thread_time() > self._cpu_deadline:
            raise TooMuchWork
        if len(path) >= PATH_MAX:
            return False
        try:
            with self._root.open(path) as place:
                use(place.fd)
        except Damaged as fault:
            self.damage[path] = str(fault)
        except ValueError:
            pass  # No file's name has a NUL, or a character that cannot be encoded.
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
                self.unreadable[path] = error.errno or errno.EIO
        else:
            return True
        return False

    def _regular_size(self, fd: int) -> int:
        found = os.fstat(fd)
        if not stat.S_ISREG(found.st_mode) or (not found.st_blocks and self._is_kernel_interface(fd)):
            raise Damaged("is not a regular file")
        return found.st_size

    def _is_kernel_interface(self, fd: int) -> bool:
        """The files of /proc and /sys pass for regular, but reading one can block, or act on hardware."""
        return os.fstat(fd).st_dev != os.fstat(self._root.fd).st_dev and not os.fstatvfs(fd).f_blocks

    def _head(self, fd: int, size: int, start: int = 0) -> bytes:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise TooMuchWork
        # Without O_NONBLOCK, a lease on the file would hold up the open.
        opened = os.open(fd_path(fd), os.O_RDONLY | os.O_NONBLOCK)
        try:
            data = b""
            while len(data) < size and (chunk := os.pread(opened, size - len(data), start + len(data))):
                data += chunk
            return data
        finally:
            os.close(opened)


def image_at(root: str, env: Mapping[str, str], cwd: str = "/") -> Callable[[], Image]:
    """Returns a source of views of an unpacked image, each with its own budget of work."""
    opened = Root(os.open(root, os.O_PATH | os.O_DIRECTORY))
    return lambda: Image(opened, env, cwd)


def brings_libraries(mounts: Iterable[str], env: Mapping[str, str]) -> bool:
    """Says whether a mount at one of these paths could change what the image's loader finds."""
    searched = (
        "/usr/lib",
        "/usr/lib64",
        "/lib",
        "/lib64",
        *filter(None, env.get("LD_LIBRARY_PATH", "").split(":")),
    )
    return any(
        f"{tree}/".startswith(f"{path}/") or path.startswith(f"{tree}/")
        for path in mounts
        for tree in searched
    )
