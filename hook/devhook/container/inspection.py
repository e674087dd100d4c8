"""Look at nodes from the container's side.

Only stat and access(2) are used: opening a node can act on its device, and some open only once.
"""

import errno
import os
import stat
from collections.abc import Iterable
from typing import TYPE_CHECKING

from devhook.container.access import Access
from devhook.linux import syscalls
from devhook.linux.rooted import Root
from devhook.model.device import Node, NodeView

if TYPE_CHECKING:
    from devhook.linux.selinux import Enforcer


def look_at(container: Access, nodes: Iterable[Node], as_user: bool) -> dict[str, NodeView]:
    wanted = {node.path: node for node in nodes}
    if not wanted:
        return {}
    selinux = None
    if container.process_label:
        from devhook.linux.selinux import enforcer_for

        selinux = enforcer_for(container.process_label)

    def inside(root: Root) -> dict[str, tuple[int, int, int, int, int, bool, str]]:
        return {path: (*_look(root, node, selinux),) for path, node in wanted.items()}

    return {path: NodeView(*seen) for path, seen in container.probe(inside, as_user).items()}


def _look(root: Root, node: Node, selinux: "Enforcer | None") -> NodeView:
    try:
        place = root.find(node.path)
    except PermissionError:
        return NodeView(denial=errno.EACCES)
    if place is None:
        return NodeView()
    with place:
        found = os.fstat(place.fd)
        file = found.st_mode, found.st_rdev, found.st_uid, found.st_gid
        if not stat.S_ISCHR(found.st_mode):
            return NodeView(*file)
        denial = syscalls.access(place.name, node.access, place.trail[-2])
        if denial not in (0, errno.EACCES, errno.EPERM):
            raise OSError(denial, os.strerror(denial), node.path)
        on_nodev = bool(os.fstatvfs(place.fd).f_flag & os.ST_NODEV)
        return NodeView(
            *file, denial, on_nodev, selinux.denies(place.fd, node.access, node.mapped) if selinux else ""
        )
