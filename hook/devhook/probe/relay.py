"""An OCI runtime's `startContainer` hook, which has the job's privileges. callers/oci_probe.py awaits it.

It runs on the host's glibc, so that it can tell of an image in which the worker does not start.
"""

import fcntl
import json
import os
import sys
from contextlib import suppress

from devhook.linux.files import drain, read_bytes
from devhook.probe import ANSWER, ORDER, REPORT, Order
from devhook.probe.launch import run_order


def relay() -> int:
    place = os.path.dirname(sys.executable)
    order, status_if_unheard = json.loads(read_bytes(f"{place}/{ORDER}"))
    with suppress(OSError):
        answer, report = _open(f"{place}/{ANSWER}", os.O_RDONLY), _open(f"{place}/{REPORT}", os.O_WRONLY)
        # Once opened, a report is judged whatever it holds, so the job must wait for the answer.
        with suppress(OSError), open(report, "w", encoding="utf-8", errors="replace") as lines:
            print(file=lines, flush=True)
            lines.writelines(result.line() for result in run_order(Order(*order), place))
        if said := drain(answer):
            os.write(2, said[1:])
            return said[0]
    print("devhook: the devices were not tested, since no one awaits the result", file=sys.stderr, flush=True)
    return int(status_if_unheard)


def _open(path: str, mode: int) -> int:
    """It does not wait for the other end to be opened."""
    fd = os.open(path, mode | os.O_NONBLOCK)
    # os.set_blocking calls ioctl, which the job's seccomp filter may deny.
    fcntl.fcntl(fd, fcntl.F_SETFL, mode)
    return fd
