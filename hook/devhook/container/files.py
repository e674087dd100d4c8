"""The driver's files, put wherever programs look for them. Nothing of the image's is run."""

import errno
import os
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial

from devhook.container.access import Access
from devhook.container.driver_directory import DRIVER_DIRECTORY, DriverDirectory, held_name
from devhook.container.libraries import (
    content_of,
    libc_directory,
    libc_directory_32,
    rival_paths,
    role_of,
)
from devhook.container.loader_cache import add_to_cache
from devhook.container.placeholders import put_placeholder, sweep_drafts
from devhook.errors import explain
from devhook.linux.rooted import Place, Root, make_mount_point, same_mount
from devhook.model.checks import DEGRADED, PARTIAL
from devhook.model.device import LIBRARY, LIBRARY_32, PROGRAM, REPLACEMENT, HostFile

_MAX_TEXT = 4096
_PROGRAMS, _OTHER_PROGRAMS = "/usr/bin", ("/usr/local/bin", "/bin", "/usr/local/sbin", "/usr/sbin", "/sbin")


def add_files(root: Root, files: Sequence[HostFile], container: Access) -> list[str]:
    """Returns what went wrong with those that the container can start without."""
    return _Provider(root, container).provide(files)


class _Provider:
    def __init__(self, root: Root, container: Access) -> None:
        self.root, self.container = root, container
        self.driver = DriverDirectory(root, container.mount_label)
        sweep_drafts(self.driver)
        self.names: set[str] = set()
        self.lacks: list[str] = []

    def provide(self, files: Sequence[HostFile]) -> list[str]:
        glibc = libc_directory(self.root)
        # musl searches /usr/lib. An image with no 32-bit libc has no use for 32-bit libraries.
        directories = {LIBRARY: glibc or "/usr/lib"}
        if any(file.role == LIBRARY_32 for file in files):
            directories[LIBRARY_32] = libc_directory_32(self.root)
        files = [file for file in files if directories.get(file.role) != ""]
        files = [file for file in files if self._attempt(file.effect, partial(self.driver.add, file))]
        libraries = [file for file in files if file.role in (LIBRARY, LIBRARY_32)]
        self.names = {name for file in libraries for name in file.names}
        self._cover_rivals(libraries)
        cached = []
        for file in files:
            if file.role not in directories:
                place = self._place_program if file.role == PROGRAM else self._place_file
                self._attempt(file.effect, partial(place, file))
                continue
            for name in file.names:
                path = f"{directories[file.role]}/{name}"
                is_placed = self._attempt(file.effect, partial(self._place_library, file, name, path))
                if is_placed and _ldconfig_lists(file, name):
                    cached.append((path, file.role == LIBRARY_32))
        if glibc and cached:
            self._attempt(
                DEGRADED,
                partial(add_to_cache, self.root, self.driver, cached),
                "list the driver in ld.so.cache",
            )
        self.driver.seal()
        return list(dict.fromkeys(self.lacks))

    def _attempt(
        self, effect: str, work: Callable[[], None], aim: str = "put in a file of the driver's"
    ) -> bool:
        try:
            work()
        except OSError as error:
            if effect == PARTIAL:
                raise
            if effect == DEGRADED:
                self.lacks.append(f"cannot {aim}: {explain(error)}")
            return False
        return True

    def _cover_rivals(self, libraries: list[HostFile]) -> None:
        """Such as a stub for linking, or compat libraries that would not work here."""
        by_name: dict[str, list[HostFile]] = {}
        for file in libraries:
            for name in file.names:
                by_name.setdefault(name, []).append(file)

        def cover(path: str, is_cached: bool) -> None:
            if rival := self.root.find(path):
                with rival:
                    role, name = role_of(rival) or LIBRARY, path.rpartition("/")[2]
                    for file in (file for file in by_name[name] if file.role == role):
                        self._cover(rival, file)
                        if is_cached and not self._is_beside_libc(path):
                            self.driver.leave_way_back(held_name(file, name), path)

        for rival in list(
            rival_paths(self.root, {name for name in by_name if "/" not in name}, self.container)
        ):
            self._attempt(DEGRADED, partial(cover, *rival), "cover a wrong copy that the loader will pick")

    def _is_beside_libc(self, path: str) -> bool:
        return self.root.stat(f"{path.rpartition('/')[0]}/libc.so.6") is not None

    def _place_library(self, file: HostFile, name: str, path: str) -> None:
        if self._covers(path, file):
            return
        above, _, entry = path.rpartition("/")
        with self._writable(above, on_root_only=True) as directory:
            if "." in name.partition(".so.")[2] and self._mounts_on_placeholder(file, directory, entry):
                return
            # A name for the linker is made as any other tool would, so that it serves under that tool too.
            target = (
                f"{entry}.1" if f"{name}.1" in self.names else f"{DRIVER_DIRECTORY}/{held_name(file, name)}"
            )
            self._link(file, target, directory, entry)

    def _place_program(self, file: HostFile) -> None:
        """Whatever stayed in /usr/bin would fail another tool's hook, or pass for the program."""
        (name,) = file.names
        has_usual = self._covers(f"{_PROGRAMS}/{name}", file)
        for above in self._other_program_directories:
            if self._covers(f"{above}/{name}", file) or has_usual:
                return
            with suppress(OSError), self._writable(above, on_root_only=True) as directory:
                return self._link(file, f"{DRIVER_DIRECTORY}/{held_name(file)}", directory, name)
        if not has_usual:
            with self._writable(_PROGRAMS, on_root_only=True) as directory:
                if not self._mounts_on_placeholder(file, directory, name):
                    self._link(file, f"{DRIVER_DIRECTORY}/{held_name(file)}", directory, name)

    @cached_property
    def _other_program_directories(self) -> list[str]:
        searched = self.container.env.get("PATH", os.defpath).split(":")
        usual = self.root.stat(_PROGRAMS)
        found = ((path, self.root.stat(path)) for path in _OTHER_PROGRAMS if path in searched)
        return [path for path, own in found if not (own and usual and os.path.samestat(own, usual))]

    def _covers(self, path: str, file: HostFile) -> bool:
        """False if the image has nothing there."""
        if existing := self.root.find(path):
            with existing:
                self._cover(existing, file)
        return existing is not None

    def _mounts_on_placeholder(self, file: HostFile, directory: Place, entry: str) -> bool:
        if is_made := put_placeholder(self.driver, directory.fd, entry):
            self.driver.mount_over(held_name(file), directory, entry, read_only=False)
        return is_made

    def _place_file(self, file: HostFile) -> None:
        above, _, entry = file.names[0].rpartition("/")
        if stat.S_ISDIR(self.driver.stat(held_name(file)).st_mode):
            # A dangling link would stop the next container from making this directory.
            with self._writable(above, on_root_only=False) as directory:
                with suppress(FileExistsError):
                    make_mount_point(directory.fd, entry, is_directory=True)
                    self.root.adopt(directory.fd, entry)
                self.driver.mount_over(held_name(file), directory, entry, read_only=False)
            return
        present = [path for path in file.names if self.root.stat(path)]
        for path in present:
            with self.root.open(path) as existing:
                if file.text is None or content_of(existing, _MAX_TEXT) != file.text.encode():
                    self._cover(existing, file)
        if not present and file.role != REPLACEMENT:
            with self._writable(above, on_root_only=False) as directory:
                self._link(file, f"{DRIVER_DIRECTORY}/{held_name(file)}", directory, entry)

    def _cover(self, found: Place, file: HostFile) -> None:
        """The image's own copy is for some other driver. It is covered, and left unchanged."""
        ours, theirs = self.driver.stat(held_name(file)), os.fstat(found.fd)
        if os.path.samestat(ours, theirs):
            return
        if stat.S_ISDIR(theirs.st_mode):
            raise OSError(errno.EEXIST, "the image has something here that is not a file", found.path)
        above, _, name = found.path.rpartition("/")
        is_copy = found.name.partition(".so")[0] == name.partition(".so")[0]
        # With compat libraries, the name that ends in the host's version stays the host's.
        if found.name == name or (is_copy and not file.in_image):
            self.driver.cover(held_name(file), found)
            return
        # A link to something else, such as /bin/true, which has other uses. Only the link is covered.
        with self.root.open(above) as directory:
            self.driver.mount_over(held_name(file), directory, name)

    def _link(self, file: HostFile, target: str, directory: Place, entry: str) -> None:
        try:
            os.symlink(target, entry, dir_fd=directory.fd)
        except FileExistsError:
            # The image's dangling link, or that of a start which shares this root.
            self.driver.mount_over(held_name(file), directory, entry)
        else:
            self.root.adopt(directory.fd, entry)

    def _writable(self, path: str, on_root_only: bool) -> Place:
        """A directory, made if need be, that is on the container's own root or on a tmpfs of its own."""
        nearest = path
        while not (above := self.root.find(nearest)):
            nearest = nearest.rpartition("/")[0]
        with above:
            own_tmpfs = not on_root_only and os.fstat(above.fd).st_dev in self.container.private_tmpfs
            mount = above.fd if own_tmpfs else self.root.fd
            if not stat.S_ISDIR(os.fstat(above.fd).st_mode):
                raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), nearest)
            directory = self.root.open(path, create_on=mount) if same_mount(above.fd, mount) else None
            if directory and same_mount(directory.fd, mount):
                return directory
        if directory:
            directory.back_to(1)
        raise OSError(errno.EXDEV, "it is on a volume, which devhook does not write to", path)


def _ldconfig_lists(file: HostFile, name: str) -> bool:
    """It goes by SONAME, and so leaves out the name that ends in the version, if a library has another."""
    return "/" not in name and (name != file.names[0] or len(file.names) == 1 or name.count(".") < 3)
