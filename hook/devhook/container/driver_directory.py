"""A tmpfs in the container's root that holds the driver's files, which are then linked to.

An empty mount point named like a library would outlive the container and break the next start from the same
root. A dangling link is as good as no file, and is made whole or not at all.
"""

import errno
import os
import stat
from contextlib import suppress

from devhook.linux.rooted import (
    Place,
    Root,
    bind,
    fd_path,
    make_mount_point,
    make_read_only,
    open_entry,
    same_mount,
)
from devhook.model.device import LIBRARY_32, SHARED, HostFile

DRIVER_DIRECTORY = "/.devhook-driver"


def held_name(file: HostFile, name: str = "") -> str:
    """The same at every start, whatever the driver, since a root's links outlive their container."""
    return ("32-bit-" if file.role == LIBRARY_32 else "") + (name or file.names[0]).lstrip("/").replace(
        "/", "-"
    )


class DriverDirectory:
    def __init__(self, root: Root, label: str) -> None:
        self.root = root
        with root.open(DRIVER_DIRECTORY, create_on=root.fd) as place:
            if len(place.trail) != 2 or f"/{place.name}" != DRIVER_DIRECTORY:
                raise OSError(errno.ELOOP, "the image has a link here", DRIVER_DIRECTORY)
            # The root's own directory, which is what a container with no GPU has at this path.
            self.underneath = os.dup(place.fd)
            root.cover(place, label, size="8m")
        self._place = root.open(DRIVER_DIRECTORY)
        if same_mount(self._place.fd, root.fd) or len(self._place.trail) != 2:
            raise OSError(errno.ELOOP, "it was moved while being mounted", DRIVER_DIRECTORY)

    def add(self, file: HostFile) -> None:
        name = held_name(file)
        if file.text is not None:
            self.write(name, file.text.encode())
            # A mount of its own stays writable, for many an entry point writes the same file.
            self.mount_over(name, self._place, name, read_only=False)
        elif file.in_image:
            with self.root.open(file.source) as source:
                self._bind(source.fd, name, file)
        else:
            source_fd = os.open(file.source, os.O_PATH | os.O_NOFOLLOW)
            try:
                self._bind(source_fd, name, file)
            finally:
                os.close(source_fd)
        for alias in file.names[1:]:
            os.symlink(name, held_name(file, alias), dir_fd=self._place.fd)

    def write(self, name: str, data: bytes) -> None:
        with open(
            os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=self._place.fd), "wb"
        ) as file:
            file.write(data)

    def _bind(self, source: int, name: str, file: HostFile) -> None:
        mode = os.fstat(source).st_mode
        if stat.S_ISLNK(mode) or (file.in_image and not stat.S_ISREG(mode)):
            raise OSError(errno.ELOOP, "it has changed since it was chosen", file.source)
        make_mount_point(self._place.fd, name, stat.S_ISDIR(mode))
        try:
            bind(fd_path(source), self._place.fd, name, read_only=file.role != SHARED)
        except OSError as error:
            raise OSError(error.errno, error.strerror, file.source) from None

    def leave_way_back(self, name: str, own: str) -> None:
        """Without the tmpfs, our link then leads to the image's own copy.

        ldconfig in this container may list the link before that copy, and the loader tries only the first.
        """
        with suppress(OSError):
            os.symlink(own, name, dir_fd=self.underneath)
            self.root.adopt(self.underneath, name)

    def stat(self, name: str) -> os.stat_result:
        return os.stat(name, dir_fd=self._place.fd)

    def mount_over(self, name: str, directory: Place, entry: str, read_only: bool = True) -> None:
        """Covers an entry, which may be a link, with a held file, and leaves the entry unchanged."""
        self.root.isolate(directory)
        source = open_entry(self._place.fd, name)
        try:
            bind(fd_path(source), directory.fd, entry, read_only, over_link=True)
        finally:
            os.close(source)

    def cover(self, name: str, found: Place) -> None:
        """Covers the file that a path has led to."""
        self.root.isolate(found)
        source = open_entry(self._place.fd, name)
        try:
            bind(fd_path(source), found.trail[-2], found.name, read_only=True)
        finally:
            os.close(source)

    def seal(self) -> None:
        make_read_only(self._place.fd)
