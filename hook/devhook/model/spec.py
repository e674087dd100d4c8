"""What a container is and has without devhook."""

import errno
from collections.abc import Mapping
from typing import NamedTuple

from devhook.model.device import Node, NodeView
from devhook.model.users import User


class DeviceRule(NamedTuple):
    """One of a device cgroup's rules. -1 stands for any number."""

    allow: bool
    type: str = "a"
    major: int = -1
    minor: int = -1
    access: str = "rwm"


class Given(NamedTuple):
    """What the container gets without devhook."""

    # Nodes, and directories of nodes, that it was given by name.
    paths: frozenset[str] = frozenset()
    # Whether its /dev is the host's.
    whole_dev: bool = False
    # None where no device cgroup applies.
    rules: tuple[DeviceRule, ...] | None = None
    # Those of the paths that are bound from the host only after the hook has run.
    pending: frozenset[str] = frozenset()
    # Those of the paths that are volumes, and not devices.
    volumes: frozenset[str] = frozenset()
    # By path, the nodes that the runtime makes.
    made: Mapping[str, NodeView] = {}

    def presents(self, node: Node) -> bool:
        if not self.paths:
            return False
        directory = node.path.rpartition("/")[0]
        return not self.paths.isdisjoint((node.path, directory, directory.rpartition("/")[0]))

    def permits(self, node: Node) -> bool:
        for rule in reversed(self.rules or ()):
            if rule.type in ("a", "c") and rule.major in (-1, node.major) and rule.minor in (-1, node.minor):
                access = set(rule.access) & {"r", "w"}
                if len(access) == 2 or (access and not rule.allow):
                    return rule.allow
        return self.rules is None

    def holds(self, node: Node) -> bool:
        """Says whether it was granted on purpose: by name, or by a cgroup rule on top of the host's /dev."""
        return (self.rules is not None or self.presents(node)) and self.reaches(node)

    def has_own(self, node: Node) -> bool:
        """Says whether the host's node is missing or stale, where the spec makes one of its own."""
        return bool(node.fault) and node.path in self.paths

    def reaches(self, node: Node) -> bool:
        there = self.whole_dev or self.presents(node)
        return there and self.permits(node) and not node.fault and node.denial != errno.EPERM


class Spec(NamedTuple):
    """By default, an ordinary container that runs as whoever is asking."""

    user: User | None = None
    # Owners and modes are not judged: the question is about the host, or they are yet to be changed.
    any_user: bool = False
    # Started without root, so its nodes are the host's own, bound in.
    rootless: bool = False
    given: Given = Given()
    sys_admin: bool = False
    # It may already open every device.
    privileged: bool = False
    # Where /dev/null is mounted, which some device plugins use to say what they allocated.
    null_mounts: tuple[str, ...] = ()
    # None for no limit.
    memlock: int | None = None
    # Whether its own settings keep that limit below the one that it would inherit.
    sets_memlock: bool = False
    # The size of its /dev/shm, or None if that is not known.
    shared_memory: int | None = None
    own_network: bool = False
    # Its program and that one's arguments, where they are known.
    arguments: tuple[str, ...] = ()
    # Its first process, or 0 if it has none yet.
    pid: int = 0
    # False where more will be mounted in its root, or where that cannot be looked at yet.
    image_is_complete: bool = True

    @property
    def has_every_device(self) -> bool:
        """Without root, --privileged leaves no rule to know it by, but binds in the host's every node."""
        return self.privileged or (self.sys_admin and {"/dev/kmsg", "/dev/mem"} <= self.given.paths)

    def holds_under(self, prefixes: tuple[str, ...]) -> bool:
        """Says whether it was given, by name, a node or directory whose path starts like one of these."""
        return not self.has_every_device and any(path.startswith(prefixes) for path in self.given.paths)

    def shuts_out(self, node: Node) -> bool:
        if self.any_user:
            return False
        if node.denial == errno.EACCES:
            return True
        # An ACL or an unmapped group may let it in, which only verification can tell.
        if self.user is None or (self.rootless and not node.optional):
            return False
        return not self.user.may_open(node, self.rootless)
