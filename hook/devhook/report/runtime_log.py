"""Get a refusal to where an engine looks for a runtime's last words."""

import json
import os
from contextlib import suppress

from devhook.linux import syscalls
from devhook.oci.caller import callers_argv
from devhook.oci.runtime_argv import RuntimeCall
from devhook.records.messages import now
from devhook.report.journal import MAX_BYTES


def tell_engine(message: str, log: tuple[str, bool] | None) -> None:
    """`log` is the runtime's --log file, and whether that is JSON."""
    with suppress(OSError):
        if log:
            _append_to_log(*log, message)
        else:
            _tell_crun(message)


def _tell_crun(message: str) -> None:
    """crun throws a hook's stderr away, so write where crun itself would."""
    parent, argv = os.getppid(), callers_argv()
    if "crun" not in os.path.basename(argv[0]):
        return
    if log := RuntimeCall(argv[1:]).log:
        with suppress(OSError):
            _append_to_log(*log, message)
    if not os.path.samestat(os.stat(f"/proc/{parent}/fd/2"), os.fstat(2)):
        try:
            # The very same open file, so that crun's next line does not overwrite ours.
            stderr = syscalls.pidfd_getfd(syscalls.pidfd_open(parent), 2)
        except OSError:
            stderr = os.open(f"/proc/{parent}/fd/2", os.O_WRONLY | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK)
        os.write(stderr, f"{message}\n".encode()[:MAX_BYTES])


def _append_to_log(path: str, as_json: bool, message: str) -> None:
    line = json.dumps({"level": "error", "msg": message, "time": now()})
    with open(path.removeprefix("file:"), "a", encoding="utf-8") as log:
        print(line if as_json else message, file=log)
