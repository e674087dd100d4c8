"""Judge a grant by what the container has at its nodes' paths."""

import errno
from collections.abc import Iterator, Mapping

from devhook.errors import REQUEST
from devhook.families import family_named
from devhook.families.covers import is_shared
from devhook.model.caller import UNSET_IN_POD, Advice
from devhook.model.checks import DEVICE_NODE, GRANTED_BY_OTHERS, NO_ACCESS, STALE_NODE, STRAY_NODE, Finding
from devhook.model.device import Device, Node, NodeView
from devhook.model.grant import ACCELERATOR, Audit, Grant, Terms

# By the path of the node.
Views = Mapping[str, NodeView]


def obstacle(subject: str, node: Node, view: NodeView, advice: Advice = Advice()) -> Finding | None:  # noqa: B008
    """Says what keeps the container from using a node."""
    path, name = node.path, node.name
    if not node.listed:
        return node.finding(subject)
    if not view.file_mode and view.denial:
        text = f"{path} is in a directory that is closed to the container's user"
        return NO_ACCESS.finding(subject, text, "chmod 0755 that directory")
    if not view.file_mode:
        return DEVICE_NODE.finding(
            subject, f"{path} is missing in the container", advice.regrant, f"{name} is missing"
        )
    if mismatch := node.mismatch(view.file_mode, view.file_device):
        return STALE_NODE.finding(
            subject, f"in the container, {mismatch}", advice.regrant, f"{name} is stale"
        )
    if view.on_nodev:
        text, remedy = f"{path} is on a nodev mount in the container", advice.nodev
        return NO_ACCESS.finding(subject, text, remedy, f"{name} is on a nodev mount")
    if view.denial == errno.EPERM and not node.of_another_task:
        text = f"{path} is there, but the container's cgroup denies it"
        remedy = f"grant it as a device, not as a volume, or add the rule 'c {node.numbers} rw'"
        return NO_ACCESS.finding(subject, text, remedy, f"its cgroup denies {name}")
    if view.denial == errno.EACCES:
        owner = f"mode {view.file_mode & 0o7777:04o}, owner {view.uid}:{view.gid}"
        text, remedy = f"{path} is closed to the container's user: {owner}", advice.group.format(gid=view.gid)
        return NO_ACCESS.finding(subject, text, remedy, f"{name} is closed to its user")
    if view.denied_label:
        text, remedy = (
            f"SELinux denies {path}, labelled {view.denied_label}",
            "setsebool -P container_use_devices on",
        )
        return DEVICE_NODE.finding(subject, text, remedy, f"SELinux denies {name}")
    return None


def opens_for_root(node: Node, view: NodeView) -> bool:
    """Says whether only an owner, a mode or a label could keep the container from using a node."""
    return not obstacle("", node, _regardless_of_user(view)._replace(denied_label=""))


def _regardless_of_user(view: NodeView) -> NodeView:
    return view._replace(denial=0) if view.denial == errno.EACCES and view.file_mode else view


def others_nodes(grant: Grant) -> list[Node]:
    """Returns the nodes to look at beside those that devhook adds."""
    audited = (node for audit in grant.audits for node in audit.nodes)
    return [*audited, *(device.nodes[0] for device in _bystanders(grant))]


def _bystanders(grant: Grant) -> list[Device]:
    """Returns the devices whose nodes may have come in with a directory."""
    directory = family_named(grant.family).node_directory
    if not directory or not is_shared(directory, grant.terms) or directory in grant.edits.covers:
        return []
    chosen = set(grant.chosen)
    return [device for device in grant.scan.devices if device.nodes and device not in chosen]


def verified(grant: Grant, views: Views) -> tuple[tuple[Device, ...], tuple[Finding, ...]]:
    """Returns the devices that the container really has, and a finding for each gap."""
    terms = grant.terms
    owners = {node.path: device.id for device in grant.held for node in device.nodes}
    findings = [
        # A CDI spec may be older than the day on which a node became part of its device.
        (_only_a_warning(gap) if terms.caller.by_cdi and node.extra else gap)._replace(
            device=owners.get(node.path, "")
        )
        for subject, node in grant.edits.nodes
        if (gap := _gap(subject, node, views, terms))
    ]
    optional = {audit.device for audit in grant.audits if not audit.required}
    chosen = set(grant.chosen) if optional else set()
    held = [d for d in grant.held if (d not in optional or d in chosen) and not _is_absent(d, views)]
    named_kinds = {audit.device.kind for audit in grant.audits if audit.required}
    meant = [audit for audit in grant.audits if _is_meant(audit, terms, views)]
    for audit in meant:
        found = _audit_findings(audit, grant, views)
        for finding in found:
            is_of_all = finding == grant.scan.denial
            findings.append(
                finding._replace(device="" if is_of_all else audit.device.id, origin=audit.origin)
            )
        # Where every device opens, those that were named are the ones that it holds.
        if not audit.required and not (audit.incidental and audit.device.kind in named_kinds):
            held.append(audit.device)
    findings += _strays(grant, {*held, *(audit.device for audit in meant)}, views)
    return tuple(dict.fromkeys(held)), tuple(findings)


