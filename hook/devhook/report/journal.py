"""The host's journal, or its syslog. A start that only warns writes here too, so this imports little."""

import os
import struct
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from devhook.errors import Problem, printable, shorten
from devhook.linux import syscalls

MAX_BYTES = 60_000

# An event's keys, and the journal's names for them.
_FIELDS = {
    "container": "CONTAINER_ID_FULL",
    "slurm_job": "DEVHOOK_JOB",
    "slurm_step": "DEVHOOK_STEP",
    "user": "DEVHOOK_USER",
    "node": "DEVHOOK_NODE",
    "namespace": "DEVHOOK_NAMESPACE",
    "pod": "DEVHOOK_POD",
    "check": "DEVHOOK_CHECK",
    "fault": "DEVHOOK_FAULT",
    "device": "DEVHOOK_DEVICE",
}
_PRIORITIES = {"error": 3, "warning": 4, "info": 6, "debug": 7}
_FACILITY_USER = 8
_TRIES, _PAUSE = 10, 0.02
_MAX_VALUES = 64


def about(findings: Sequence[Problem]) -> dict[str, list[str]]:
    """The keys that findings give an event."""
    return {
        "check": [finding.check for finding in findings],
        "fault": [finding.fault for finding in findings],
        "device": [finding.subject for finding in findings],
    }


def send(level: str, message: str, event: Mapping[str, str | list[str]]) -> None:
    encoded, priority = message.encode()[:MAX_BYTES], _PRIORITIES[level]
    fields = [(b"MESSAGE", encoded), (b"PRIORITY", b"%d" % priority), (b"SYSLOG_IDENTIFIER", b"devhook")]
    fields += _fields(event)
    native = b"".join(b"%s\n%s%s\n" % (key, struct.pack("<Q", len(value)), value) for key, value in fields)
    if not _send("/run/systemd/journal/socket", native):
        _send("/dev/log", b"<%d>%s" % (_FACILITY_USER + priority, encoded.replace(b"\n", b" ")))


def log(level: str, message: str, event: Mapping[str, str | list[str]]) -> None:
    """For a service or a script. Under systemd, stderr leads to the journal too, and so is left out."""
    send(level, message, event)
    if "JOURNAL_STREAM" not in os.environ:
        echo(message)


def echo(message: str) -> None:
    with suppress(OSError):  # Whether anyone listens does not decide whether the container starts.
        print(message, file=sys.stderr, flush=True)


def _fields(event: Mapping[str, str | list[str]]) -> Iterator[tuple[bytes, bytes]]:
    for key, name in _FIELDS.items():
        found = event.get(key) or []
        # The journal lets a field have several values.
        for value in [found] if isinstance(found, str) else list(dict.fromkeys(found))[:_MAX_VALUES]:
            yield name.encode(), printable(shorten(value, 256)).encode()


def _send(address: str, datagram: bytes) -> bool:
    """A busy logger gets a moment, and a stuck one must not hold up the start."""
    for _ in range(_TRIES):
        try:
            syscalls.send_datagram(address, datagram)
        except BlockingIOError:
            time.sleep(_PAUSE)
        except OSError:
            return False
        else:
            return True
    return False
