"""Where the driver's files are on the host."""

import stat
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TypeVar

from devhook.families.nvidia import OTHER_ROOTS
from devhook.host import Host, resolve
from devhook.linux.loader_formats import TRIPLETS

T = TypeVar("T")
_32_BIT = ("/i386", "/i686", "/lib32/", "/libx32/", "/32/")


def driver_version(host: Host) -> str:
    words = host.read("/sys/module/nvidia/version") or host.read("/proc/driver/nvidia/version")
    return next(filter(_is_version, words.split()), "")


def find_driver(host: Host, root: str) -> "Driver":
    version = driver_version(host)
    own = Driver(host, root, version)
    if root != "/" or own.is_installed():
        return own
    others = (Driver(host, other, version) for other in OTHER_ROOTS if own.aside(host.stat, other))
    return next(filter(Driver.is_installed, others), own)


class Driver:
    """Methods that take a path take it from the driver's root, and return the host's real path or ""."""

    def __init__(self, host: Host, root: str, version: str) -> None:
        self.host, self.root, self.version = host, root.rstrip("/"), version
        # From places that matter only if the driver is nowhere else.
        self.errors: list[OSError] = []
        self.directories = self._present(self._library_directories())

    def is_installed(self) -> bool:
        return bool(self.library("libnvidia-ml") or self.library("libcuda"))

    def _library_directories(self) -> list[str]:
        directories = [*self._multiarch(TRIPLETS), "/usr/lib64", "/lib64"]
        configured = f"{self.root}/etc/ld.so.conf.d"
        for name in self.aside(self.host.entries, configured) or ():
            text = self.aside(self.host.read, f"{configured}/{name}") or ""
            for line in (line.partition("#")[0].strip() for line in text.splitlines()):
                # 32-bit libraries have the same names.
                native = line[:1] == "/" and not any(mark in f"{line}/" for mark in _32_BIT)
                if native and self.aside(self.host.stat, f"{self.root}{line}/.") is not None:
                    directories.append(line)
        return directories if self._has_lib64 else [*directories, "/usr/lib"]

    @cached_property
    def directories_32(self) -> list[str]:
        return self._present(
            [*self._multiarch(["i386-linux-gnu"]), "/usr/lib32", *["/usr/lib"] * self._has_lib64]
        )

    @cached_property
    def _has_lib64(self) -> bool:
        """If so, /usr/lib is for 32-bit libraries."""
        lib64 = f"{self.root}/usr/lib64"
        return bool(self.host.stat(f"{lib64}/libc.so.6")) and not self.host.readlink(lib64)

    def _multiarch(self, triplets: Iterable[str]) -> list[str]:
        return [
            place
            for triplet in triplets
            for place in (f"/usr/lib/{triplet}", *self.flavours(f"/usr/lib/{triplet}"))
        ]

    def flavours(self, top: str) -> list[str]:
        """Debian has a directory for each flavour of the driver: current, tesla, tesla-470."""
        return [f"{top}/nvidia/{name}" for name in self.host.entries(f"{self.root}{top}/nvidia")]

    def _present(self, directories: list[str]) -> list[str]:
        present = [
            directory for directory in dict.fromkeys(directories) if self.host.stat(self.root + directory)
        ]
        return present + [f"{top}/vdpau" for top in present if self.host.stat(f"{self.root}{top}/vdpau")]

    def aside(self, read: Callable[[str], T], path: str) -> T | None:
        try:
            return read(path)
        except OSError as error:
            self.errors.append(error)
            return None

    def find(self, paths: Iterable[str], kinds: tuple[int, ...] = (stat.S_IFREG,)) -> str:
        for path in paths:
            # An absolute link leads to somewhere in the driver's own root.
            real = (
                self.root + resolve(path, lambda part: self.host.readlink(self.root + part))
                if self.root
                else path
            )
            if (found := self.host.stat(real)) and stat.S_IFMT(found[0]) in kinds:
                return self.host.realpath(real)
        return ""

    def library(self, stem: str, suffix: str = "", is_32_bit: bool = False) -> str:
        """By default, the build that matches the loaded driver."""
        directories = self.directories_32 if is_32_bit else self.directories
        return self.find(f"{directory}/{stem}.so.{suffix or self.version}" for directory in directories)

    def libraries(self, is_32_bit: bool = False) -> dict[str, list[str]]:
        """Each library that ends in the loaded driver's version, with the numbers that its links end in."""
        names = set(self._names(self.directories_32) if is_32_bit else self._native_names)
        suffix = f".so.{self.version}"
        stems = sorted(name.removesuffix(suffix) for name in names if self.version and name.endswith(suffix))
        # A SONAME has one digit here, and trying each is quicker than a search among thousands of names.
        return {stem: [n for n in "0123456789" if f"{stem}.so.{n}" in names] for stem in stems}

    @cached_property
    def _native_names(self) -> list[str]:
        return self._names(self.directories)

    def _names(self, directories: list[str]) -> list[str]:
        real = dict.fromkeys(self.host.realpath(self.root + directory) for directory in directories)
        return [name for directory in real for name in self.aside(self.host.entries, directory) or ()]

    def other_versions(self, stem: str) -> list[str]:
        names = self._native_names
        versions = (name.removeprefix(f"{stem}.so.") for name in names if name.startswith(f"{stem}.so."))
        return sorted(set(filter(_is_version, versions)))

    @cached_property
    def _program_directories(self) -> list[str]:
        return ["/usr/bin", "/usr/local/bin", "/bin", "/usr/sbin", *self.flavours("/usr/lib")]

    def program(self, name: str) -> str:
        return self.find(f"{directory}/{name}" for directory in self._program_directories)


def _is_version(word: str) -> bool:
    return "." in word and word.replace(".", "").isdecimal()
