"""What /proc says of a process, and how to take on its namespaces and identity."""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from devhook.errors import unexpected
from devhook.linux import syscalls
from devhook.linux.files import exists, read_attribute, read_bytes
from devhook.model.users import IDENTITY, IdMap, User, to_outside

T = TypeVar("T")


def become(user: User, root: int | None = None) -> None:
    """Become this user for good, and if given a directory make that the root."""
    # access(2) counts capabilities for root alone.
    uid = 0 if user.overrides_modes and id_map("self", "uid") == IDENTITY else user.uid
    if root is not None:
        os.fchdir(root)
        os.chroot(".")
    if user.groups is not None:
        with suppress(PermissionError):  # Denied in this user namespace, to the runtime as well.
            os.setgroups(user.groups)
    os.setresgid(user.gid, user.gid, user.gid)
    os.setresuid(uid, uid, uid)
    syscalls.capset(1 << syscalls.CAP_DAC_OVERRIDE if user.overrides_modes and uid == 0 else 0)


def namespace(pid: int | str, kind: str) -> int:
    return os.stat(f"/proc/{pid}/ns/{kind}").st_ino


def may_inspect(pid: int) -> bool:
    with suppress(OSError):
        return bool(namespace(pid, "mnt"))
    return False


def shares_namespace(pid: int | str, kind: str) -> bool:
    try:
        return namespace(pid, kind) == namespace("self", kind)
    except FileNotFoundError:
        # A kernel built without this kind of namespace has only one.
        if exists(f"/proc/self/ns/{kind}"):
            raise
        return True


def in_hosts_mount_namespace(pid: int | str) -> bool:
    try:
        return namespace(pid, "mnt") == namespace(1, "mnt")
    except (PermissionError, FileNotFoundError):
        return False  # Whoever may not look at init cannot mount in its namespace either.


def open_namespaces(pid: int, *kinds: str) -> list[int]:
    """Leaves out those that are ours already."""
    return [
        os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in kinds if not shares_namespace(pid, kind)
    ]


def enter(pid: int, *kinds: str) -> None:
    for fd in open_namespaces(pid, *kinds):
        syscalls.setns(fd)
        os.close(fd)


def visit_mounts(pid: int, work: Callable[[], T]) -> T:
    """Does the work in a process's mount namespace, with no umask, and comes back to where it was."""
    own = os.open("/proc/self/ns/mnt", os.O_RDONLY)
    root, cwd = (os.open(path, os.O_PATH) for path in "/.")
    syscalls.unshare(syscalls.CLONE_FS)  # A preloaded library may have started a thread.
    mask = os.umask(0)
    try:
        enter(pid, "mnt")
        return work()
    except OSError:
        raise
    except Exception as error:  # As from a child, so that the steps after this one go on.
        raise OSError(errno.EIO, unexpected(error)) from None
    finally:
        os.umask(mask)
        syscalls.setns(own)
        os.fchdir(root)
        os.chroot(".")
        os.fchdir(cwd)


def id_map(pid: int | str, kind: str) -> IdMap:
    rows = (line.split() for line in read_attribute(f"/proc/{pid}/{kind}_map").splitlines())
    return tuple((int(inside), int(outside), int(count)) for inside, outside, count in rows) or IDENTITY


def real_uid() -> int:
    """Who we are outside our user namespace."""
    return to_outside(id_map("self", "uid"), os.geteuid())


def has_systemd() -> bool:
    return os.path.isdir("/run/systemd/system")


def is_host_root() -> bool:
    return os.geteuid() == 0 and id_map("self", "uid") == IDENTITY


def status(pid: int | str) -> dict[str, list[str]]:
    rows = (line.partition(":") for line in read_attribute(f"/proc/{pid}/status").splitlines())
    return {key: value.split() for key, _, value in rows}


def start_time(pid: int | str) -> int:
    """In clock ticks since boot, which tells a process from a later one with its pid. 0 once it has ended."""
    fields = read_attribute(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return int(fields[19]) if fields and fields[0] not in "ZX" else 0


def memlock_limit(pid: int | str, hard: bool = False) -> int | None:
    """In bytes, or None for no limit."""
    words = read_attribute(f"/proc/{pid}/limits").partition("Max locked memory")[2].split()
    return int(words[hard]) if words and words[hard].isdigit() else None


def on_cgroup_v2() -> bool:
    return exists("/sys/fs/cgroup/cgroup.controllers")


def device_cgroup(pid: int | str) -> str:
    """The process's path in the hierarchy that filters devices."""
    wanted = "" if on_cgroup_v2() else "devices"
    for line in os.fsdecode(read_bytes(f"/proc/{pid}/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if wanted in controllers.split(","):
            return path
    return "/"
