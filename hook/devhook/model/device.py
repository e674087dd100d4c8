"""Devices and their nodes, as plain records."""

from __future__ import annotations

import errno
import os
import stat

from devhook.errors import Problem, cannot_read, unreadable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devhook.host import Host
    from devhook.schemas import Json


class Node:
    """A character device that the kernel lists, and what the host's /dev has under its name."""

    def __init__(
        self, host: Host, path: str, numbers: str, remedy: str, access: int = os.R_OK | os.W_OK
    ) -> None:
        major, _, minor = numbers.partition(":")
        self.listed = major.isdecimal() and minor.isdecimal()
        self.path = path
        self.major, self.minor = (int(major), int(minor)) if self.listed else (0, 0)
        self.remedy = remedy
        self.access = access
        # Left out, not refused, where its owner and mode shut the user out on the host too.
        self.optional = False
        # The arguments with which nvidia-modprobe makes it.
        self.made_by: list[str] = []
        # A kernel file, and a line that it holds for as long as the kernel has this device.
        self.witness: tuple[str, str] | None = None
        self.absent, self.uid, self.gid, self.mode, self.denial = False, 0, 0, 0, 0
        self.error: OSError | None = None
        try:
            found = host.stat(path)
            self.absent = found is None
            kind, self.uid, self.gid, device = found or (0, 0, 0, 0)
            self.mode = stat.S_IMODE(kind)
            self.fault = self.mismatch(kind, device)
            self.denial = 0 if self.fault else host.denial(path, access)
        except OSError as error:
            self.mark_unreadable(error)

    def mark_unreadable(self, error: OSError) -> None:
        self.error, self.fault, self.absent = error, cannot_read(error), False

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def numbers(self) -> str:
        return f"{self.major}:{self.minor}"

    def mismatch(self, kind: int, device: int) -> str:
        """How a file with this st_mode (0 for none) and st_rdev differs from what the kernel lists."""
        if not self.listed:
            return f"{self.path} cannot work: the kernel does not list it"
        if not kind:
            return f"{self.path} is missing, though the kernel lists it as {self.numbers}"
        if not stat.S_ISCHR(kind):
            return f"{self.path} is not a character device"
        if (os.major(device), os.minor(device)) != (self.major, self.minor):
            found = f"{os.major(device)}:{os.minor(device)}"
            return f"{self.path} is stale: it is {found}, but the kernel lists it as {self.numbers}"
        return ""

    def problem(self, subject: str) -> Problem:
        if self.error:
            return unreadable(subject, self.error)
        in_the_way = self.listed and not self.absent
        return Problem(subject, self.fault, f"rm {self.path}; {self.remedy}" if in_the_way else self.remedy)

    def as_json(self) -> Json:
        return {"path": self.path, "major": self.major, "minor": self.minor}


class Device:
    """Something that a selector can name. Its first node is the one that stands for it."""

    def __init__(self, kind: str, name: str, bdf: str, path: str) -> None:
        self.kind = kind
        self.name = name
        self.bdf = bdf
        self.path = path
        self.index: int | None = None
        self.keys = [name, bdf] if bdf and bdf != name else [name]
        self.nodes: list[Node] = []
        # Broken: it refuses `all`, and refuses when named.
        self.faults: list[Problem] = []
        # Someone else's: `all` leaves it out, and it refuses when named.
        self.foreign: Problem | None = None
        # Why it may have a name that is not among its keys.
        self.doubt = ""
        # The link to its driver, which the kernel removes first of all.
        self.driver_link = ""

    @property
    def label(self) -> str:
        return f"{self.bdf} ({self.name})" if self.bdf and self.bdf != self.name else self.name

    def deny_keys(self) -> list[str]:
        return [self.bdf, *self.keys]

    def note_cgroup(self) -> None:
        if self.nodes and self.nodes[0].denial == errno.EPERM:
            text = "it is outside this job's cgroup"
            self.foreign = Problem(self.label, text, "ask the scheduler for it (--gres), or select another")

    def note_driver(self, host: Host) -> str:
        """Returns the name of its PCI function's driver."""
        self.driver_link = f"{self.path}/driver"
        try:
            if driver := host.link_name(self.driver_link):
                return driver
            self.faults.append(in_flux(self.label, "it has lost its driver"))
        except OSError as error:
            self.faults.append(unreadable(self.label, error))
        return ""

    def all_faults(self) -> list[Problem]:
        return self.faults + [node.problem(self.label) for node in self.nodes if node.fault]

    def details(self, host: Host) -> Json:
        """What only people need, and so is read only for them."""
        return {}


def udev_remedy(subsystem: str) -> str:
    return f"udevadm trigger --action=add --subsystem-match={subsystem}"


def in_flux(subject: str, sign: str) -> Problem:
    return Problem(subject, f"it is arriving or leaving: {sign}", "start again once it has settled; dmesg")


def sysfs_node(host: Host, path: str, entry: str, remedy: str) -> Node:
    """The node for a directory in sysfs, whose `dev` file has its numbers."""
    try:
        numbers = host.read(f"{entry}/dev")
    except OSError as error:
        node = Node(host, path, "", remedy)
        node.mark_unreadable(error)
        return node
    node = Node(host, path, numbers, remedy)
    node.witness = f"{entry}/dev", numbers
    return node


def misc_node(host: Host, path: str, module: str) -> Node:
    node = sysfs_node(host, path, f"/sys/class/misc/{path.rpartition('/')[2]}", udev_remedy("misc"))
    if not node.listed:
        node.remedy = f"modprobe {module}"
    return node
