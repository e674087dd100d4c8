"""Device nodes, as the kernel lists them and as the host's /dev has them."""

import os
import stat
from functools import cache

from devhook.host import Host
from devhook.model.checks import unreadable
from devhook.model.device import READ_WRITE, Node


def read_node(
    host: Host,
    path: str,
    numbers: str,
    remedy: str = "",
    witness: tuple[str, str] | None = None,
    optional: bool = False,
    access: int = READ_WRITE,
    mapped: bool = True,
) -> Node:
    """`numbers` is the kernel's MAJOR:MINOR for it. Anything else means that the kernel does not list it."""
    first, _, second = numbers.partition(":")
    major, minor = (int(first), int(second)) if first.isdecimal() and second.isdecimal() else (-1, -1)
    listing = path, major, minor, remedy, witness, optional, access
    try:
        kind, uid, gid, device = host.stat(path) or (0, 0, 0, 0)
        sound = stat.S_ISCHR(kind) and os.major(device) == major and os.minor(device) == minor
        return Node(
            *listing, kind, device, uid, gid, host.denial(path, access) if sound else 0, mapped=mapped
        )
    except OSError as error:
        return Node(*listing, unreadable=unreadable(path, error))


def sysfs_node(
    host: Host,
    path: str,
    entry: str,
    remedy: str,
    witness: tuple[str, str] | None = None,
    optional: bool = False,
    mapped: bool = True,
) -> Node:
    """The node for a directory in sysfs, whose `dev` file has its numbers."""
    try:
        numbers = host.read(f"{entry}/dev")
    except OSError as error:
        return Node(path, remedy=remedy, optional=optional, unreadable=unreadable(path, error))
    return read_node(
        host, path, numbers, remedy, witness or (f"{entry}/dev", numbers), optional, mapped=mapped
    )


def misc_node(host: Host, path: str, module: str) -> Node:
    entry = f"/sys/class/misc/{path.rpartition('/')[2]}"
    node = sysfs_node(host, path, entry, udev_remedy("misc"), mapped=False)
    return node if node.listed else node._replace(remedy=f"modprobe {module}")


def existing_node(host: Host, path: str) -> Node:
    """The node at a path, taken at its word for its numbers."""
    kind, _, _, device = host.stat(path) or (0, 0, 0, 0)
    return read_node(host, path, f"{os.major(device)}:{os.minor(device)}" if stat.S_ISCHR(kind) else "")


def existing_nodes(host: Host, prefixes: tuple[str, ...]) -> list[Node]:
    """The nodes in /dev whose paths start so, and those in such directories."""
    paths = [path for name in host.entries("/dev") if (path := f"/dev/{name}").startswith(prefixes)]
    paths += [f"{path}/{name}" for path in paths for name in host.entries(path)]
    return [node for path in paths if not (node := existing_node(host, path)).fault]


def character_major(host: Host, name: str) -> str:
    """Empty if no driver of that name is loaded."""
    characters = host.read("/proc/devices").partition("Block devices")[0]
    return next((row[0] for row in map(str.split, characters.splitlines()) if row[1:] == [name]), "")


# Thousands of nodes can share one.
@cache
def udev_remedy(subsystem: str) -> str:
    return f"udevadm trigger --action=add --subsystem-match={subsystem}"
