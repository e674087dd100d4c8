"""The cgroup that decides which devices a process may open."""

import errno
import os
from functools import cached_property

from devhook.linux import process, syscalls
from devhook.linux.files import read_attribute, write_attribute


class Cgroup:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.v2 = process.on_cgroup_v2()
        self._is_inside = False

    @cached_property
    def path(self) -> str:
        return process.device_cgroup(self.pid)

    @cached_property
    def is_ours(self) -> bool:
        return self.path == process.device_cgroup("self")

    def directory(self) -> str:
        top = "/sys/fs/cgroup" if self.v2 else "/sys/fs/cgroup/devices"
        parts = self.path.split("/")[1:]
        # Inside another container, only a subtree of the hierarchy may be mounted.
        for skipped in range(len(parts)):
            directory = "/".join([top, *parts[skipped:]])
            if str(self.pid) in read_attribute(f"{directory}/cgroup.procs").split():
                return directory
        raise OSError(errno.ENOENT, f"not found under {top}", f"cgroup {self.path}")

    @property
    def _has_own_filter(self) -> bool:
        # Without root, no runtime can have put a filter between our cgroup and its own.
        return not self.is_ours and process.is_host_root()

    def fork(self) -> int:
        """On v2 the child starts inside if it can, since a move makes the kernel wait for every CPU."""
        if self.v2 and self._has_own_filter:
            directory = os.open(self.directory(), os.O_PATH)
            try:
                pid = syscalls.fork_into_cgroup(directory)
                self._is_inside = pid == 0
                return pid
            except OSError:
                pass
            finally:
                os.close(directory)
        return os.fork()

    def join(self) -> None:
        """Move this process in, so that access(2) gives it the container's answers."""
        if not self._is_inside and self._has_own_filter:
            # On v1, moving one thread spares the kernel that wait.
            write_attribute(f"{self.directory()}/{'cgroup.procs' if self.v2 else 'tasks'}", "0")

    def holds_only_container(self, directory: str) -> bool:
        mounts = process.namespace(self.pid, "mnt")
        for below, _, _ in os.walk(directory, onerror=_raise):
            for pid in read_attribute(f"{below}/cgroup.procs").split():
                try:
                    if process.namespace(pid, "mnt") != mounts:
                        return False
                except FileNotFoundError:
                    pass  # One of the runtime's own, which has just ended.
        return True


def _raise(error: OSError) -> None:
    raise error
