"""Before a refusal for a missing node: make it if it is made on demand, or wait in case it is appearing."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from devhook.inventory.model import Node
from devhook.linux.child import find_program, run_program

PATIENCE = 0.5
_MODPROBE_TIME_LIMIT = 20


def settle(nodes: list[Node], driver_root: str) -> None:
    if program := find_program("nvidia-modprobe") or find_program("nvidia-modprobe", driver_root):
        for arguments in dict.fromkeys(tuple(node.made_by) for node in nodes if node.made_by):
            # If it fails, the refusal gives the same command to a person who can see why.
            with suppress(OSError):
                run_program([program, *arguments], _MODPROBE_TIME_LIMIT)
    if awaited := [node.path for node in nodes if node.listed and not node.made_by]:
        wait = device_events()
        deadline = time.monotonic() + PATIENCE
        while not all(map(os.path.exists, awaited)) and time.monotonic() < deadline:
            wait(PATIENCE / 10)


def device_events(*subsystems: str) -> Callable[[float], object]:
    """A function that waits up to so many seconds for a device event, and is true if one came."""
    try:
        import pyudev

        # The kernel's events need no udevd.
        monitor = pyudev.Monitor.from_netlink(pyudev.Context(), source="kernel")
        for subsystem in subsystems:
            monitor.filter_by(subsystem)
        monitor.start()
    except (ImportError, OSError):
        return time.sleep  # No libudev, or no netlink here.

    def wait(seconds: float) -> bool:
        try:
            return monitor.poll(seconds) is not None
        except OSError:
            return True  # Events came faster than they were read.

    return wait
