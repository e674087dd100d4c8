"""Nodes that a container has and should not: covers for a directory that it shares with the host."""

import stat
from collections.abc import Iterable, Iterator, Mapping

from devhook.host import Host
from devhook.host.nodes import existing_node
from devhook.model.checks import DEGRADED, WITHHELD, Finding
from devhook.model.device import Device, Node
from devhook.model.grant import Covers, Grant, Terms

# What else a directory of nodes has, by path: a node, or the path that a link leads to.
Extras = Mapping[str, Node | str]


def is_shared(directory: str, terms: Terms) -> bool:
    given = terms.spec.given
    return given.whole_dev or directory in given.paths


def read_extras(host: Host, directory: str, known: set[str]) -> Extras:
    """One level of subdirectories is read too, which is where udev keeps its links."""
    extras: dict[str, Node | str] = {}
    for path in (f"{directory}/{name}" for name in host.entries(directory)):
        if path not in known and (found := host.stat(path)):
            members = [f"{path}/{name}" for name in host.entries(path)] if stat.S_ISDIR(found[0]) else [path]
            extras |= {m: host.follow(m) or existing_node(host, m) for m in members if m not in known}
    return extras


def cover_directory(
    grant: Grant, directory: str, nodes: Iterable[Node], staying: Iterable[Node], extras: Extras
) -> Covers:
    """Keeps what is granted, what is `staying`, what others gave, and the links to any of those."""
    given = grant.terms.spec.given
    if not is_shared(directory, grant.terms):
        return {}
    others = [*nodes, *(extra for extra in extras.values() if isinstance(extra, Node))]
    kept = {*grant.edits.paths, *(node.path for node in staying), *(n.path for n in others if given.holds(n))}
    firsts = (device.nodes[0] for device in grant.scan.devices if device.nodes)
    if directory in given.paths and all(node.path in kept or node.absent for node in firsts):
        return {}  # A volume was asked for, and is covered only for the sake of a node that would not open.
    kept |= {path for path, extra in extras.items() if isinstance(extra, str) and extra in kept}
    return keeping(directory, kept)


def keeping(directory: str, kept: Iterable[str]) -> Covers:
    """Returns the covers that leave only these paths in a directory."""
    covers: Covers = {directory: set()}
    for path in sorted(kept):
        while path.startswith(f"{directory}/"):
            path, _, name = path.rpartition("/")
            covers.setdefault(path, set()).add(name)
    return covers


def is_covered(path: str, covers: Mapping[str, set[str]]) -> bool:
    directory, _, name = path.rpartition("/")
    return name not in covers.get(directory, (name,))


def given_against_policy(device: Device, barred: Iterable[Node], terms: Terms) -> Iterator[Finding]:
    """Yields a finding for each of these nodes that the spec has. Only our own CDI spec must not have one."""
    check = WITHHELD if terms.caller.by_cdi else WITHHELD.meaning(DEGRADED)
    for node in (node for node in barred if node.path in terms.spec.given.paths):
        text = f"policy does not hand out {node.path}, which the container was given"
        yield device.finding(check, text, terms.caller.advice.regrant)
