"""Devices and their nodes, as plain records."""

from __future__ import annotations

import errno
import os
import stat

from devhook.errors import Problem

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
        found = host.stat(path)
        self.absent = found is None
        kind, self.uid, self.gid, device = found or (0, 0, 0, 0)
        self.mode = stat.S_IMODE(kind)
        self.fault = self.mismatch(kind, device)
        self.denial = 0 if self.fault else host.denial(path, access)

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

    @property
    def label(self) -> str:
        return f"{self.bdf} ({self.name})" if self.bdf and self.bdf != self.name else self.name

    def deny_keys(self) -> list[str]:
        return [self.bdf, *self.keys]

    def note_cgroup(self) -> None:
        if self.nodes and self.nodes[0].denial == errno.EPERM:
            text = "it is outside this job's cgroup"
            self.foreign = Problem(self.label, text, "ask the scheduler for it (--gres), or select another")

    def all_faults(self) -> list[Problem]:
        return self.faults + [node.problem(self.label) for node in self.nodes if node.fault]

    def details(self, host: Host) -> Json:
        """What only people need, and so is read only for them."""
        return {}


def udev_remedy(subsystem: str) -> str:
    return f"udevadm trigger --action=add --subsystem-match={subsystem}"


def misc_node(host: Host, path: str, module: str) -> Node:
    numbers = host.read(f"/sys/class/misc/{path.rpartition('/')[2]}/dev")
    return Node(host, path, numbers, udev_remedy("misc") if numbers else f"modprobe {module}")
