"""Runs before the launcher, and lets Python import from the archive that archive.py wrote.

PyInstaller's own importer reads its index an item at a time, and reopens and inflates its archive for
each module. That costs a seventh of a start.
"""

import _thread
import marshal
import os
import sys

# importlib.machinery has the same classes, but it is in the archive.
from _frozen_importlib import ModuleSpec
from _frozen_importlib_external import EXTENSION_SUFFIXES, SourcelessFileLoader, spec_from_file_location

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
            # Python's own search would list each directory on its path first.
            file = f"{HOME}/python3.{sys.version_info.minor}/lib-dynload/{name}{EXTENSION_SUFFIXES[0]}"
            is_there = "." not in name and os.access(file, os.F_OK)
            return spec_from_file_location(name, file) if is_there else None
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


def find_and_load(name: str, import_: object) -> object:
    """Python's own takes locks and tries each finder, which for a hundred modules is a tenth of a start."""
    parent, _, child = name.rpartition(".")
    is_plain = not (_thread._count() or name in sys.modules or (parent and parent not in sys.modules))
    if not (is_plain and name in ARCHIVE.index and (spec := ARCHIVE.find_spec(name))):
        return USUAL_FIND_AND_LOAD(name, import_)
    module = sys.modules[name] = type(sys)(name)
    vars(module).update(__spec__=spec, __loader__=spec.loader, __file__=spec.origin, __package__=spec.parent)
    if spec.submodule_search_locations:
        module.__path__ = spec.submodule_search_locations
    try:
        exec(ARCHIVE.code(name), vars(module))  # type: ignore[arg-type]
    except BaseException:
        sys.modules.pop(name, None)
        raise
    if parent:
        setattr(sys.modules[parent], child, sys.modules[name])
    return sys.modules[name]


# The build leaves it out, and this spares the search for it.
sys.modules["_bisect"] = None  # type: ignore[assignment]
ARCHIVE = Archive(f"{HOME}/modules")
sys.meta_path.insert(0, ARCHIVE)
BOOTSTRAP = vars(sys.modules["_frozen_importlib"])
USUAL_FIND_AND_LOAD, BOOTSTRAP["_find_and_load"] = BOOTSTRAP["_find_and_load"], find_and_load
# As PyInstaller's importer would. devhook asks it how to run itself again.
vars(sys)["frozen"] = True
