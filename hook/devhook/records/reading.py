"""Reading records back. Root reads users' directories too, and so takes nothing in them on trust."""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from devhook.formats.judge import Validator
from devhook.linux import process
from devhook.linux.files import drain, list_directory
from devhook.model import Json
from devhook.records import stores

# What root will read of one user's records of one kind.
MAX_BYTES = 4 << 20
MAX_FILES = 8192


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


def read_records(uid: int, kind: str, schema: Json) -> Iterator[Json]:
    """Each well-formed record that this user wrote. Links, pipes and other people's files are passed over."""
    validator = Validator(schema)
    owner = os.geteuid() if uid == process.real_uid() else uid
    budget = MAX_BYTES if uid != process.real_uid() else MAX_BYTES * MAX_FILES
    for store in stores.stores_of(uid):
        with suppress(OSError), _opened(store, None, owner) as top, _opened(kind, top, owner) as directory:
            for name in sorted(name for name in os.listdir(directory) if name.endswith(".json"))[:MAX_FILES]:
                with (
                    suppress(OSError, ValueError, RecursionError),
                    _opened(name, directory, owner, stat.S_IFREG) as fd,
                ):
                    data = drain(fd, min(budget, MAX_BYTES))
                    budget -= len(data)
                    if budget >= 0 and validator.is_valid(record := json.loads(data.decode())):
                        yield record


@contextmanager
def _opened(name: str, directory: int | None, owner: int, kind: int = stat.S_IFDIR) -> Iterator[int]:
    with ExitStack() as stack:
        # Looked at through O_PATH first: opening a device node can have effects.
        handle = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory)
        stack.callback(os.close, handle)
        found = os.fstat(handle)
        if stat.S_IFMT(found.st_mode) != kind or found.st_uid != owner:
            raise PermissionError(name)
        fd = os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
        stack.callback(os.close, fd)
        yield fd
