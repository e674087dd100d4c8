"""Which runtimes have an agent connected, and which of them ban its hook.

Each agent holds a lock, which lapses with its process.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from devhook.linux.files import list_directory, read_attribute, write_atomically
from devhook.model.checks import SET_UP, Finding
from devhook.records import stores

_KIND, _BANS = stores.AGENTS, "hook-bans"
BANS_DIRECTORY = f"{stores.ROOT_STORE}/{_BANS}"


@contextmanager
def presence(runtime: str) -> Iterator[None]:
    """Failing to record it stops nothing."""
    lock = None
    with suppress(OSError):
        lock = os.open(f"{stores.own_directory(_KIND)}/{_engine(runtime)}", os.O_RDONLY | os.O_CREAT, 0o600)
        fcntl.flock(lock, fcntl.LOCK_SH)
    try:
        yield
    finally:
        if lock is not None:
            fcntl.flock(lock, fcntl.LOCK_UN)  # A forked child may have it open too.
            os.close(lock)


def connected_runtimes() -> list[str]:
    """Only root can tell."""
    directory = f"{stores.ROOT_STORE}/{_KIND}"
    with suppress(PermissionError):
        return [name for name in list_directory(directory) if _is_held(f"{directory}/{name}")]
    return []


def served_runtimes() -> list[str]:
    """Those whose containers get the agent's hook."""
    return [name for name in connected_runtimes() if not noted_ban(name)]


def note_ban(runtime: str, process: str, key: str) -> None:
    """`key` is the setting by which that process of the runtime bans hooks, or ""."""
    with suppress(OSError):
        write_atomically(f"{stores.own_directory(_BANS)}/{_engine(runtime)}", f"{process}:{key}")


def noted_ban(runtime: str, process: str | None = None) -> str | None:
    """None if there is no note, or it is not about `process`."""
    with suppress(OSError):
        about, found, key = read_attribute(f"{BANS_DIRECTORY}/{_engine(runtime)}").partition(":")
        if found and process in (None, about):
            return key
    return None


def ban_finding(runtime: str, key: str) -> Finding:
    return SET_UP.finding(
        _engine(runtime),
        f"its NRI validator has {key} = true, so the agent hooks and checks no container",
        "set that to false, and restart the runtime",
    )


def _engine(runtime: str) -> str:
    """CRI-O calls itself cri-o, and devhook's name for it is crio."""
    return "".join(filter(str.isalnum, runtime[:32]))


def _is_held(path: str) -> bool:
    with open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
