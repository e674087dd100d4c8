"""Work that is repeated for good, each in a thread, and whether any of it has hung."""

import builtins
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from devhook.agent.log import log
from devhook.linux.events import Watcher

LOOK_AGAIN = 30
_LONGEST_TURN = 600
# By thread, when what it is doing should have ended.
_deadlines: dict[int, float] = {}


def keep_forks_from_imports() -> None:
    """A child that is forked while another thread imports a module would wait for that module for good."""
    turn, plain_import = threading.RLock(), builtins.__import__

    def import_in_turn(*arguments: Any, **options: Any) -> ModuleType:
        with turn:
            return plain_import(*arguments, **options)

    builtins.__import__ = import_in_turn
    os.register_at_fork(before=turn.acquire, after_in_parent=turn.release, after_in_child=turn.release)


@contextmanager
def watched(seconds: float) -> Iterator[None]:
    _deadlines[threading.get_ident()] = time.monotonic() + seconds
    try:
        yield
    finally:
        del _deadlines[threading.get_ident()]


def is_alive() -> bool:
    return all(time.monotonic() < deadline for deadline in list(_deadlines.values()))


def keep_up(aim: str, service: Callable[[], None], pause: float) -> None:
    """For what returns only if it is cut off."""
    _forever(aim, service, lambda failures: time.sleep(pause))


def repeat(
    aim: str,
    task: Callable[[], None],
    wait: Callable[[float], object] = time.sleep,
    every: float = LOOK_AGAIN,
) -> None:
    """`wait` may return early. After a failure, it is given 1 second, then 2, 4 and so on."""
    _forever(
        aim,
        watched(_LONGEST_TURN)(task),
        lambda failures: wait(min(2 ** min(failures - 1, 5), LOOK_AGAIN) if failures else every),
    )


def until_change(directories: list[str]) -> Callable[[float], None]:
    events = Watcher(directories, of_kernel=False)

    def wait(seconds: float) -> None:
        if events.wait(seconds):
            time.sleep(0.5)  # Changes come in bursts.
            events.wait(0)

    return wait


def persist(aim: str, task: Callable[[], object], until: float) -> None:
    """Tries until it succeeds, or the monotonic clock says to give up."""
    last_failure = ""
    while (last_failure := _attempt(aim, task, last_failure)) and time.monotonic() < until:
        time.sleep(1)


def _forever(aim: str, task: Callable[[], None], wait: Callable[[int], object]) -> None:
    def loop() -> None:
        last_failure, failures = "", 0
        while True:
            last_failure = _attempt(aim, task, last_failure)
            wait(failures := failures + 1 if last_failure else 0)

    threading.Thread(target=loop, daemon=True).start()


def _attempt(aim: str, task: Callable[[], object], last_failure: str) -> str:
    """A failure is logged once, however long it lasts."""
    try:
        task()
    except Exception as error:
        if (failure := str(error) or repr(error)) != last_failure:
            log.error(f"cannot {aim}", error=failure)
        return failure
    return ""
