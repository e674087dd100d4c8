"""What /proc says of a process, and how to take on its namespaces and identity."""

from __future__ import annotations

import os

from devhook.files import exists, read_attribute, read_bytes
from devhook.linux import syscalls

# Rows of: first id inside, first id outside, count.
IdMap = list[tuple[int, int, int]]
IDENTITY: IdMap = [(0, 0, 2**32 - 1)]


class Credentials:
    """A user as its own user namespace sees it. `groups` is None where the caller's groups are kept."""

    def __init__(self, uid: int, gid: int, groups: list[int] | None, overrides_modes: bool) -> None:
        self.uid = uid
        self.gid = gid
        self.groups = groups
        self.overrides_modes = overrides_modes

    def assume(self, root: int | None = None) -> None:
        """Become this user for good, and if given a directory make that the root."""
        # access(2) counts capabilities for root alone.
        uid = 0 if self.overrides_modes and id_map("self", "uid") == IDENTITY else self.uid
        if root is not None:
            os.fchdir(root)
            os.chroot(".")
        if self.groups is not None:
            try:
                os.setgroups(self.groups)
            except PermissionError:
                pass  # Denied in this user namespace, to the runtime as well.
        os.setresgid(self.gid, self.gid, self.gid)
        os.setresuid(uid, uid, uid)
        syscalls.capset(1 << syscalls.CAP_DAC_OVERRIDE if self.overrides_modes and uid == 0 else 0)


def namespace(pid: int | str, kind: str) -> int:
    return os.stat(f"/proc/{pid}/ns/{kind}").st_ino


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


def enter(pid: int, *kinds: str) -> None:
    fds = [
        os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in kinds if not shares_namespace(pid, kind)
    ]
    for fd in fds:
        syscalls.setns(fd)
        os.close(fd)


def id_map(pid: int | str, kind: str) -> IdMap:
    rows = (line.split() for line in read_attribute(f"/proc/{pid}/{kind}_map").splitlines())
    return [(int(inside), int(outside), int(count)) for inside, outside, count in rows] or IDENTITY


def to_outside(rows: IdMap, inside: int) -> int:
    """-1 for an id that is not mapped."""
    return next(
        (outside + inside - first for first, outside, count in rows if 0 <= inside - first < count), -1
    )


def to_inside(rows: IdMap, outside: int) -> int:
    return to_outside([(outer, inner, count) for inner, outer, count in rows], outside)


def real_uid() -> int:
    """Who we are outside our user namespace."""
    return to_outside(id_map("self", "uid"), os.geteuid())


def is_host_root() -> bool:
    return os.geteuid() == 0 and id_map("self", "uid") == IDENTITY


def status(pid: int | str) -> dict[str, list[str]]:
    rows = (line.partition(":") for line in read_attribute(f"/proc/{pid}/status").splitlines())
    return {key: value.split() for key, _, value in rows}


def start_time(pid: int | str) -> int:
    """In clock ticks since boot, which tells a process from a later one with its pid. 0 once it has ended."""
    fields = read_attribute(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return int(fields[19]) if fields and fields[0] not in "ZX" else 0


def memlock_limit(pid: int | str) -> int | None:
    """The soft limit in bytes, or None for no limit."""
    soft = read_attribute(f"/proc/{pid}/limits").partition("Max locked memory")[2].split()[:1]
    return int(soft[0]) if soft and soft[0].isdigit() else None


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
