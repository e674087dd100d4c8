"""The test under an OCI runtime, which runs probe/relay.py as a process of the container at `start`.

The hook has ended by then. So it leaves a process behind, which reads the results, judges and records them,
takes the probe's files out of the container, and tells the relay whether the start is to fail.
"""

import io
import json
import os
import select
import sys
import time
from contextlib import suppress

from devhook.callers.attempt import Attempt
from devhook.container.oci_access import OciAccess
from devhook.container.stage import mount_copy, remove_copy, sources
from devhook.container.stderr import tell_started
from devhook.errors import DONE, REFUSED, Refusal, explain
from devhook.linux import process, syscalls
from devhook.linux.child import leave_caller
from devhook.linux.files import list_directory, read_attribute
from devhook.linux.rooted import Root
from devhook.plan.result import Plan
from devhook.plan.testing import Test
from devhook.probe import ANSWER, MAX_LINE, ORDER, PATIENCE, REPORT, Order, relayed_results

_SIGKILL = 9
_LOOK_EVERY_MS = 250


class Probe:
    """The container's spec has the relay in it, so it cannot start unless `hand_over` is called."""

    def __init__(self, attempt: Attempt, access: OciAccess, place: str) -> None:
        self.attempt, self.access, self.place = attempt, access, place
        self.test: Test | None = None
        self.order = Order((), {}, 0)
        self.started = process.start_time(access.pid)

    def take(self, test: Test) -> Plan:
        if not test.trials:
            return test.judged([])
        self.test = test
        self.order = test.order(self.access.env, self.access.cwd)
        return test.plan

    def hand_over(self) -> None:
        try:
            if not getattr(sys, "frozen", False):
                raise OSError("this hook is not the packaged build's, as its wrapper is")
            self._stage()
            if not os.fork():
                try:
                    self._await_relay()
                finally:
                    os._exit(0)
        except OSError as error:
            raise Refusal(f"its test cannot be set up: {explain(error)}", []) from None

    def _stage(self) -> None:
        files = sources()
        is_strict = self.test is not None and bool(self.test.impossible("", "").problems)
        order = json.dumps([self.order, REFUSED if is_strict else DONE])

        def inside(root: Root) -> None:
            mount_copy(root, self.place, files, self.access.mount_label)
            with root.open(self.place) as top:
                with open(os.open(ORDER, os.O_WRONLY | os.O_CREAT, 0o444, dir_fd=top.fd), "w") as file:
                    file.write(order)
                os.mkfifo(REPORT, 0o622, dir_fd=top.fd)
                os.mkfifo(ANSWER, 0o644, dir_fd=top.fd)

        self.access.change(inside)
        self.above, self.top = self.access.open_root().open(self.place).trail[-2:]
        self.report = os.open(REPORT, os.O_RDONLY | os.O_NONBLOCK, dir_fd=self.top)
        self.answer = os.open(ANSWER, os.O_RDWR | os.O_NONBLOCK, dir_fd=self.top)
        self.namespaces = process.open_namespaces(self.access.pid, "user", "mnt")

    def _await_relay(self) -> None:
        leave_caller()
        # All that an attempt prints is for the container's user.
        sys.stderr = said = io.StringIO()
        report, has_ended = self._read_report()
        if not (report or self._runs()):
            return
        status, text = self._judge(report, has_ended), said.getvalue().rstrip()
        if self._runs() and text and tell_started(self.access.pid, text, is_refusal=bool(status)):
            text = ""
        if self._runs() and status and not has_ended:
            os.kill(self.access.pid, _SIGKILL)
        answer = bytes([status]) + f"{text}\n".lstrip().encode(errors="replace")[:MAX_LINE]
        with suppress(OSError):
            self._unstage()
        os.write(self.answer, answer)

    def _runs(self) -> bool:
        return process.start_time(self.access.pid) == self.started

    def _has_relay(self) -> bool:
        """It may hang before it has written anything, as for a library that the image preloads."""
        tasks = f"/proc/{self.access.pid}/task"
        children = " ".join(read_attribute(f"{tasks}/{task}/children") for task in list_directory(tasks))
        return any(read_attribute(f"/proc/{pid}/cmdline").startswith(self.place) for pid in children.split())

    def _read_report(self) -> tuple[bytes, bool]:
        """Says too whether it has ended. The clock starts with the relay, since `start` may come late."""
        poll, report, began = select.poll(), b"", time.monotonic()
        poll.register(self.report, select.POLLIN)
        limit = MAX_LINE * (len(self.order.trials) + 1)
        while time.monotonic() < began + self.order.seconds + PATIENCE and len(report) <= limit:
            if poll.poll(_LOOK_EVERY_MS):
                if not (chunk := os.read(self.report, MAX_LINE)):
                    return report, True
                report += chunk
            elif not self._runs():
                break
            elif not (report or self._has_relay()):
                began = time.monotonic()
        return report, False

    def _judge(self, report: bytes, has_ended: bool) -> int:
        if not (test := self.test):
            return DONE
        results = relayed_results(report if has_ended else None, len(test.trials))
        return self.attempt.again().run(
            lambda attempt: attempt.conclude(attempt.tested(test, results), test.plan)
        )

    def _unstage(self) -> None:
        """There is no way back from the container's namespaces."""
        for fd in self.namespaces:
            syscalls.setns(fd)
        # Only an id that the namespace maps may change a directory there.
        owner = os.fstat(self.top)
        syscalls.set_file_ids(owner.st_uid, owner.st_gid)
        remove_copy(self.place, self.top, self.above)
