"""A container's user, and the nodes that its ids let it open."""

from typing import NamedTuple

from devhook.model.device import Node

# Rows of: first id inside, first id outside, count.
IdMap = tuple[tuple[int, int, int], ...]
IDENTITY: IdMap = ((0, 0, 2**32 - 1),)
# How an owner looks from a user namespace that does not map it.
_UNMAPPED = 65534


class User(NamedTuple):
    """With the ids that it has in its own user namespace."""

    uid: int
    gid: int
    # None where the caller's groups are kept.
    groups: tuple[int, ...] | None = ()
    overrides_modes: bool = False
    uids: IdMap = IDENTITY
    gids: IdMap = IDENTITY
    # The caller's groups that it keeps, by the host's numbers.
    kept_groups: tuple[int, ...] = ()

    def may_open(self, node: Node, rootless: bool) -> bool:
        owner, group = to_inside(self.uids, node.uid), to_inside(self.gids, node.gid)
        # Capabilities count only on files whose owner the user namespace maps.
        mapped = owner >= 0 and group >= 0 and not (rootless and _UNMAPPED in (node.uid, node.gid))
        if self.overrides_modes and mapped:
            return True
        is_member = group in (self.gid, *(self.groups or ())) or node.gid in self.kept_groups
        shift = 6 if owner == self.uid else 3 if is_member else 0
        return node.mode >> shift & node.access == node.access


def to_outside(rows: IdMap, inside: int) -> int:
    """-1 for an id that is not mapped."""
    return next((start + inside - first for first, start, count in rows if 0 <= inside - first < count), -1)


def to_inside(rows: IdMap, outside: int) -> int:
    return next((first + outside - start for first, start, count in rows if 0 <= outside - start < count), -1)
