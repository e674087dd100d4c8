"""Temporary files. A writer holds a lock on its own, so one with no lock is a killed writer's."""

import fcntl
import os

_RANDOM_BYTES = 6


def create_held(directory: str, name: str) -> tuple[int, str]:
    """A new file that is to become `name`, and its path. No sweep takes it while it is open."""
    while True:
        path = os.path.join(directory, f".{name}.{os.urandom(_RANDOM_BYTES).hex()}.tmp")
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
        except OSError:
            return fd, path  # Where there are no locks, a sweep gets none either.
        if os.fstat(fd).st_nlink:
            return fd, path
        os.close(fd)  # A sweep came before the lock.


def sweep(directory: str, name: str = "") -> None:
    """Remove what killed writers left, of one file or of all. A failure here stops nothing."""
    try:
        entries = os.listdir(directory)
    except OSError:
        return
    for entry in entries:
        if entry.startswith(".") and entry.endswith(".tmp"):
            intended, _, random = entry[1:].removesuffix(".tmp").rpartition(".")
            if len(random) == 2 * _RANDOM_BYTES and name in ("", intended):
                _remove_unless_held(os.path.join(directory, entry))


def _remove_unless_held(path: str) -> None:
    try:
        fd = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.unlink(path)
        finally:
            os.close(fd)
    except OSError:
        pass
