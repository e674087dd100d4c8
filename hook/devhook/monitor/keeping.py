"""Who may write the monitor's files, and what is written after a look."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from devhook.health import memory
from devhook.health.look import Look
from devhook.health.record import FORMAT, RECORD, boot_id
from devhook.linux.files import read_attribute, write_atomically
from devhook.model import Json

# Each file here asks the monitor to forget the device that it names.
REQUESTS = f"{memory.DIRECTORY}/forget"


@contextmanager
def turn_to_write(waits: bool = False) -> Iterator[bool]:
    """Yields whether this process is the one writer. A child that hangs in a driver inherits no such lock."""
    with ExitStack() as stack:
        has_turn = False
        with suppress(OSError):
            # Any user's hook reads the record. All else there is in closed directories.
            for directory in (os.path.dirname(RECORD), memory.DIRECTORY, REQUESTS):
                os.makedirs(directory, exist_ok=True)
                os.chmod(directory, 0o755)
            lock = os.open(f"{REQUESTS}/.lock", os.O_WRONLY | os.O_CREAT, 0o600)
            stack.callback(os.close, lock)
            fcntl.lockf(lock, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
            has_turn = True
        yield has_turn


def publish(look: Look, pid: int) -> None:
    """`pid` is that of a monitor which will keep it current, or 0. If this fails, the old one goes stale."""
    record = {"format": FORMAT, "boot": boot_id(), "pid": pid, "families": look.record()}
    if read_attribute(RECORD) == (text := json.dumps(record, separators=(",", ":"))):
        os.utime(RECORD)
    else:
        write_atomically(RECORD, text, 0o644)


def without(remembered: Json, name: str) -> Json | None:
    """Returns the memory less one function's, or all functions', or None if it has none of that name."""
    known = (item for functions in remembered.get("known", {}).values() for item in functions.items())
    keys = {key for key, was in known if name == "all" or name in was["keys"]}
    if not keys and name != "all":
        return None
    parts = {
        part: {
            family: {key: value for key, value in functions.items() if key not in keys}
            for family, functions in remembered.get(part, {}).items()
        }
        for part in memory.BY_FUNCTION
    }
    return {**remembered, **parts}
