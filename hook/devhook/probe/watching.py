"""Processes that may hang, crash, fork or print without end."""

import os
import select
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from devhook.errors import explain, unexpected
from devhook.linux import syscalls
from devhook.linux.files import list_directory, read_attribute

# Where a child writes what it has found.
REPORT_FD = 3
_KEPT, _FLOOD = 400, 16 << 20
_SIGKILL = 9
_PATIENCE_WITH_THE_KILLED = 2


class Child:
    def __init__(self, work: Callable[[], object], max_report: int) -> None:
        self.report, self._max_report = b"", max_report
        self._tail, self._written = b"", 0
        # As os.waitstatus_to_exitcode gives it, or why it was killed.
        self.ending: int | str | None = None
        (self._reports, report), (output, printed) = os.pipe(), os.pipe()
        self.pipes = {self._reports, output}
        if not (pid := os.fork()):
            _become_child(work, report, printed)
        self.pid = pid
        for fd in (report, printed):
            os.close(fd)

    def read(self, fd: int) -> None:
        if not (chunk := os.read(fd, 65536)):
            self.pipes.remove(fd)
            os.close(fd)
        elif fd == self._reports:
            self.report = (self.report + chunk)[: self._max_report]
        else:
            self._tail = (self._tail + chunk)[-_KEPT:]
        self._written += len(chunk)
        if self._written > _FLOOD:
            self.stop(f"it printed more than {_FLOOD >> 20} MiB")

    def reap(self) -> None:
        if self.ending is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.ending = os.waitstatus_to_exitcode(ended[1])
            # What it has started may keep the pipes open, so they are read only as far as they go now.
            for fd in _ready(self.pipes, 0):
                self.read(fd)

    def stop(self, reason: str) -> None:
        if self.ending is None:
            self.ending = reason
            for target in (-self.pid, self.pid):
                with suppress(OSError):
                    os.kill(target, _SIGKILL)

    @property
    def how_it_ended(self) -> str:
        if isinstance(self.ending, int) and self.ending < 0:
            import signal

            return f"it was killed by signal {-self.ending} ({signal.strsignal(-self.ending)})"
        return self.ending if isinstance(self.ending, str) else f"it exited with status {self.ending}"

    @property
    def last_words(self) -> str:
        return self._tail.decode(errors="replace").strip()


def _become_child(work: Callable[[], object], report: int, printed: int) -> None:
    try:
        os.setpgid(0, 0)
        nothing, writer = os.pipe()
        os.close(writer)
        # By way of copies, since any of them may be a standard stream's number.
        moved = [_above(fd, REPORT_FD) for fd in (nothing, printed, printed, report)]
        for number, fd in enumerate(moved):
            os.dup2(fd, number)
        syscalls.prctl(syscalls.PR_SET_PDEATHSIG, _SIGKILL)
        work()
        os._exit(0)
    except Exception as error:
        os.write(2, os.fsencode(explain(error) if isinstance(error, OSError) else unexpected(error)))
    finally:
        os._exit(127)


def _above(fd: int, number: int) -> int:
    return fd if fd > number else _above(os.dup(fd), number)


def close_other_files() -> None:
    """For a child, which can import nothing after this."""
    os.closerange(REPORT_FD + 1, max(map(int, list_directory("/proc/self/fd")), default=1024) + 1)


def watch(children: Sequence[Child], seconds: float) -> None:
    """Returns when each has ended, or has been killed."""
    deadline = time.monotonic() + seconds
    while (running := [child for child in children if child.ending is None]) and time.monotonic() < deadline:
        owners = {fd: child for child in running for fd in child.pipes}
        # A process's pipes close a moment before it can be reaped.
        for fd in _ready(owners, 0.05 if all(child.pipes for child in running) else 0.0005):
            owners[fd].read(fd)
        for child in running:
            child.reap()
    for child in running:
        child.stop(f"it did not end within {seconds:g} s")


def _ready(fds: "dict[int, Child] | set[int]", seconds: float) -> list[int]:
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return [fd for fd, _ in poll.poll(seconds * 1000)]


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def adopt_orphans() -> None:
    syscalls.prctl(syscalls.PR_SET_CHILD_SUBREAPER, 1)


def end_descendants() -> None:
    """After `adopt_orphans`, each becomes a child when its parent ends. One stuck in a driver stays."""
    deadline = time.monotonic() + _PATIENCE_WITH_THE_KILLED
    with suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for pid in _children():
                    with suppress(OSError):
                        os.kill(-group if (group := os.getpgid(pid)) != os.getpgrp() else pid, _SIGKILL)
                time.sleep(0.001)


def _children() -> list[int]:
    pids, own = filter(str.isdecimal, list_directory("/proc")), [str(os.getpid())]
    found = []
    for pid in pids:
        with suppress(OSError):
            found += [int(pid)] * (read_attribute(f"/proc/{pid}/stat").rpartition(")")[2].split()[1:2] == own)
    return found
