"""Refusals and debug logs, delivered to the person, the journal and `devhook why`."""

import json
import os
import traceback
from collections.abc import MutableMapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import structlog

from devhook import journal
from devhook.errors import BadInput, Problem, Refusal, explain, printable, shorten
from devhook.files import read_attribute
from devhook.linux import syscalls
from devhook.records.refusals import record_refusal

_MAX_PROBLEMS = 200


class Report:
    def __init__(self, name: str, log: tuple[str, bool] | None = None) -> None:
        self.name = name
        self.runtime_log = log
        self.log = structlog.wrap_logger(
            structlog.ReturnLogger(), processors=[_render, _deliver], container=name
        )

    def debug(self, text: str) -> None:
        self.log.debug(text)

    def failure(self, error: Exception, debug: bool) -> None:
        if debug:
            traceback.print_exception(error)
        problems = error.problems if isinstance(error, Refusal) else []
        message = self.log.error(headline(self.name, _summary(error)), problems=problems)
        if self.name:
            record_refusal(self.name, message, problems[:_MAX_PROBLEMS])
        self._tell_engine(message)

    def failed_update(self, error: Exception) -> None:
        """The container runs on as it was, so there is no refusal to record."""
        self._tell_engine(self.log.error(f"cannot update {_short_name(self.name)}: {_summary(error)}"))

    def _tell_engine(self, message: str) -> None:
        with suppress(OSError):
            if self.runtime_log:
                _append_to_log(*self.runtime_log, message)
            else:
                _tell_crun(message)


def _summary(error: Exception) -> str:
    if isinstance(error, Refusal | BadInput):
        return str(error)
    cause = explain(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
    return f"unexpected error: {cause}"


def _short_name(name: str) -> str:
    # Engines show the first 12 of a generated id's 64 digits.
    return name[:12] if len(name) == 64 else shorten(name, 64)


def headline(name: str, summary: str) -> str:
    return f"refusing to start {_short_name(name)}: {summary}" if name else summary


def render(text: str, problems: list[Problem]) -> str:
    lines = [line for problem in problems[:_MAX_PROBLEMS] for line in problem.lines()]
    if len(problems) > _MAX_PROBLEMS:
        lines.append(f"  and {len(problems) - _MAX_PROBLEMS} more, which `devhook plan --json` lists")
    return "\n".join([f"devhook: {printable(text)}", *lines])


def _render(_logger: object, level: str, event: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
    label = "" if level == "error" else f"{level}: "
    return {**event, "message": render(label + event["event"], event.get("problems", []))}


def _deliver(_logger: object, level: str, event: MutableMapping[str, Any]) -> str:
    message: str = event["message"]
    journal.deliver(level, message, event["container"])
    return message


def _tell_crun(message: str) -> None:
    """crun throws a hook's stderr away, so write where crun itself would."""
    parent = os.getppid()
    argv = read_attribute(f"/proc/{parent}/cmdline").split("\0")
    if "crun" not in os.path.basename(argv[0]):
        return
    from devhook.runtime_argv import RuntimeCall

    if log := RuntimeCall(argv[1:]).log:
        with suppress(OSError):
            _append_to_log(*log, message)
    if not os.path.samestat(os.stat(f"/proc/{parent}/fd/2"), os.fstat(2)):
        try:
            # The very same open file, so that crun's next line does not overwrite ours.
            stderr = syscalls.pidfd_getfd(syscalls.pidfd_open(parent), 2)
        except OSError:
            stderr = os.open(f"/proc/{parent}/fd/2", os.O_WRONLY | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK)
        os.write(stderr, f"{message}\n".encode()[: journal.MAX_BYTES])


def _append_to_log(path: str, as_json: bool, message: str) -> None:
    """Engines read a runtime's last words from its --log file."""
    line = json.dumps({"level": "error", "msg": message, "time": datetime.now(UTC).isoformat()})
    with open(path.removeprefix("file:"), "a", encoding="utf-8") as log:
        print(line if as_json else message, file=log)
