"""The NVIDIA driver's libraries and programs on the host."""

import stat
from collections.abc import Callable
from typing import TypeVar

from devhook.host import Host
from devhook.linux.loader_formats import TRIPLETS
from devhook.model.device import HostFile

T = TypeVar("T")

LIBRARIES = {
    "compute": (
        "libcuda",
        "libcudadebugger",
        "libnvidia-allocator",
        "libnvidia-compiler",
        "libnvidia-fatbinaryloader",
        "libnvidia-gpucomp",
        "libnvidia-nvvm",
        "libnvidia-nvvm70",
        "libnvidia-opencl",
        "libnvidia-pkcs11",
        "libnvidia-pkcs11-openssl3",
        "libnvidia-ptxjitcompiler",
        "libnvidia-tileiras",
    ),
    "utility": ("libnvidia-ml", "libnvidia-cfg", "libnvidia-nscq"),
    "video": ("libnvcuvid", "libnvidia-encode", "libnvidia-opticalflow", "libvdpau_nvidia"),
}
PROGRAMS = {
    "compute": ("nvidia-cuda-mps-control", "nvidia-cuda-mps-server"),
    "utility": ("nvidia-smi", "nvidia-debugdump", "nvidia-persistenced"),
}

_32_BIT = ("/i386", "/i686", "/lib32/", "/libx32/", "/32/")
# Names that programs ask for even where the host has no link by that name.
_ALWAYS = {"libcuda": ("libcuda.so.1", "libcuda.so"), "libnvidia-opticalflow": ("libnvidia-opticalflow.so",)}
# The one library whose file is not named after the driver's version.
_UNVERSIONED = {"libnvidia-nvvm70": "4"}


class Driver:
    def __init__(self, host: Host, root: str) -> None:
        self.host = host
        self.root = root.rstrip("/")
        self.version = host.read("/sys/module/nvidia/version") or next(
            (word for word in host.read("/proc/driver/nvidia/version").split() if _is_version(word)), ""
        )
        # From the site's own library directories, which matter only if the driver is nowhere else.
        self.errors: list[OSError] = []
        self.directories = list(dict.fromkeys(self.root + directory for directory in self._search_path()))

    def _search_path(self) -> list[str]:
        directories = []
        for top in (f"/usr/lib/{triplet}" for triplet in TRIPLETS):
            # Debian has a directory for each flavour of the driver: current, tesla, tesla-470.
            flavours = self.host.entries(f"{self.root}{top}/nvidia")
            directories += [top, *(f"{top}/nvidia/{flavour}" for flavour in flavours)]
        directories += ["/usr/lib64", "/lib64"]
        configured = f"{self.root}/etc/ld.so.conf.d"
        for name in self._aside(self.host.entries, configured) or ():
            text = self._aside(self.host.read, f"{configured}/{name}") or ""
            for line in (line.partition("#")[0].strip() for line in text.splitlines()):
                # 32-bit libraries have the same names.
                native = line[:1] == "/" and not any(mark in f"{line}/" for mark in _32_BIT)
                if native and self._aside(self.host.stat, f"{self.root}{line}/.") is not None:
                    directories.append(line)
        if not self.host.stat(f"{self.root}/usr/lib64/libc.so.6") or self.host.readlink(
            f"{self.root}/usr/lib64"
        ):
            directories.append("/usr/lib")
        present = [directory for directory in directories if self.host.stat(self.root + directory)]
        return present + [f"{directory}/vdpau" for directory in present]

    def _aside(self, read: Callable[[str], T], path: str) -> T | None:
        try:
            return read(path)
        except OSError as error:
            self.errors.append(error)
            return None

    def library(self, stem: str) -> HostFile | None:
        """The build of a library that matches the loaded driver."""
        name = f"{stem}.so.{_UNVERSIONED.get(stem, self.version)}"
        for directory in self.directories:
            if self._is_file(f"{directory}/{name}"):
                source = self.host.realpath(f"{directory}/{name}")
                # ldconfig names a link after the SONAME, which ends in one digit or is the file's own name.
                links = [f"{stem}.so.{digit}" for digit in range(1, 10)]
                sonames = [link for link in links if self._leads_to(f"{directory}/{link}", source)]
                names = [name, *(sonames or [f"{stem}.so.1"]), *_ALWAYS.get(stem, ())]
                return HostFile(source, tuple(dict.fromkeys(names)))
        return None

    def other_versions(self, stem: str) -> list[str]:
        names = (name for directory in self.directories for name in self.host.entries(directory))
        versions = (name.removeprefix(f"{stem}.so.") for name in names if name.startswith(f"{stem}.so."))
        return sorted(set(filter(_is_version, versions)))

    def program(self, name: str) -> HostFile | None:
        for directory in ("/usr/bin", "/usr/local/bin", "/bin"):
            path = f"{self.root}{directory}/{name}"
            if self._is_file(path):
                return HostFile(self.host.realpath(path), (name,), is_program=True)
        return None

    def _is_file(self, path: str) -> bool:
        found = self.host.stat(path)
        return found is not None and stat.S_ISREG(found[0])

    def _leads_to(self, link: str, source: str) -> bool:
        return self._is_file(link) and self.host.realpath(link) == source


def _is_version(word: str) -> bool:
    return "." in word and word.replace(".", "").isdecimal()
