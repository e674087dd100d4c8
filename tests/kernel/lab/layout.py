"""What the host and the guest agree on."""

import os
from pathlib import Path
from typing import NamedTuple


class Boot(NamedTuple):
    series: str
    cgroup_version: int


BOOTS = {
    "6.1-v2": Boot("6.1", 2),
    "6.12-v2": Boot("6.12", 2),
    "6.1-v1": Boot("6.1", 1),
}
# Only tests that name it run there, since it has a root of its own, with no compiler, and no PCI devices.
ARM64 = "arm64"

BOOT_VARIABLE = "DEVHOOK_GUEST_BOOT"
IN_GUEST = BOOT_VARIABLE in os.environ

# The only folder that both sides write to, at its path in the guest, and the files in it.
EXCHANGE = Path("/exchange")
SELECTION = "selection.json"
REPORTS = "reports.jsonl"

LONE_FUNCTION = "0000:00:10.0"
SHARED_FUNCTION = "0000:00:11.0"
SHARED_SIBLING = "0000:00:11.1"
HCA_FUNCTIONS = ("0000:00:12.0", "0000:00:13.0")
MDEV_PARENT = "0000:00:14.0"
