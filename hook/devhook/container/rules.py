"""Device rules for a live container's own cgroup."""

import errno

from devhook.container.access import Access
from devhook.container.oci_access import OciAccess
from devhook.linux.files import write_attribute
from devhook.model.device import Node


def allow_nodes(nodes: list[Node], container: Access, theirs: list[Node]) -> str:
    """Returns why the rules will not survive a systemd reload, or "" if they will.

    `theirs` are nodes that an earlier hook allowed. Told of ours alone, systemd would revoke them at once.
    """
    if not isinstance(container, OciAccess) or container.cgroup.is_ours:
        return ""  # It has no cgroup of its own, and may open whatever we may.
    cgroup = container.cgroup
    directory = cgroup.directory()
    # The last part of "/a/path", or of the systemd driver's "slice:prefix:name".
    expected = container.cgroups_path.rstrip("/").replace(":", "/").rpartition("/")[2] or container.name
    above = directory.rpartition("/")[0]
    # crun keeps the process one level below its scope, and may filter on both.
    directories = [above, directory] if above.endswith(f"{expected}.scope") else [directory]
    if not expected or expected not in directories[0].rpartition("/")[2]:
        raise OSError(errno.EPERM, "it is not the one that the container's config names", directory)
    if not cgroup.holds_only_container(directories[0]):
        raise OSError(errno.EPERM, "it holds other processes than the container's", directories[0])

    programs: list[int] = []
    for path in directories:
        if cgroup.v2:
            from devhook.container.device_filter import extend

            added = extend(path, [(node.major, node.minor) for node in nodes])
            programs = programs or added
        else:
            for node in nodes:
                write_attribute(f"{path}/devices.allow", f"c {node.numbers} rw")
    unit = directories[0].rpartition("/")[2]
    if not unit.endswith(".scope"):
        return ""
    from devhook.container.systemd import make_lasting

    return make_lasting(unit, nodes + theirs, programs)
