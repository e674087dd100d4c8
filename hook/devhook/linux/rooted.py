"""Paths inside a container, resolved one descriptor at a time so that no link leads out of its root."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from devhook.linux import syscalls
from devhook.linux.syscalls import MS_BIND, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY, MS_REMOUNT

_MAX_LINKS, _MANY = 40, 4
# A link of 128 bytes or more, as sysfs has to a device behind PCI switches, takes a page of whatever size.
_COVER_PAGES = 1024
_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_DIRECTORY = os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY


class Place:
    """An open file or directory inside a root, with every directory that leads to it."""

    def __init__(self, root: int, path: str) -> None:
        self.path = path
        self.trail = [root]
        self.name = "."

    @property
    def fd(self) -> int:
        return self.trail[-1]

    def __enter__(self) -> "Place":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self.back_to(1)
        if isinstance(error, OSError):
            self.name_in(error)

    def name_in(self, error: OSError) -> None:
        if str(error.filename).startswith("/proc/self/fd/"):
            error.filename = self.path
        elif not str(error.filename).startswith("/"):
            error.filename = f"{self.path} ({error.filename})" if error.filename else self.path

    def back_to(self, depth: int) -> None:
        trail = self.trail
        while len(trail) > depth and len(trail) > 1:
            os.close(trail.pop())


class Root:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._isolated: int | None = None
        self._empty: int | None = None

    def open(self, path: str, create_on: int | None = None) -> Place:
        """Resolve as the container would. Missing directories are made only on the mount of `create_on`."""
        place = Place(self.fd, path)
        try:
            _walk(self, place, create_on, path.split("/"))
        except OSError as error:
            place.back_to(1)
            raise OSError(error.errno, error.strerror, path) from None
        return place

    def find(self, path: str, create_on: int | None = None) -> Place | None:
        try:
            return self.open(path, create_on)
        except OSError as error:
            if error.errno in _NOT_THERE:
                return None
            raise

    def locate(self, path: str) -> int:
        """Returns an O_PATH descriptor, or -1 if nothing is there. The kernel's own walk is the quicker."""
        if "\0" in path:
            return -1
        if (fd := syscalls.open_in_root(self.fd, os.fsencode(path))) >= 0 or -fd in _NOT_THERE:
            return max(fd, -1)
        if place := self.find(path):
            with place:
                return os.dup(place.fd)
        return -1

    def find_each(self, paths: Iterable[str]) -> Iterator[Place | None]:
        """Is `find` for one path after another, each of which holds only until the next is asked for.

        It walks only once to the directories that they have in common.
        """
        place, plain = Place(self.fd, ""), list[str]()
        try:
            for path in paths:
                names, shared = path.split("/")[1:], 0
                while shared < len(plain) and plain[shared] == names[shared] and shared < len(names) - 1:
                    shared += 1
                place.path = path
                place.back_to(shared + 1)
                try:
                    is_plain = (
                        not _walk(self, place, None, names[shared:]) and len(place.trail) == len(names) + 1
                    )
                except OSError as error:
                    if error.errno not in _NOT_THERE:
                        raise OSError(error.errno, error.strerror, path) from None
                    plain = []
                    yield None
                else:
                    # Not its last, on which something may now be mounted.
                    plain = names[:-1] if is_plain else []
                    yield place
        finally:
            place.back_to(1)

    def stat(self, path: str) -> os.stat_result | None:
        if place := self.find(path):
            with place:
                return os.fstat(place.fd)
        return None

    def adopt(self, directory: int, name: str) -> None:
        """What is made in the root's own file system is its owner's, who must be able to remove it."""
        top = os.fstat(self.fd)
        if (top.st_uid or top.st_gid) and same_mount(directory, self.fd):
            with suppress(OSError):  # A user namespace may not know that owner.
                os.chown(name, top.st_uid, top.st_gid, dir_fd=directory, follow_symlinks=False)

    def isolate(self, place: Place) -> None:
        """Make the mount that holds a place a slave, so that nothing mounted there reaches the host."""
        if self._isolated is not None and same_mount(place.fd, self._isolated):
            return
        for fd in reversed(place.trail):
            try:
                syscalls.mount("", fd_path(fd), flags=syscalls.MS_SLAVE)
            except OSError as error:
                if error.errno != errno.EINVAL:  # Not the top of its mount: go up.
                    raise
            else:
                self._isolated = os.dup(fd)
                return
        raise OSError(errno.EINVAL, "the container's root is not a mount")

    def cover(self, place: Place, label: str, read_only: bool = False, size: str = "") -> None:
        """Mount an empty tmpfs on a directory. The place still leads to what is underneath."""
        self.isolate(place)
        if read_only and self._empty is not None:
            # A bind costs the kernel less than a new file system, and a host can need thousands.
            return syscalls.mount(fd_path(self._empty), fd_path(place.fd), flags=MS_BIND)
        options = f"mode=755,size={size}" if size else f"mode=755,nr_blocks={_COVER_PAGES}"
        if label and '"' not in label and os.path.exists("/sys/fs/selinux/enforce"):
            options += f',context="{label}"'
        flags = MS_NOSUID | MS_NODEV | MS_NOEXEC | (MS_RDONLY if read_only else 0)
        syscalls.mount("devhook", fd_path(place.fd), "tmpfs", flags, options)
        if read_only:
            self._empty = open_entry(place.trail[-2], place.name)

    def empty_quickly(self, top: str, paths: Sequence[str], label: str) -> Iterator[str]:
        """Covers those directories below `top` that no link or mount is on the way to, and yields them.

        A large host has hundreds to hide. Before Linux 5.6 this covers none.
        """
        if len(paths) < _MANY or not (place := self.find(top)):
            return
        with place:
            self.isolate(place)
            for path in paths:
                if (fd := syscalls.open_plainly(place.fd, path[len(top) + 1 :], _DIRECTORY)) < 0:
                    continue
                try:
                    if self._empty is None:
                        with self.open(path) as first:
                            self.cover(first, label, read_only=True)
                    else:
                        syscalls.mount(fd_path(self._empty), fd_path(fd), flags=MS_BIND)
                except OSError as error:
                    raise OSError(error.errno, error.strerror, path) from None
                finally:
                    os.close(fd)
                yield path


