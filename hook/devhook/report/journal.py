"""Send a message to stderr and the journal, since pyxis and the engines hide what a successful hook says.

An ordinary CUDA image, or a default memlock limit, warns at every start, so this is on the success path.
"""

import struct
import sys
import time

from devhook.errors import printable, shorten
from devhook.linux import syscalls

MAX_BYTES = 60_000

_PRIORITIES = {"error": 3, "warning": 4, "info": 6, "debug": 7}
_FACILITY_USER = 8
_TRIES, _PAUSE = 10, 0.02


def say(level: str, text: str, container: str) -> None:
    deliver(level, f"devhook: {level}: {printable(text)}", container)


def deliver(level: str, message: str, container: str) -> None:
    encoded = message.encode()[:MAX_BYTES]
    fields = {
        b"MESSAGE": encoded,
        b"PRIORITY": b"%d" % _PRIORITIES[level],
        b"SYSLOG_IDENTIFIER": b"devhook",
        b"CONTAINER_ID_FULL": printable(shorten(container, 256)).encode(),
    }
    native = b"".join(
        b"%s\n%s%s\n" % (key, struct.pack("<Q", len(value)), value) for key, value in fields.items()
    )
    if not _send("/run/systemd/journal/socket", native):
        line = encoded.replace(b"\n", b" ")
        _send("/dev/log", b"<%d>%s" % (_FACILITY_USER + _PRIORITIES[level], line))
    try:
        print(message, file=sys.stderr, flush=True)
    except OSError:
        pass  # Whether anyone listens does not decide whether the container starts.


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
