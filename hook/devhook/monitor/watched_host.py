"""The host as a monitor reads it: it waits for no slow answer, and reads nothing costly twice."""

import os
import re
import threading
import time
from collections.abc import Callable, Sequence

from devhook.errors import unexpected
from devhook.health import memory, record
from devhook.host import Host
from devhook.linux.child import has_stuck_child
from devhook.linux.kernel_log import KernelLog, Line
from devhook.model import Json

# A question is asked again after this long, or after that many times the CPU time that it took.
_ASK_AGAIN_SECONDS, _THRIFT = 10, 400
# However many lines the kernel logs, no question is asked more often.
_SOONEST_SECONDS = 2
_FIRST_WAIT_SECONDS = 2


def cpu_seconds() -> float:
    return sum(os.times()[2:4]) + time.thread_time()


class _Question:
    """It is asked in the background, and has its last answer meanwhile."""

    def __init__(self) -> None:
        self.answer: Json = {}
        self.is_news, self.answered, self.due = False, 0.0, 0.0
        self._thread: threading.Thread | None = None

    @property
    def is_open(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def ask_if_due(self, question: Callable[[], Json]) -> None:
        # One that is stuck in a driver cannot be killed, and another would only join it.
        if not (self.is_open or time.monotonic() < self.due or (self.answer and has_stuck_child())):
            is_first, self.due = self._thread is None, float("inf")
            self._thread = threading.Thread(target=self._ask, args=(question,), daemon=True)
            self._thread.start()
            self._thread.join(_FIRST_WAIT_SECONDS * is_first)

    def _ask(self, question: Callable[[], Json]) -> None:
        started = cpu_seconds()
        try:
            answer = question()
        except Exception as error:
            answer = {"error": unexpected(error)}
        self.answered = time.monotonic()
        pause = max(_ASK_AGAIN_SECONDS, _THRIFT * (cpu_seconds() - started))
        self.due = min(self.due, self.answered + pause)
        self.is_news, self.answer = self.is_news or answer != self.answer, answer


class WatchedHost(Host):
    def __init__(self, remembered: Json) -> None:
        self.memory = remembered
        self._questions: dict[str, _Question] = {}
        self._logs: dict[str, KernelLog] = {}
        self._product_data: dict[tuple[str, int], str] = {}

    def read(self, path: str) -> str:
        if not path.endswith("/vpd") or not os.path.exists(path):
            return super().read(path)
        # It takes a card up to seconds to give, and changes only with the card.
        if (card := (path, os.stat(path).st_ino)) not in self._product_data:
            self._product_data[card] = super().read(path)
        return self._product_data[card]

    def ask(self, topic: str, question: Callable[[], Json]) -> Json:
        if topic in (memory.TOPIC, record.TOPIC):
            return self.memory if topic == memory.TOPIC else {}
        asked = self._questions.setdefault(topic, _Question())
        asked.ask_if_due(question)
        asked.is_news = False
        return asked.answer

    def kernel_log(self, pattern: str) -> Sequence[tuple[int, float, re.Match[str]]]:
        if pattern not in self._logs:
            self._logs[pattern] = KernelLog(pattern)
        lines: list[Line] = list(self._logs[pattern].lines)
        return lines

    def descriptors(self) -> list[int]:
        """Returns those that become readable when the kernel logs something."""
        return [log.fd for log in self._logs.values() if log.fd is not None and not log.has_ended]

    def has_news(self) -> bool:
        """Says whether the kernel has logged a line that was asked for, or an answer has changed."""
        has_logged = any([log.read_new() for log in self._logs.values()])
        if has_logged:
            self.hasten()
        return has_logged or any(asked.is_news for asked in self._questions.values())

    def hasten(self) -> None:
        """Something has happened, so the answers may be out of date."""
        for asked in self._questions.values():
            asked.due = min(asked.due, asked.answered + _SOONEST_SECONDS)

    def next_question(self) -> float:
        """Returns when a look would ask something again."""
        waiting = (asked.due for asked in self._questions.values() if not asked.is_open)
        return float("inf") if has_stuck_child() else min(waiting, default=float("inf"))

    def drop_unasked(self, since: float) -> None:
        """A question that was due, and that a look did not ask, is about devices that have gone."""
        for topic, asked in list(self._questions.items()):
            if asked.due <= since and not (asked.is_open or has_stuck_child()):
                del self._questions[topic]