def _walk(root: Root, place: Place, create_on: int | None, names: list[str]) -> int:
    """Returns how many links it has followed."""
    pending, links = names[::-1], 0
    while pending:
        name = pending.pop()
        if name == "..":
            place.back_to(len(place.trail) - 1)
        elif name not in ("", ".") and (target := _step(root, place, name, create_on)):
            links += 1
            if links > _MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            place.back_to(1 if target.startswith("/") else len(place.trail) - 1)
            pending += target.split("/")[::-1]
    return links


def _step(root: Root, place: Place, name: str, create_on: int | None) -> str:
    """Go down to one entry. If it is a link, returns its target."""
    above, place.name = place.trail[-1], name
    try:
        place.trail.append(os.open(name, _DIRECTORY, dir_fd=above))
    except NotADirectoryError:
        place.trail.append(fd := open_entry(above, name))
        if stat.S_ISLNK(os.fstat(fd).st_mode):
            return os.readlink("", dir_fd=fd)
    except FileNotFoundError:
        if create_on is None or not same_mount(above, create_on):
            raise
        with suppress(FileExistsError):  # Another start that shares this root was quicker.
            os.mkdir(name, 0o755, dir_fd=above)
            root.adopt(above, name)
        return _step(root, place, name, None)
    return ""


def open_entry(directory: int, name: str) -> int:
    return os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory)


def remove(name: str, directory: int) -> None:
    with suppress(FileNotFoundError):
        os.unlink(name, dir_fd=directory)


def fd_path(fd: int) -> str:
    return f"/proc/self/fd/{fd}"


def same_mount(first: int, second: int) -> bool:
    """Whether two directories are on one mount, which st_dev cannot tell of a bind mount.

    Renaming "." always fails, but the kernel reports different mounts before anything else.
    """
    try:
        os.rename(".", ".", src_dir_fd=first, dst_dir_fd=second)
    except OSError as error:
        return error.errno == errno.EBUSY
    return True


def make_mount_point(directory: int, name: str, is_directory: bool = False) -> None:
    if is_directory:
        os.mkdir(name, 0o755, dir_fd=directory)
    else:
        os.mknod(name, stat.S_IFREG | 0o644, dir_fd=directory)


def bind(source: str, directory: int, name: str, read_only: bool = False, over_link: bool = False) -> None:
    """Bind onto an entry of a directory whose mount is already isolated. A link is never followed."""
    target = open_entry(directory, name)
    try:
        if stat.S_ISLNK(os.fstat(target).st_mode) and not over_link:
            raise OSError(errno.ELOOP, "it became a link", name)
        syscalls.mount(source, fd_path(target), flags=MS_BIND | syscalls.MS_REC)
    finally:
        os.close(target)
    mounted = open_entry(directory, name)
    try:
        # A bind is a peer of its source, so a later mount on it would reach the host.
        syscalls.mount("", fd_path(mounted), flags=syscalls.MS_PRIVATE | syscalls.MS_REC)
        if read_only:
            make_read_only(mounted)
    finally:
        os.close(mounted)


def make_read_only(fd: int) -> None:
    # A user namespace may not clear a flag that it inherited.
    inherited = MS_NOEXEC if os.fstatvfs(fd).f_flag & os.ST_NOEXEC else 0
    syscalls.mount("", fd_path(fd), flags=MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID | MS_NODEV | inherited)
