"""Waiting for a device or a file to change, with no polling."""

import os
import select
from collections.abc import Iterable
from contextlib import suppress

import pyudev

from devhook.linux import syscalls


class Watcher:
    """The kernel's device events, which need no udevd, and changes in some directories."""

    def __init__(self, directories: Iterable[str], of_kernel: bool = True) -> None:
        self._directories = list(directories)
        self._inotify = syscalls.inotify_init()
        self._monitor = None
        if of_kernel:
            with suppress(ImportError, OSError):  # No libudev, or no netlink here.
                monitor = pyudev.Monitor.from_netlink(pyudev.Context(), source="kernel")
                monitor.start()
                self._monitor = monitor
        self._watch()

    def _watch(self) -> None:
        """A directory that is not there yet is waited for in the nearest that is."""
        for directory in self._directories:
            while not os.path.isdir(directory):
                directory = os.path.dirname(directory)
            with suppress(FileNotFoundError):
                # Every use of a device would count as a write, and our own look at it too.
                syscalls.inotify_watch(self._inotify, directory, not f"{directory}/".startswith("/dev/"))

    def wait(self, seconds: float | None = None, also: Iterable[int] = ()) -> bool:
        """Whether anything happened in that time, or one of these descriptors can be read."""
        ready = select.select([self._inotify, *also, *filter(None, [self._monitor])], [], [], seconds)[0]
        if self._inotify in ready:
            os.read(self._inotify, 65536)
            self._watch()
        if self._monitor in ready and self._monitor:
            with suppress(OSError):  # Events came faster than they were read.
                while self._monitor.poll(0):
                    pass
        return bool(ready)
