"""What a check is, and the checks that belong to no one family."""

import errno
from typing import NamedTuple

from devhook.errors import NODE, REFUSE, REQUEST, WARN, Finding, cannot_read

HOST, CONTAINER = "this host", "the container"


class Check(NamedTuple):
    id: str
    fault: str
    default: str = WARN
    # Whether the policy's [checks] table sets its level.
    adjustable: bool = True
    # Whether what it finds is a fault seen in a device, for which a node may be drained.
    drains: bool = False

    def finding(self, subject: str, text: str, remedy: str = "", level: str = "", cause: str = "") -> Finding:
        """A finding that is given a level keeps it, whatever policy says."""
        level = level or ("" if self.adjustable else self.default)
        return Finding(subject, text, remedy, self.id, self.fault, level, cause)


DEVICE_NODE = Check("device-node", NODE, REFUSE, adjustable=False, drains=True)
BROKEN_DEVICE = Check("broken-device", NODE, REFUSE, adjustable=False, drains=True)
IN_FLUX = Check("in-flux", NODE, REFUSE, adjustable=False, drains=True)
UNREADABLE = Check("unreadable", NODE, REFUSE, adjustable=False)
EXPECT = Check("expect", NODE, REFUSE, adjustable=False)
SET_UP = Check("set-up", NODE, REFUSE, adjustable=False)
BAD_REQUEST = Check("bad-request", REQUEST, REFUSE, adjustable=False)
UNAVAILABLE = Check("unavailable", REQUEST, REFUSE, adjustable=False)
WITHHELD = Check("withheld", REQUEST, REFUSE, adjustable=False)
NO_ACCESS = Check("no-access", REQUEST, REFUSE, adjustable=False)

MEMLOCK = Check("memlock", NODE)
STRAY_NODE = Check("stray-node", REQUEST)
GRANTED_BY_OTHERS = Check("granted-by-others", NODE)
REQUEST_READING = Check("request-reading", REQUEST)
AFFINITY = Check("affinity", NODE)
LINK_DEGRADED = Check("link-degraded", NODE)
STEP_ALLOCATION = Check("step-allocation", REQUEST)
OVER_ALLOCATION = Check("over-allocation", REQUEST)
DRIVER_FILES = Check("driver-files", NODE)
PORT_DOWN = Check("port-down", NODE, drains=True)
APP_SELECTION = Check("app-selection", REQUEST)
NOTHING_GRANTED = Check("nothing-granted", REQUEST)

SHARED_CHECKS = (
    *(DEVICE_NODE, BROKEN_DEVICE, IN_FLUX, UNREADABLE, EXPECT, SET_UP),
    *(BAD_REQUEST, UNAVAILABLE, WITHHELD, NO_ACCESS),
    *(
        MEMLOCK,
        STRAY_NODE,
        GRANTED_BY_OTHERS,
        REQUEST_READING,
        AFFINITY,
        LINK_DEGRADED,
        STEP_ALLOCATION,
        OVER_ALLOCATION,
        DRIVER_FILES,
    ),
    *(PORT_DOWN, APP_SELECTION, NOTHING_GRANTED),
)


def unreadable(subject: str, error: OSError) -> Finding:
    denied = error.errno in (errno.EACCES, errno.EPERM)
    remedy = "check its owner and mode" if denied else "start it again; dmesg"
    return UNREADABLE.finding(subject, cannot_read(error), remedy)


def in_flux(subject: str, sign: str) -> Finding:
    return IN_FLUX.finding(
        subject, f"it is arriving or leaving: {sign}", "start again once it has settled; dmesg"
    )
