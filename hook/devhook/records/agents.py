"""Which runtimes have an agent connected. Each agent holds a lock, which lapses with its process."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from devhook.linux.files import list_directory
from devhook.records import stores

_KIND = "agents"


@contextmanager
def presence(runtime: str) -> Iterator[None]:
    """Failing to record it stops nothing."""
    lock = None
    with suppress(OSError):
        # CRI-O calls itself cri-o, and devhook's name for it is crio.
        name = "".join(filter(str.isalnum, runtime[:32]))
        lock = os.open(f"{stores.own_directory(_KIND)}/{name}", os.O_RDONLY | os.O_CREAT, 0o600)
        fcntl.flock(lock, fcntl.LOCK_SH)
    try:
        yield
    finally:
        if lock is not None:
            fcntl.flock(lock, fcntl.LOCK_UN)  # A forked child may have it open too.
            os.close(lock)


def served_runtimes() -> list[str]:
    """Only root can tell."""
    directory = f"{stores.ROOT_STORE}/{_KIND}"
    with suppress(PermissionError):
        return [name for name in list_directory(directory) if _is_held(f"{directory}/{name}")]
    return []


def _is_held(path: str) -> bool:
    with open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
