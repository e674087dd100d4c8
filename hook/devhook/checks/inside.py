"""Judge a grant by what a look inside the container found."""

import errno
from collections.abc import Iterator, Mapping

from devhook.errors import REFUSE, REQUEST, Finding
from devhook.families import family_named
from devhook.families.covers import is_shared
from devhook.model.checks import DEVICE_NODE, GRANTED_BY_OTHERS, NO_ACCESS, STRAY_NODE
from devhook.model.device import Device, Node, Sight
from devhook.model.grant import ACCELERATOR, VERIFY, Audit, Grant

# By the path of the node.
Sights = Mapping[str, Sight]

_REGRANT = "correct or renew what grants it: --device, a volume, the device plugin or the CDI spec"


def obstacle(subject: str, node: Node, sight: Sight, as_user: bool = True) -> Finding | None:
    """What keeps the container from using a node."""
    path, name = node.path, node.name
    if not node.listed:
        return node.finding(subject)
    if not sight.file_mode and sight.denial:
        text = f"{path} is in a directory that is closed to the container's user"
        return NO_ACCESS.finding(subject, text, "chmod 0755 that directory")
    if not sight.file_mode:
        return DEVICE_NODE.finding(
            subject, f"{path} is missing in the container", _REGRANT, cause=f"{name} is missing"
        )
    if mismatch := node.mismatch(sight.file_mode, sight.file_device):
        return DEVICE_NODE.finding(
            subject, f"in the container, {mismatch}", _REGRANT, cause=f"{name} is stale"
        )
    if sight.on_nodev:
        text, remedy = f"{path} is on a nodev mount in the container", "mount it with the dev option"
        return NO_ACCESS.finding(subject, text, remedy, cause=f"{name} is on a nodev mount")
    if sight.denial == errno.EPERM and node.of_another_task:
        return None
    if sight.denial == errno.EPERM:
        text = f"{path} is there, but the container's cgroup denies it"
        remedy = f"grant it as a device, not as a volume, or add the rule 'c {node.numbers} rw'"
        return NO_ACCESS.finding(subject, text, remedy, cause=f"its cgroup denies {name}")
    if sight.denial and as_user:
        owner = f"mode {sight.file_mode & 0o7777:04o}, owner {sight.uid}:{sight.gid}"
        text, remedy = (
            f"{path} is closed to the container's user: {owner}",
            "run as its owner or in its group",
        )
        return NO_ACCESS.finding(subject, text, remedy, cause=f"{name} is closed to its user")
    if sight.denied_label:
        text, remedy = (
            f"SELinux denies {path}, labelled {sight.denied_label}",
            "setsebool -P container_use_devices on",
        )
        return DEVICE_NODE.finding(subject, text, remedy, cause=f"SELinux denies {name}")
    return None


def by_others(finding: Finding) -> Finding:
    """What would refuse a device that was asked for is, for any other, a matter for policy."""
    return finding._replace(check=GRANTED_BY_OTHERS.id, level="") if finding.level == REFUSE else finding


def others_nodes(grant: Grant) -> list[Node]:
    """The nodes to look at beside those that devhook adds. Their owners may yet change, as in KubeVirt."""
    return [
        *(node for audit in grant.audits for node in audit.nodes),
        *(d.nodes[0] for d in _bystanders(grant)),
    ]


def _bystanders(grant: Grant) -> list[Device]:
    """Devices whose nodes may have come in with a directory."""
    directory, terms = family_named(grant.family).node_directory, grant.terms
    if not directory or not is_shared(directory, terms) or directory in grant.covers:
        return []
    chosen = set(grant.choice.named) | (set() if grant.choice.mode == VERIFY else set(grant.choice.implied))
    return [device for device in grant.scan.devices if device.nodes and device not in chosen]


