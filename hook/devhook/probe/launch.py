"""Starts the worker as the job would be started, and sees that nothing of it stays."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress

from devhook.errors import explain
from devhook.linux.child import own_command, run_in_child
from devhook.probe import FAILED, GLIBC, MAX_LINE, UNTRIED, Order, Result, as_it_is, read_results
from devhook.probe.watching import (
    Child,
    adopt_orphans,
    close_other_files,
    end_descendants,
    has_children,
    watch,
)

# What the worker has beyond the time limit, to start and to report.
GRACE = 2
_QUIET = {
    # It would write to the user's home.
    "CUDA_CACHE_DISABLE": "1",
    # Through shared memory, a message would not reach the adapter.
    "FI_EFA_ENABLE_SHM_TRANSFER": "0",
}


def run_order(order: Order, place: str = "", enter: Callable[[], None] = lambda: None) -> list[Result]:
    """`place` has a container's copy of this program. The worker's process calls `enter` first."""
    if not order.trials:
        return []
    try:
        if not has_children():
            return _results(order, place, enter)
        # A shell has left them, and they must not be taken for the libraries'.
        return [Result(*row) for row in run_in_child(lambda: [(*r,) for r in _results(order, place, enter)])]
    except OSError as error:
        return [cannot_start(error)] * len(order.trials)


def cannot_start(error: OSError) -> Result:
    return Result(UNTRIED, text=f"the probe cannot start its processes: {explain(error)}")


def _results(order: Order, place: str, enter: Callable[[], None]) -> list[Result]:
    adopt_orphans()
    worker = _run_worker(order, place, enter)
    if results := read_results(worker.report, len(order.trials)):
        return results
    if worker.report or isinstance(worker.ending, str) or (worker.ending or 0) < 0:
        result = Result(FAILED, text=with_last_words(worker.how_it_ended, worker))
    else:
        result = Result(UNTRIED, text=f"the probe does not start in this image: {worker.last_words}")
    return [result] * len(order.trials)


def with_last_words(text: str, child: Child) -> str:
    return f"{text}, after printing: {child.last_words}" if child.last_words else text


def _run_worker(order: Order, place: str, enter: Callable[[], None]) -> Child:
    command, env = [f"{place}/devhook"] if place else own_command(), {**order.env, **_QUIET}
    if getattr(sys, "frozen", False):
        env |= as_it_is(command[0])
    if lent := [f"{place}/{GLIBC}/{part}" for part in order.lent]:
        env["LD_PRELOAD"] = " ".join([*lent, env.get("LD_PRELOAD", "")])
    arguments = [*command, "probe", "work", str(order.seconds), *map(json.dumps, order.trials)]

    def become_worker() -> None:
        enter()
        close_other_files()
        with suppress(OSError):
            os.chdir(order.cwd)
        try:
            os.execve(arguments[0], arguments, env)
        except FileNotFoundError:
            raise OSError("it has no glibc") from None

    try:
        watch([worker := Child(become_worker, MAX_LINE * len(order.trials))], order.seconds + GRACE)
    finally:
        end_descendants()
    return worker
