"""From inside a container: can every device that shows be used, and does every usable one show?"""

from __future__ import annotations

import errno
import os
import stat

from devhook.errors import Problem
from devhook.host import Host
from devhook.inventory import pci, rdma
from devhook.inventory.model import Node

_REQUEST_IT = "request it, or let devhook hide it: set MELLANOX_VISIBLE_DEVICES or RDMA_VISIBLE_DEVICES"
_COMPANIONS = (("/dev", "nvidia", "/dev/nvidiactl"), ("/dev/vfio", "", "/dev/vfio/vfio"))


def compare(host: Host) -> tuple[list[str], list[Problem]]:
    """The usable devices, and the mismatches."""
    listed = set(host.entries(rdma.CLASS))
    shown = dict.fromkeys(sorted(listed), rdma.CLASS)
    verbs_entries = [f"{rdma.VERBS}/{entry}" for entry in host.entries(rdma.VERBS)]
    # Tools such as lshca go by way of each PCI function, and so see past a cover on the class.
    for function in (f"{pci.DEVICES}/{bdf}" for bdf in host.entries(pci.DEVICES)):
        for name in host.entries(f"{function}/infiniband"):
            shown.setdefault(name, function)
        verbs_entries += [
            f"{function}/infiniband_verbs/{e}" for e in host.entries(f"{function}/infiniband_verbs")
        ]
    verbs = {
        host.read(f"{entry}/ibdev"): Node(
            host, f"{rdma.NODES}/{os.path.basename(entry)}", host.read(f"{entry}/dev"), ""
        )
        for entry in verbs_entries
    }
    usable, problems = [], []
    for name, place in shown.items():
        node = verbs.get(name)
        parent = host.follow(f"{rdma.CLASS}/{name}").rsplit("/", 2)[0]
        if node is None and pci.owner(parent)[0] and host.entries(f"{parent}/infiniband_verbs"):
            continue  # An SMI device, which is a part of the adapter beside it.
        if obstacle := _obstacle(host, node) if node else "it has no verbs entry":
            problems.append(Problem(name, f"it shows in {place}, but {obstacle}", _REQUEST_IT))
        else:
            usable.append(name)
    if usable and (obstacle := _obstacle(host, rdma.connection_manager(host))):
        problems.append(Problem("every RDMA device", obstacle, "grant rdma_cm too, or modprobe rdma_ucm"))
    accounted = {node.path for name, node in verbs.items() if name in listed}
    for path in _numbered(host, rdma.NODES, "uverbs"):
        if _opens(host, path) and path not in accounted:
            text = f"it opens, but {rdma.CLASS} shows no device for it"
            problems.append(Problem(path, text, "request that device"))
    for directory, prefix, companion in _COMPANIONS:
        paths = _numbered(host, directory, prefix)
        opening = [path for path in paths if _opens(host, path)]
        usable += opening
        if opening and not _opens(host, companion):
            problems.append(
                Problem(opening[0], f"it opens, but {companion} does not", f"grant {companion} too")
            )
        # The host's whole /dev, known by kmsg, rightly has nodes that are other jobs'.
        if not (host.stat("/dev/kmsg") and _opens(host, companion)):
            text, remedy = (
                "it is there, but does not open",
                "check its mode and cgroup; a reload can drop rules",
            )
            problems += [Problem(path, text, remedy) for path in paths if path not in opening]
    return usable, problems


def _obstacle(host: Host, node: Node) -> str:
    if node.fault or not node.denial:
        return node.fault or (f"{node.path} is on a nodev mount" if host.is_nodev(node.path) else "")
    if node.denial == errno.EACCES:
        return f"{node.path} is closed to this user: mode {node.mode:04o}, owner {node.uid}:{node.gid}"
    return f"the cgroup denies {node.path}"


def _opens(host: Host, path: str) -> bool:
    found = host.stat(path)
    is_device = found is not None and stat.S_ISCHR(found[0])
    return is_device and not host.denial(path, os.R_OK | os.W_OK) and not host.is_nodev(path)


def _numbered(host: Host, directory: str, prefix: str) -> list[str]:
    names = (name for name in host.entries(directory) if name.startswith(prefix))
    return [f"{directory}/{name}" for name in names if name[len(prefix) :].isdecimal()]
