"""Check a grant from the container's side.

Only stat and access(2) are used: opening issm would make its port a subnet manager, and a VFIO group
opens only once.
"""

from __future__ import annotations

import errno
import os

from devhook.errors import Problem
from devhook.linux import syscalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devhook.container import Container
    from devhook.inventory.model import Device, Node
    from devhook.linux.rooted import Root
    from devhook.plan.model import Plan

# What is wrong with a node, and the remedy, by path.
Gaps = dict[str, tuple[str, str]]

_DENIED = "is there, but the container's cgroup denies it"
_REGRANT = "correct or renew what grants it: --device, a volume, the device plugin or the CDI spec"


def verify(plan: Plan, container: Container, as_user: bool) -> list[Device]:
    """Raise a refusal for any gap, or return the devices that the container holds."""
    problems = [
        Problem(plan.subjects[path], *gap)
        for path, gap in _probe(container, list(plan.nodes.values()), as_user).items()
    ]
    held = list(plan.devices)
    audited = {node.path: node for audit in plan.audits for node in audit.nodes}
    # What others granted is judged by presence and cgroup alone: KubeVirt changes owners later.
    gaps = _probe(container, list(audited.values()), as_user=False)
    named_kinds = {audit.device.kind for audit in plan.audits if audit.required}
    for audit in plan.audits:
        gap = gaps.get(audit.nodes[0].path)
        if audit.required or gap is None or (gap[0].endswith(_DENIED) and not audit.incidental):
            problems += [Problem(audit.device.label, *gaps[n.path]) for n in audit.nodes if n.path in gaps]
            if audit.device.kind not in named_kinds:
                held.append(audit.device)
    if problems:
        raise plan.refusal(problems)
    return held


def opening(container: Container, nodes: list[Node]) -> list[Node]:
    gaps = _probe(container, nodes, as_user=False)
    return [node for node in nodes if node.path not in gaps]


def _probe(container: Container, nodes: list[Node], as_user: bool) -> Gaps:
    def inside(root: Root) -> Gaps:
        return {node.path: gap for node in nodes if (gap := find_gap(root, node, as_user))}

    return container.probe(inside, as_user) if nodes else {}


def find_gap(root: Root, node: Node, as_user: bool) -> tuple[str, str] | None:
    if not node.listed:
        return node.fault, node.problem("").remedy
    try:
        place = root.find(node.path)
    except PermissionError:
        return (
            f"{node.path} is in a directory that is closed to the container's user",
            "chmod 0755 that directory",
        )
    if place is None:
        return f"{node.path} is missing in the container", _REGRANT
    with place:
        found = os.fstat(place.fd)
        if mismatch := node.mismatch(found.st_mode, found.st_rdev):
            return f"in the container, {mismatch}", _REGRANT
        if os.fstatvfs(place.fd).f_flag & os.ST_NODEV:
            return f"{node.path} is on a nodev mount in the container", "mount it with the dev option"
        denial = syscalls.access(place.name, node.access, place.trail[-2])
    if denial == errno.EACCES and as_user:
        owner = f"mode {found.st_mode & 0o7777:04o}, owner {found.st_uid}:{found.st_gid}"
        return f"{node.path} is closed to the container's user: {owner}", "run as its owner or in its group"
    if denial not in (0, errno.EACCES, errno.EPERM):
        raise OSError(denial, os.strerror(denial), node.path)
    if denial == errno.EPERM:
        remedy = f"grant it as a device, not as a volume, or add the rule 'c {node.numbers} rw'"
        return f"{node.path} {_DENIED}", remedy
    return None