def _is_absent(device: Device, views: Views) -> bool:
    return any(views.get(node.path) == NodeView() for node in device.nodes[:1])


def _gap(subject: str, node: Node, views: Views, terms: Terms, any_user: bool = False) -> Finding | None:
    view = _regardless_of_user(views[node.path]) if any_user or terms.spec.any_user else views[node.path]
    return obstacle(subject, node, view, terms.caller.advice)


def _only_a_warning(finding: Finding) -> Finding:
    return finding._replace(check=GRANTED_BY_OTHERS.blaming(finding.check.fault))


def _is_meant(audit: Audit, terms: Terms, views: Views) -> bool:
    first = audit.nodes[0]
    view = views[first.path]
    is_listed = first.path in terms.spec.given.paths and not terms.spec.has_every_device
    if audit.required or is_listed or (first.listed and opens_for_root(first, view)):
        return True
    return _is_denied(first, view) and not audit.incidental


def _is_denied(node: Node, view: NodeView) -> bool:
    return view.denial == errno.EPERM and not node.mismatch(view.file_mode, view.file_device)


def _audit_findings(audit: Audit, grant: Grant, views: Views) -> Iterator[Finding]:
    first, terms = audit.nodes[0], grant.terms
    yield from audit.findings
    if audit.required and first.listed and not views[first.path].file_mode:
        text, check = f"{first.path} is missing in the container", STALE_NODE.blaming(REQUEST)
        yield check.finding(
            audit.device.label, text, _how_to_get(audit.device, grant), f"{first.name} is missing"
        )
        return
    # A container that has every device is judged only on what it names.
    is_passive = not audit.required and (terms.spec.has_every_device or terms.spec.given.whole_dev)
    any_user = is_passive or terms.owners_change
    for node in audit.nodes:
        if gap := _gap(audit.device.label, node, views, terms, any_user or node.extra):
            gap = grant.scan.denial if grant.scan.denial and _is_denied(node, views[node.path]) else gap
            yield _only_a_warning(gap) if node.extra and gap != grant.scan.denial else gap


def _how_to_get(device: Device, grant: Grant) -> str:
    caller, family = grant.terms.caller, family_named(grant.family)
    if not caller.in_pod:
        return caller.advice.request
    if family.role != ACCELERATOR:
        return f"{caller.advice.request}, or have the admin add the pod's namespace to allow_namespaces"
    is_allocated = caller.allocation.is_own(device)
    if not family.tool.runtimes or grant.terms.stance.beside_tool:
        if is_allocated and caller.allocation.variables:
            return UNSET_IN_POD
        return caller.advice.regrant if is_allocated else caller.advice.request
    by_class = f"set runtimeClassName to {family.name}, or this cluster's class for {family.tool.runtimes[0]}"
    return by_class if is_allocated else f"{caller.advice.request}; if it does, {by_class}"


def _strays(grant: Grant, judged: set[Device], views: Views) -> Iterator[Finding]:
    terms, directory = grant.terms, family_named(grant.family).node_directory
    # It was given the directory in order to have devices, and has none.
    in_vain = terms.takes_any and not judged and directory in terms.spec.given.paths
    remedy, strays = terms.caller.advice.volume.format(directory=directory), []
    for device in _bystanders(grant):
        node = device.nodes[0]
        if (
            device not in judged
            and views[node.path].file_mode
            and (gap := _gap(device.label, node, views, terms, terms.owners_change))
        ):
            if in_vain and device in grant.choice.scope and not device.by_name_only:
                yield gap._replace(remedy=remedy, device=device.id)
            elif grant.scan.spare is None or not _is_denied(node, views[node.path]):
                strays.append(gap)
    if strays:
        # They have one cause, and a large host has dozens.
        first, more = strays[0], f" and {len(strays) - 1} more like it" if strays[1:] else ""
        text = f"{first.text}, and libraries that come upon it{more} may give up on every device"
        yield STRAY_NODE.finding(first.subject, text, remedy, first.cause)
