"""Runs before the launcher, and lets Python import from the archive that archive.py wrote.

PyInstaller's own importer reads its index an item at a time, and reopens and inflates its archive for
each module. That costs a seventh of a start.
"""

import marshal
import os
import sys

# importlib.machinery has the same classes, but it is in the archive.
from _frozen_importlib import ModuleSpec
from _frozen_importlib_external import SourcelessFileLoader

HOME: str = vars(sys)["_MEIPASS"]


def above_streams(fd: int) -> int:
    """If the caller closed a standard stream, the archive must not be read or replaced as that stream."""
    if fd > 2:
        return fd
    higher = above_streams(os.dup(fd))
    os.close(fd)
    return higher


class Archive:
    def __init__(self, path: str) -> None:
        # It stays open, so that a running program keeps its own modules when the package is upgraded.
        self.fd = above_streams(os.open(path, os.O_RDONLY))
        size = int.from_bytes(os.pread(self.fd, 4, 0))
        self.index: dict[str, tuple[int, int, bool]] = marshal.loads(os.pread(self.fd, size, 4))
        self.start = 4 + size

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.index:
            return None
        *_, is_package = self.index[name]
        # No module is at this path, but a package's data files are found from it.
        stem = f"{HOME}/{name.replace('.', '/')}"
        file = f"{stem}/__init__.pyc" if is_package else f"{stem}.pyc"
        spec = ModuleSpec(name, Loader(name, file), origin=file)
        spec.submodule_search_locations = [stem] if is_package else None
        spec.has_location = True
        return spec

    def code(self, name: str) -> object:
        offset, size, _ = self.index[name]
        return marshal.loads(os.pread(self.fd, size, self.start + offset))


class Loader(SourcelessFileLoader):
    def get_code(self, fullname: str) -> object:  # type: ignore[override]
        return ARCHIVE.code(fullname)


ARCHIVE = Archive(f"{HOME}/modules")
sys.meta_path.insert(0, ARCHIVE)
# As PyInstaller's importer would. devhook asks it how to run itself again.
vars(sys)["frozen"] = True
