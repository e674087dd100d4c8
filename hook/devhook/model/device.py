"""Devices, their nodes, and the host's files that go with them."""

import errno
import os
import stat
from typing import NamedTuple

from devhook.model import Json
from devhook.model.checks import DEVICE_NODE, PARTIAL, STALE_NODE, UNAVAILABLE, Check, Finding

READ_WRITE = os.R_OK | os.W_OK


class NodeView(NamedTuple):
    """What a container has at a node's path."""

    # Its st_mode and st_rdev, or 0 if there is nothing.
    file_mode: int = 0
    file_device: int = 0
    uid: int = 0
    gid: int = 0
    # As for a Node. With nothing there, EACCES means that the directory is closed.
    denial: int = 0
    on_nodev: bool = False
    # The file's label, if SELinux denies the container its use.
    denied_label: str = ""


class Node(NamedTuple):
    """A character device that the kernel lists, and what the host's /dev has under its name."""

    path: str
    # -1 where the kernel does not list it.
    major: int = -1
    minor: int = -1
    # How to get it back if it is missing.
    remedy: str = ""
    # A kernel file, and a line that it holds for as long as the kernel has this device.
    witness: tuple[str, str] | None = None
    # Left out, not refused, where its owner and mode shut the user out on the host too.
    optional: bool = False
    access: int = READ_WRITE
    # The st_mode and st_rdev of the host's file, or 0 if there is none, and its owner.
    file_mode: int = 0
    file_device: int = 0
    uid: int = 0
    gid: int = 0
    # Why this process cannot open it: EPERM for its cgroup, EACCES for the mode, else 0.
    denial: int = 0
    unreadable: Finding | None = None
    # The command that makes it on demand, if the host has that program.
    made_by: tuple[str, ...] = ()
    # Only some programs need it, so where another tool grants the device, its absence only warns.
    extra: bool = False
    # Whether programs map it, which SELinux permits separately.
    mapped: bool = True
    # The hook's own cgroup denies it, and that of another task in the same container allows it.
    of_another_task: bool = False

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def numbers(self) -> str:
        return f"{self.major}:{self.minor}"

    @property
    def mode(self) -> int:
        return stat.S_IMODE(self.file_mode)

    @property
    def listed(self) -> bool:
        return self.major >= 0

    @property
    def absent(self) -> bool:
        return not self.file_mode and not self.unreadable

    @property
    def fault(self) -> str:
        return self.unreadable.text if self.unreadable else self.mismatch(self.file_mode, self.file_device)

    def mismatch(self, kind: int, device: int) -> str:
        """How a file with this st_mode (0 for none) and st_rdev differs from what the kernel lists."""
        if self.major < 0:
            return f"{self.path} cannot work: the kernel does not list it"
        if not kind:
            return f"{self.path} is missing, though the kernel lists it as {self.numbers}"
        if not stat.S_ISCHR(kind):
            return f"{self.path} is not a character device"
        if os.major(device) != self.major or os.minor(device) != self.minor:
            found = f"{os.major(device)}:{os.minor(device)}"
            return f"{self.path} is stale: it is {found}, but the kernel lists it as {self.numbers}"
        return ""

    def finding(self, subject: str) -> Finding:
        """Returns the node's fault."""
        if self.unreadable:
            return self.unreadable._replace(subject=subject)
        if self.absent or not self.listed:
            return DEVICE_NODE.finding(subject, self.fault, self.remedy, cause=f"{self.name} is missing")
        remedy = f"rm {self.path}; {self.remedy}"
        return STALE_NODE.finding(subject, self.fault, remedy, cause=f"{self.name} is stale")

    def view(self) -> NodeView:
        """Returns the node as the process that read it sees it."""
        return NodeView(self.file_mode, self.file_device, self.uid, self.gid, self.denial)

    def as_json(self) -> Json:
        return {"path": self.path, "major": max(self.major, 0), "minor": max(self.minor, 0)}


class Device(NamedTuple):
    """Something that a selector can name. Its first node is the one that stands for it."""

    kind: str
    name: str
    bdf: str = ""
    # Its directory in sysfs.
    path: str = ""
    # What it can be selected by, beside its index.
    keys: tuple[str, ...] = ()
    nodes: tuple[Node, ...] = ()
    index: int | None = None  # type: ignore[assignment]  # It hides tuple.index.
    # Broken: it refuses `all`, and refuses when named.
    faults: tuple[Finding, ...] = ()
    # Someone else's: `all` leaves it out, and it refuses when named.
    unavailable: Finding | None = None
    # Why it may have a name that is not among its keys.
    doubt: str = ""
    # The link to its driver, which the kernel removes first of all.
    driver_link: str = ""
    # The keys of the device that it is a part of. Denying that one denies this one too.
    part_of: tuple[str, ...] = ()
    # The family's own record of it.
    facts: object = None
    # `all` and `auto` leave it out.
    by_name_only: bool = False
    # Read only where it is needed. The second is why that failed.
    numa: int | None = None
    unplaced: Finding | None = None

    def __hash__(self) -> int:
        # Hashing every node, each time, would be a tenth of a large start.
        return hash(self.name)

    @property
    def id(self) -> str:
        """Tells it from every other device, and from one that has taken its name."""
        return f"{self.bdf}/{self.name}"

    @property
    def key(self) -> str:
        """Stands for its hardware, which may have several devices, and outlasts their names."""
        return self.bdf or self.name

    @property
    def label(self) -> str:
        return device_label(self.name, self.bdf)

    @property
    def deny_keys(self) -> tuple[str, ...]:
        return self.bdf, *self.keys, *self.part_of

    def finding(self, check: Check, text: str, remedy: str = "", cause: str = "") -> Finding:
        return Finding(check, self.label, text, remedy, cause, self.id)


# What a HostFile is. The first three go where the image keeps such things. A FILE goes at the first of its
# paths, unless the image has one of them. A SHARED one can be written to, and a REPLACEMENT only ever covers.
LIBRARY, LIBRARY_32, PROGRAM = "library", "32-bit library", "program"
FILE, SHARED, REPLACEMENT = "file", "shared", "replacement"


class HostFile(NamedTuple):
    """A file of the host's, and the names or paths under which the container must find it."""

    source: str
    names: tuple[str, ...]
    role: str = LIBRARY
    # What it means for the job if the file cannot be put in.
    effect: str = PARTIAL
    # What it has in place of the source's content.
    text: str | None = None
    # Its source is a path in the image.
    in_image: bool = False


def device_label(name: str, bdf: str) -> str:
    return f"{bdf} ({name})" if bdf and bdf != name else name


def outside_cgroup(label: str, first: Node) -> Finding | None:
    return not_the_jobs(label) if first.denial == errno.EPERM else None


def not_the_jobs(label: str) -> Finding:
    remedy = "ask the scheduler for it (--gres), or select another"
    return UNAVAILABLE.finding(label, "it is outside this job's cgroup", remedy)
