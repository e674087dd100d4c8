"""What planning needs to know about a container, as plain data."""

from __future__ import annotations

import errno

from devhook.linux.process import IDENTITY, Credentials, IdMap, to_inside, to_outside

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devhook.inventory.model import Node
    from devhook.inventory.rdma import Port
    from devhook.schemas import Json

# How an owner looks from a user namespace that does not map it.
_UNMAPPED = 65534


class User:
    """The container's user, in the ids that the host's nodes carry."""

    def __init__(self, inside: Credentials, uids: IdMap = IDENTITY, gids: IdMap = IDENTITY) -> None:
        self.name = f"uid {inside.uid}"
        self.uid = to_outside(uids, inside.uid)
        self.groups = {to_outside(gids, gid) for gid in (inside.gid, *(inside.groups or ()))}
        self.overrides_modes = inside.overrides_modes
        self.uids, self.gids = uids, gids

    def may_open(self, node: Node, rootless: bool) -> bool:
        # Capabilities count only on files whose owner the user namespace maps.
        if (
            self.overrides_modes
            and not (rootless and _UNMAPPED in (node.uid, node.gid))
            and to_inside(self.uids, node.uid) >= 0
            and to_inside(self.gids, node.gid) >= 0
        ):
            return True
        shift = 6 if node.uid == self.uid else 3 if node.gid in self.groups else 0
        return node.mode >> shift & node.access == node.access


class Grants:
    """What the container gets without devhook."""

    def __init__(self, paths: set[str], whole_dev: bool = False, rules: list[Json] | None = None) -> None:
        # Nodes, and directories of nodes, that it was given by name.
        self.paths = paths
        self.whole_dev = whole_dev
        # None where no device cgroup applies.
        self.rules = rules

    def presents(self, node: Node) -> bool:
        directory = node.path.rpartition("/")[0]
        return not self.paths.isdisjoint((node.path, directory, directory.rpartition("/")[0]))

    def permits(self, node: Node) -> bool:
        for rule in reversed(self.rules or []):
            if (
                rule.get("type", "a") in ("", "a", "c")
                and rule.get("major") in (None, -1, node.major)
                and rule.get("minor") in (None, -1, node.minor)
            ):
                access = set(rule.get("access") or "rwm") & {"r", "w"}
                if len(access) == 2 or (access and not rule.get("allow")):
                    return bool(rule.get("allow"))
        return self.rules is None

    def holds(self, node: Node) -> bool:
        """Granted on purpose: by name, or by a cgroup rule on top of the host's /dev."""
        return self.reaches(node) and (self.presents(node) or self.rules is not None)

    def reaches(self, node: Node) -> bool:
        there = self.whole_dev or self.presents(node)
        return there and self.permits(node) and not node.fault and node.denial != errno.EPERM


class Target:
    """By default, an ordinary container that runs as whoever is asking."""

    def __init__(self) -> None:
        self.user: User | None = None
        # Started without root, so its nodes are the host's own, bound in.
        self.rootless = False
        self.grants = Grants(set())
        # A pod's namespace, "" if that is not certain, and None outside Kubernetes.
        self.namespace: str | None = None
        self.sys_admin = False
        # It may already open every device.
        self.privileged = False
        # Whether NVIDIA's toolkit serves it: "", or "before" or "after" this hook.
        self.toolkit = ""
        self.mounted_gpu_ids: list[str] = []
        self.default_capabilities = ["compute", "utility"]
        # A CDI spec has made the grant, which is only checked.
        self.by_cdi = False
        self.memlock: int | None = None
        self.own_network = False
        self.rdma_view: dict[str, list[Port]] | None = None

    @property
    def owners_may_change(self) -> bool:
        """In a pod, nodes that CDI granted can be given to their user later, as KubeVirt does."""
        return self.by_cdi and self.namespace is not None

    def shuts_out(self, node: Node) -> bool:
        if self.owners_may_change:
            return False
        if node.denial == errno.EACCES:
            return True
        # An ACL or an unmapped group may let it in, which only verification can tell.
        if self.user is None or (self.rootless and not node.optional):
            return False
        return not self.user.may_open(node, self.rootless)