def verified(grant: Grant, added: Sights, others: Sights) -> Grant:
    """With the devices that the container really has, and a finding for each gap."""
    target = grant.terms.target
    findings = [
        # A CDI spec may be older than the day on which a node became part of its device.
        by_others(f) if target.by_cdi and node.extra else f
        for subject, node in grant.nodes.values()
        if (f := obstacle(subject, node, added[node.path], not target.any_user))
    ]
    held = [
        device
        for device in grant.held
        if all(audit.device != device or audit.required for audit in grant.audits)
    ]
    named_kinds = {audit.device.kind for audit in grant.audits if audit.required}
    meant = [audit for audit in grant.audits if _is_meant(audit, grant, others)]
    for audit in meant:
        findings += _audit_findings(audit, grant, others)
        # Where every device opens, those that were named are the ones that it holds.
        if not audit.required and not (audit.incidental and audit.device.kind in named_kinds):
            held.append(audit.device)
    findings += _strays(grant, {*held, *(audit.device for audit in meant)}, others)
    return grant._replace(held=tuple(held), findings=(*grant.findings, *findings), sights=others)


def _is_meant(audit: Audit, grant: Grant, sights: Sights) -> bool:
    first = audit.nodes[0]
    sight = sights[first.path]
    if audit.required or not obstacle("", first, sight._replace(denied_label=""), as_user=False):
        return True
    is_listed = first.path in grant.terms.target.given.paths and not grant.terms.target.has_every_device
    return is_listed or (_is_denied(first, sight) and not audit.incidental)


def _is_denied(node: Node, sight: Sight) -> bool:
    return sight.denial == errno.EPERM and not node.mismatch(sight.file_mode, sight.file_device)


def _audit_findings(audit: Audit, grant: Grant, sights: Sights) -> Iterator[Finding]:
    first, label = audit.nodes[0], audit.device.label
    sight = sights[first.path]
    # A device that was not named, and whose own node is not its, was never the container's.
    is_loose = audit.unasked or not (audit.required or not first.mismatch(sight.file_mode, sight.file_device))
    yield from audit.findings
    if audit.required and grant.terms.target.in_pod and first.listed and not sight.file_mode:
        yield _not_allocated(audit, grant)
        return
    for node in audit.nodes:
        if finding := obstacle(label, node, sights[node.path], as_user=False):
            yield by_others(finding) if is_loose or node.extra else finding


def _not_allocated(audit: Audit, grant: Grant) -> Finding:
    node, remedy = audit.nodes[0], "request it from the device plugin, in the pod's resources"
    if family_named(grant.family).role != ACCELERATOR:
        remedy += ", or have the admin add the pod's namespace to allow_namespaces"
    text = f"{node.path} is missing in the container"
    finding = DEVICE_NODE.finding(audit.device.label, text, remedy, cause=f"{node.name} is missing")
    return finding._replace(fault=REQUEST)


def _strays(grant: Grant, judged: set[Device], sights: Sights) -> Iterator[Finding]:
    family, terms = family_named(grant.family), grant.terms
    asks_for_any = family.takes_all and any(s.all or s.auto for s in grant.choice.selections)
    # It was given the directory in order to have devices, and has none.
    in_vain = asks_for_any and not judged and family.node_directory in terms.target.given.paths
    remedy = f"grant devices one by one, not {family.node_directory}"
    if terms.target.in_pod:
        remedy = f"request devices from the device plugin, and mount no hostPath at {family.node_directory}"
    shown = (d for d in _bystanders(grant) if d not in judged and sights[d.nodes[0].path].file_mode)
    strays = []
    for device in shown:
        node = device.nodes[0]
        if finding := obstacle(device.label, node, sights[node.path], as_user=False):
            if in_vain and device in grant.choice.scope:
                yield finding._replace(remedy=remedy) if terms.target.in_pod else finding
            elif not (family.skips_denied and _is_denied(node, sights[node.path])):
                strays.append(finding)
    if strays:
        # They have one cause, and a large host has dozens.
        first, more = strays[0], f" and {len(strays) - 1} more like it" if strays[1:] else ""
        text = f"{first.text}, and libraries that come upon it{more} may give up on every device"
        yield STRAY_NODE.finding(first.subject, text, remedy, cause=first.cause)
