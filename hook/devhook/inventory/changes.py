"""The last step of a start: the kernel still has what was granted."""

from collections.abc import Iterator

from devhook.errors import Finding
from devhook.families import family_named
from devhook.host import Host
from devhook.model.checks import HOST, in_flux, unreadable
from devhook.model.device import Node
from devhook.model.grant import Grant


def read_changes(host: Host, grant: Grant) -> list[Finding]:
    try:
        return list(_changes(host, grant))
    except OSError as error:
        return [unreadable(HOST, error)]


def _changes(host: Host, grant: Grant) -> Iterator[Finding]:
    devices = grant.asked_for
    audits = (audit for audit in grant.audits if audit.device in devices)
    audited = [(audit.device.label, node) for audit in audits for node in audit.nodes if not node.extra]
    for subject, node in (*grant.nodes.values(), *audited):
        if not _is_still_listed(host, node):
            yield in_flux(subject, f"the kernel no longer has {node.path}")
    for device in devices:
        if device.driver_link and not device.faults and not host.readlink(device.driver_link):
            yield in_flux(device.label, "it has lost its driver")
    if devices and (read := family_named(grant.family).steps().read_changes):
        yield from read(host, grant)


def _is_still_listed(host: Host, node: Node) -> bool:
    if node.witness is None:
        return True
    file, line = node.witness
    text = host.read(file)
    return text == line or line.split() in map(str.split, text.splitlines())
