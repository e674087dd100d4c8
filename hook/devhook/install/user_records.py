"""The directory where users' records outlast a logout, and a job's private /tmp."""

import os
from contextlib import suppress

from devhook.install.changes import Content, Ledger
from devhook.records.stores import SHARED_STORE

# systemd makes it anew at each boot. The first is the packages'.
_RULES = ("/usr/lib/tmpfiles.d/devhook.conf", "/etc/tmpfiles.d/devhook.conf")


def wanted_files(ledger: Ledger) -> dict[str, Content]:
    if any(map(os.path.lexists, _RULES)) and not ledger.owns(_RULES[-1]):
        return {}
    return {_RULES[-1]: Content(f"d {SHARED_STORE} 1777 root root\n")}


def make_directory() -> None:
    """Without it, records go where they last less long."""
    with suppress(OSError):
        os.mkdir(SHARED_STORE)
        os.chmod(SHARED_STORE, 0o1777)
