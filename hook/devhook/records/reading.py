"""Reading records back. Root reads users' directories too, and so takes nothing in them on trust."""

import json
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from devhook.formats.schema import fits
from devhook.linux import process
from devhook.linux.files import list_directory
from devhook.model import Json
from devhook.records import stores
from devhook.records.stores import MAX_FILES

# What root will read of one user's records of one kind.
MAX_BYTES = 4 << 20
# Only root can make a device node, so the worst that a name can become after its listing is a link or a pipe.
_CAREFULLY = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


class Stored(NamedTuple):
    record: Json
    store: str
    name: str
    inode: int


def visible_users() -> list[int]:
    me = process.real_uid()
    if me != 0:
        return [me]
    places = (os.path.split(before) for before, _ in stores.USER_STORES)
    names = (name.removeprefix(prefix) for directory, prefix in places for name in list_directory(directory))
    claimed = {int(name) for name in names if name.isdecimal() and len(name) < 11}
    return sorted(
        {0, *(uid for uid in claimed if any(_owner(store) == uid for store in stores.stores_of(uid)))}
    )


def _owner(path: str) -> int | None:
    with suppress(OSError):
        return os.lstat(path).st_uid
    return None


def read_records(
    uid: int,
    kind: str,
    schema: Json,
    having: bytes = b"",
    last: int = MAX_FILES,
    is_wanted: Callable[[str], bool] = bool,
) -> Iterator[Stored]:
    """Yields each well-formed record that this user wrote, of the `last` in a store, that has those bytes."""
    is_own = uid == process.real_uid()
    owner, budget = (os.geteuid(), MAX_BYTES * MAX_FILES) if is_own else (uid, MAX_BYTES)
    for store in stores.stores_of(uid):
        with suppress(OSError), _directory(store, kind, owner) as directory, os.scandir(directory) as entries:
            files = (entry for entry in entries if entry.is_file(follow_symlinks=False))
            names = sorted(file.name for file in files if file.name.endswith(".json"))
            for name in filter(is_wanted, names[:MAX_FILES][-last:]):
                try:
                    data, inode = _read(name, directory, owner, min(budget, MAX_BYTES))
                    budget -= len(data)
                    if having in data and fits(record := json.loads(data.decode()), schema):
                        yield Stored(record, store, name, inode)
                except (OSError, ValueError, RecursionError):
                    continue


def remove_record(uid: int, kind: str, stored: Stored) -> None:
    """A record that has taken its name since it was read stays."""
    owner = os.geteuid() if uid == process.real_uid() else uid
    with suppress(OSError), _directory(stored.store, kind, owner) as directory:
        if os.lstat(stored.name, dir_fd=directory).st_ino == stored.inode:
            os.unlink(stored.name, dir_fd=directory)


def _read(name: str, directory: int, owner: int, limit: int) -> tuple[bytes, int]:
    fd = os.open(name, _CAREFULLY, dir_fd=directory)
    try:
        found = os.fstat(fd)
        if not stat.S_ISREG(found.st_mode) or found.st_uid != owner or found.st_size > limit:
            raise PermissionError(name)
        return os.read(fd, found.st_size), found.st_ino
    finally:
        os.close(fd)


@contextmanager
def _directory(store: str, kind: str, owner: int) -> Iterator[int]:
    with ExitStack() as stack:
        fd = None
        for name in (store, kind):
            fd = os.open(name, _CAREFULLY | os.O_DIRECTORY, dir_fd=fd)
            stack.callback(os.close, fd)
            if os.fstat(fd).st_uid != owner:
                raise PermissionError(name)
        assert fd is not None
        yield fd
