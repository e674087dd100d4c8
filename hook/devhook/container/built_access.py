"""Ways into a container that has left the host's root already, from a process of its own user's."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from devhook.container.access import Access
from devhook.linux import process
from devhook.linux.child import run_in_child
from devhook.linux.rooted import Root

T = TypeVar("T")


class BuiltAccess(Access):
    """This process joins its user namespace for good, since an image's FUSE mount is closed to all others."""

    can_bind = False

    def __init__(self, name: str, pid: int) -> None:
        super().__init__(name, pid, f"/proc/{pid}/root")
        self.can_mount = process.is_host_root()
        if not process.shares_namespace(pid, "user"):
            with suppress(PermissionError):
                process.enter(pid, "user")
                self.can_mount = True
        elif not self.can_mount:
            # An engine may have been started in a user namespace, in which it is root.
            self.can_mount = bool(int(process.status("self")["CapEff"][0], 16))
        dev = self.open_root().stat("/dev")
        self.own_dev = dev is None or dev.st_dev != os.stat("/dev").st_dev

    def change(self, work: Callable[[Root], T]) -> T:
        def inside() -> T:
            root, hosts_root = self.open_root(), os.open("/", os.O_PATH)
            process.enter(self.pid, "mnt")
            # Mounts go through /proc/self, which the container's own /proc may not have.
            os.fchdir(hosts_root)
            os.chroot(".")
            os.umask(0)
            return work(root)

        return run_in_child(inside)
