"""`monitor`."""

import os
import signal
import time
from argparse import Namespace
from contextlib import suppress

from devhook.errors import DONE, BadInput, printable, shorten
from devhook.families import FAMILIES
from devhook.health import memory
from devhook.health.record import RECENT, RECORD, WATCHED, read_record
from devhook.host import Host
from devhook.linux.files import exists, write_atomically
from devhook.linux.process import is_host_root
from devhook.model.selection import device_key
from devhook.monitor.keeping import REQUESTS, turn_to_write, without
from devhook.monitor.service import look_once, run_monitor
from devhook.policy import usable_policy

_PATIENCE_SECONDS = 30


def run(options: Namespace) -> int:
    if not is_host_root():
        raise BadInput("the monitor needs root; `devhook doctor` looks as any user, and saves nothing")
    if options.forget is not None:
        _forget(options.forget)
    elif options.once:
        if not _look_once():
            if read_record(Host()).get("standing") not in (WATCHED, RECENT):
                raise BadInput(f"cannot write {RECORD}, or another monitor has it and does not answer")
            print("Another monitor keeps the record current.")
    else:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(DONE))
        run_monitor()
    return DONE


def _look_once() -> bool:
    """Says whether it was this process's turn to."""
    _, failures = look_once(usable_policy())
    if failures:
        raise BadInput("; ".join(failures))
    return failures is not None


def _forget(name: str) -> None:
    """Only the one writer can, so it is asked to, unless there is none."""
    for family in FAMILIES:
        name = family.spell(name.strip())
    if without(memory.load(), key := str(device_key(name))) is None:
        raise BadInput(f"the monitor remembers no device {shorten(name)!r}; name it by its BDF, or write all")
    with turn_to_write():
        write_atomically(request := f"{REQUESTS}/{os.getpid()}", key, 0o600)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    try:
        while exists(request):
            with turn_to_write() as is_free:
                time.sleep(0 if is_free else 0.1)
            if not (is_free and _look_once()) and time.monotonic() > deadline:
                raise BadInput("the monitor does not answer; try: systemctl restart devhook-monitor")
    finally:
        with suppress(FileNotFoundError):
            os.unlink(request)
    print(printable(f"Forgot {'every device' if key == 'all' else key}. What is there now is the baseline."))
