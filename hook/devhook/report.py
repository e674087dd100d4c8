"""Refusals and warnings, delivered to the person, the journal and `devhook why`."""

import json
import os
import socket
import struct
import sys
import traceback
from collections.abc import MutableMapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import structlog

from devhook.errors import BadInput, Problem, Refusal, explain, printable, shorten
from devhook.files import read_attribute
from devhook.linux import syscalls
from devhook.records.refusals import record_refusal

_PRIORITIES = {"error": 3, "warning": 4, "info": 6, "debug": 7}
_MAX_PROBLEMS = 200
_MAX_DATAGRAM = 60_000


class Report:
    def __init__(self, name: str, log: tuple[str, bool] | None = None) -> None:
        self.name = name
        self.runtime_log = log
        self.log = structlog.wrap_logger(
            structlog.ReturnLogger(),
            processors=[structlog.processors.add_log_level, _render, _to_journal, _to_stderr],
            container=printable(shorten(name, 256)),
        )

    def say(self, level: str, text: str) -> None:
        getattr(self.log, level)(text)

    def warning(self, text: str) -> None:
        self.say("warning", text)

    def failure(self, error: Exception, debug: bool) -> None:
        if debug:
            traceback.print_exception(error)
        problems: list[Problem] = []
        if isinstance(error, Refusal):
            summary, problems = error.summary, error.problems
        elif isinstance(error, BadInput):
            summary = str(error)
        else:
            cause = explain(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
            summary = f"unexpected error: {cause}"
        message = self.log.error(headline(self.name, summary), problems=problems)
        if self.name:
            record_refusal(self.name, message, problems[:_MAX_PROBLEMS])
        with suppress(OSError):
            if self.runtime_log:
                _append_to_log(*self.runtime_log, message)
            else:
                _tell_crun(message)


def headline(name: str, summary: str) -> str:
    # Engines show the first 12 of a generated id's 64 digits.
    shown = name[:12] if len(name) == 64 else shorten(name, 64)
    return f"refusing to start {shown}: {summary}" if name else summary


def render(text: str, problems: list[Problem]) -> str:
    lines = [line for problem in problems[:_MAX_PROBLEMS] for line in problem.lines()]
    if len(problems) > _MAX_PROBLEMS:
        lines.append(f"  and {len(problems) - _MAX_PROBLEMS} more, which `devhook plan --json` lists")
    return "\n".join([f"devhook: {printable(text)}", *lines])


def _render(_logger: object, level: str, event: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
    label = "" if level == "error" else f"{level}: "
    return {**event, "message": render(label + event["event"], event.get("problems", []))}


def _to_journal(_logger: object, level: str, event: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
    """pyxis and the engines hide what a hook that succeeds has said."""
    message = event["message"].encode()[:_MAX_DATAGRAM]
    fields = {
        b"MESSAGE": message,
        b"PRIORITY": b"%d" % _PRIORITIES[level],
        b"SYSLOG_IDENTIFIER": b"devhook",
        b"CONTAINER_ID_FULL": event["container"].encode(),
    }
    native = b"".join(
        b"%s\n%s%s\n" % (key, struct.pack("<Q", len(value)), value) for key, value in fields.items()
    )
    syslog = b"<%d>%s" % (8 + _PRIORITIES[level], message.replace(b"\n", b" "))
    for address, datagram in (("/run/systemd/journal/socket", native), ("/dev/log", syslog)):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(0.2)
            sender.sendto(datagram, address)
            break
    return event


def _to_stderr(_logger: object, _level: str, event: MutableMapping[str, Any]) -> str:
    message: str = event["message"]
    with suppress(OSError):
        print(message, file=sys.stderr, flush=True)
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
            stderr = syscalls.pidfd_getfd(os.pidfd_open(parent), 2)
        except (OSError, AttributeError):
            stderr = os.open(f"/proc/{parent}/fd/2", os.O_WRONLY | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK)
        os.write(stderr, f"{message}\n".encode()[:_MAX_DATAGRAM])


def _append_to_log(path: str, as_json: bool, message: str) -> None:
    """Engines read a runtime's last words from its --log file."""
    line = json.dumps({"level": "error", "msg": message, "time": datetime.now(UTC).isoformat()})
    with open(path.removeprefix("file:"), "a", encoding="utf-8") as log:
        print(line if as_json else message, file=log)
