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
from devhook.linux.rooted import Place, Root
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
        views, places = {}, root.find_each(wanted)
        for number, (path, node) in enumerate(wanted.items()):
            try:
                place = next(places)
            except PermissionError:
                views[path], places = (
                    (*NodeView(denial=errno.EACCES),),
                    root.find_each(list(wanted)[number + 1 :]),
                )
            else:
                views[path] = (*_look(place, node, selinux),)
        return views

    return {path: NodeView(*seen) for path, seen in container.probe(inside, as_user).items()}


def _look(place: Place | None, node: Node, selinux: "Enforcer | None") -> NodeView:
    if place is None:
        return NodeView()
    try:
        found = os.fstat(place.fd)
        file = found.st_mode, found.st_rdev, found.st_uid, found.st_gid
        if not stat.S_ISCHR(found.st_mode):
            return NodeView(*file)
        denial = syscalls.access(place.name, node.access, place.trail[-2])
        if denial not in (0, errno.EACCES, errno.EPERM):
            raise OSError(denial, os.strerror(denial), node.path)
        on_nodev = bool(os.fstatvfs(place.fd).f_flag & os.ST_NODEV)
        label = selinux.denies(place.fd, node.access, node.mapped) if selinux else ""
    except OSError as error:
        place.name_in(error)
        raise
    return NodeView(*file, denial, on_nodev, label)
