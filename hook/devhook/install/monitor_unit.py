"""The monitor's systemd service."""

import os
import shlex
from contextlib import suppress

from devhook.install.changes import Content, Ledger
from devhook.install.guards import shipped
from devhook.linux.child import find_program, own_command, run_program
from devhook.linux.process import has_systemd

NAME = "devhook-monitor.service"
_PACKAGED, _OWN = f"/usr/lib/systemd/system/{NAME}", f"/etc/systemd/system/{NAME}"
_WANTED = f"/etc/systemd/system/multi-user.target.wants/{NAME}"
PATHS = (_OWN, _WANTED)
_SECONDS = 30


def wanted_files(ledger: Ledger) -> dict[str, Content]:
    """A package's unit is on by itself. One that the admin has masked, written or disabled is left so."""
    is_others = os.path.lexists(_OWN) and (os.path.islink(_OWN) or not ledger.owns(_OWN))
    # One that an earlier install wrote comes before the package's, and so must go on being renewed.
    if (
        is_others
        or (os.path.exists(_PACKAGED) and not is_in(ledger))
        or not os.path.isdir(os.path.dirname(_OWN))
    ):
        return {}
    command = shlex.join(own_command()).replace("%", "%%")
    files = {_OWN: Content(shipped(NAME).replace("/usr/lib/devhook/devhook", command))}
    is_disabled = ledger.owns(_OWN) and not os.path.lexists(_WANTED)
    return files if is_disabled else {**files, _WANTED: Content(_OWN, link=True)}


def is_in(ledger: Ledger) -> bool:
    return _OWN in ledger.files


def bring_up_to_date() -> None:
    """Runs this devhook's monitor, or stops one whose unit has gone. `doctor` reports what this fails at."""
    if not (has_systemd() and (systemctl := find_program("systemctl"))):
        return
    exists = any(map(os.path.exists, (_OWN, _PACKAGED)))
    is_wanted = os.path.exists(_PACKAGED) or os.path.lexists(_WANTED)
    action = "restart" if exists and is_wanted else "try-restart" if exists else "stop"
    with suppress(OSError):
        for arguments in (["daemon-reload"], [action, "--no-block", NAME]):
            run_program([systemctl, *arguments], _SECONDS)
