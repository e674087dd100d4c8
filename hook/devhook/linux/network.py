"""A look at sysfs as another process's network namespace has it."""

from collections.abc import Callable
from typing import TypeVar

from devhook.linux import process, syscalls
from devhook.linux.child import run_in_child

T = TypeVar("T")


def run_in_network_of(pid: int, work: Callable[[], T]) -> T:
    def inside() -> T:
        # sysfs shows the namespace of whoever mounted it, and the container's /sys may be the host's.
        process.enter(pid, *(("net",) if process.is_host_root() else ("user", "net")))
        syscalls.unshare(syscalls.CLONE_NEWNS)
        syscalls.mount("", "/", flags=syscalls.MS_REC | syscalls.MS_PRIVATE)
        flags = syscalls.MS_RDONLY | syscalls.MS_NOSUID | syscalls.MS_NODEV | syscalls.MS_NOEXEC
        syscalls.mount("sysfs", "/sys", "sysfs", flags)
        return work()

    return run_in_child(inside)
