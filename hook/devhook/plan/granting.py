"""From one family's choice to its grant: the edits to make, and the devices to verify."""

import errno
from collections.abc import Iterator, Sequence

from devhook.families.interface import Family
from devhook.model.caller import BY_ALLOCATION, BY_VARIABLE, BY_VOLUME, LATER, NOBODY
from devhook.model.checks import (
    DEGRADED,
    DEVICE_NODE,
    GRANTED_BY_OTHERS,
    NO_ACCESS,
    PARTIAL,
    REMARK,
    TRY_AGAIN,
    UNREADABLE,
    Finding,
)
from devhook.model.device import Device, Node
from devhook.model.grant import ACCELERATOR, Audit, Choice, Edits, Grant, Peers, Scan, Terms
from devhook.model.spec import Given


def make_grant(family: Family, terms: Terms, scan: Scan, choice: Choice, peers: Peers) -> Grant:
    steps, stance = family.steps(), terms.stance
    chosen = choice.named if stance.verifies else choice.devices
    if stance.giver in (LATER, NOBODY):
        withheld = filter(None, (_withheld(family, device, terms, peers) for device in choice.named))
        edits = Edits(findings=(*choice.findings, *withheld))
        return Grant(family.name, terms, scan, choice, edits, held=chosen)

    findings, allowed = list(choice.findings), []
    for device in chosen:
        bar = _bar(family, device, terms, peers)
        findings += [each._replace(device=device.id) for each in ([bar] if bar else device.faults)]
        allowed += [] if bar else [device]
    edits, absent = Edits(findings=tuple(findings)), list[Node]()
    if stance.gives:
        wanted = steps.needs(allowed, scan, terms)
        given, absent = _as_far_as_possible(wanted + choice.extra if allowed else wanted, allowed, terms)
        edits += given

    audits = tuple(_audits(family, terms, scan, choice, peers))
    by_spec = (a.device for a in audits if not a.required and _spec_gives(a.nodes[0], terms))
    held = tuple(dict.fromkeys((*(allowed if stance.gives else chosen), *by_spec)))
    grant = Grant(family.name, terms, scan, choice, edits, audits, held, tuple(absent))
    may_cover = (stance.gives or terms.hides) and terms.caller.can_hide and not terms.surveying
    return grant._replace(edits=edits + steps.covers(grant)) if may_cover else grant


def _withheld(family: Family, device: Device, terms: Terms, peers: Peers) -> Finding | None:
    if terms.stance.giver == NOBODY:
        return terms.withheld(device, f"policy leaves {family.noun}s alone", f"change {family.name}.mode")
    if terms.denies(device):
        return terms.withheld(device, "policy denies it")
    return family.steps().withholds(device, terms, peers)


def _bar(family: Family, device: Device, terms: Terms, peers: Peers) -> Finding | None:
    """Says why a device is not to be given, even where the container starts."""
    if found := _withheld(family, device, terms, peers) or device.unavailable:
        return found
    if device.doubt and terms.deny:
        return next(
            iter(device.faults), device.finding(UNREADABLE, f"policy may deny it: {device.doubt}", TRY_AGAIN)
        )
    return None


def _as_far_as_possible(wanted: Edits, devices: Sequence[Device], terms: Terms) -> tuple[Edits, list[Node]]:
    """Returns the edits with a finding in place of each node that cannot be given, and the missing nodes."""
    nodes: dict[str, tuple[str, Node]] = {}
    lacking = []
    for subject, node in wanted.nodes:
        if finding := _why_not(subject, node, terms):
            lacking.append((node, finding))
        else:
            nodes.setdefault(node.path, (subject, node))
    owners = {node.path: device.id for device in devices for node in device.nodes} if lacking else {}
    findings = (*wanted.findings, *(each._replace(device=owners.get(n.path, "")) for n, each in lacking))
    absent = [node for node, _ in lacking if not node.unreadable and (node.absent or not node.listed)]
    return Edits(tuple(nodes.values()), wanted.files, findings=findings), absent


def _why_not(subject: str, node: Node, terms: Terms) -> Finding | None:
    spec = terms.spec
    if node.fault:
        finding = node.finding(subject)
        if node.made_by and node.absent and not terms.caller.has_waited:
            # A start will say nothing of it. The admin should hear, since a start without root cannot.
            check = DEVICE_NODE.meaning(DEGRADED if terms.surveying else REMARK)
            return check.finding(subject, f"{finding.text}; a start will make it", finding.remedy)
        return finding
    if node.denial == errno.EPERM:
        text, remedy = (
            f"{node.path} is outside this job's cgroup",
            "add it to the device's File= in gres.conf",
        )
    elif spec.shuts_out(node):
        user = f"uid {spec.user.uid}" if spec.user else "this user"
        text = f"{node.path} is closed to {user}: mode {node.mode:04o}, owner {node.uid}:{node.gid}"
        remedy = f"chmod 0666 {node.path} (a udev rule makes it last), or run as its owner or in its group"
    else:
        return None
    if node.optional:
        return NO_ACCESS.meaning(REMARK).finding(subject, f"{text}, so it is left out")
    return NO_ACCESS.blaming(terms.caller.advice.fault).finding(subject, text, remedy)


def _spec_gives(node: Node, terms: Terms) -> bool:
    given = terms.spec.given
    return given.holds(node) or (terms.holding and node.path in given.paths)


def _audits(family: Family, terms: Terms, scan: Scan, choice: Choice, peers: Peers) -> Iterator[Audit]:
    stance, given = terms.stance, terms.spec.given
    for device in choice.named if stance.verifies else ():
        if device.nodes and not device.unavailable:
            yield Audit(
                device,
                _origin(device, terms, scan, True),
                *_needs(family, device, scan, terms),
                required=True,
            )
    for device in _promised(family, terms, scan):
        if device not in choice.named and device.nodes[0].path not in given.paths:
            yield Audit(device, BY_ALLOCATION, device.nodes[:1], (), required=True)
    if not (stance.verifies or terms.holding):
        return
    # A default lets off no device that the container was given in another way.
    taken = set(choice.named if stance.verifies else choice.devices if stance.serves else ())
    scope = set(choice.scope if stance.verifies else ())
    for device in scan.devices:
        if device in taken or not device.nodes or (first := device.nodes[0]).optional:
            continue
        is_given = first.path in given.paths or (given.presents(first) and given.permits(first))
        if device in scope or (terms.holding and is_given):
            origin = _origin(device, terms, scan, device in scope and terms.takes_any)
            yield _audit_if_held(family, device, origin, terms, scan, peers)


def _promised(family: Family, terms: Terms, scan: Scan) -> Iterator[Device]:
    """An adapter's address can stand for its netdev alone, and a key that several have for any of them."""
    for key in terms.caller.allocation.promised if family.role == ACCELERATOR else ():
        meant = [device for device in scan.devices if key in device.keys]
        if len(meant) == 1 and meant[0].nodes and not (meant[0].unavailable or meant[0].by_name_only):
            yield meant[0]


def _origin(device: Device, terms: Terms, scan: Scan, is_asked_for: bool) -> str:
    """Says how the container comes by a device that devhook does not give."""
    first, given, asker = device.nodes[0], terms.spec.given, terms.stance.asker
    if is_asked_for and asker == BY_VARIABLE:
        return BY_VARIABLE
    if first.path in given.paths:
        return BY_VOLUME if scan.in_bulk else terms.origin_of(first.path)
    return BY_VOLUME if _by_directory(device, given) else asker


def _by_directory(device: Device, given: Given) -> bool:
    first = device.nodes[0]
    # A hook that serves one part of a divided device may mount the directory that has them all.
    return given.whole_dev or (
        first.path not in given.paths and (given.presents(first) or bool(device.part_of))
    )


def _audit_if_held(
    family: Family, device: Device, origin: str, terms: Terms, scan: Scan, peers: Peers
) -> Audit:
    first, spec = device.nodes[0], terms.spec
    by_directory = _by_directory(device, spec.given)
    incidental = by_directory or bool(device.unavailable)
    # What has every device has the half-installed ones too, and may be their installer.
    if spec.has_every_device or (spec.given.whole_dev and terms.stance.verifies):
        return Audit(device, origin, (first,), (), incidental=incidental)
    nodes, findings = _needs(family, device, scan, terms)
    # A node that was given by name opens in vain if its device is out of the container's reach.
    out_of_reach = [device.unavailable] if device.unavailable and not (by_directory or first.denial) else []
    unreachable = [finding._replace(check=finding.check.meaning(PARTIAL)) for finding in out_of_reach]
    # Policy says what devhook hands out, and another tool may have its own reason to give the device.
    withheld = _withheld(family, device, terms, peers)
    warned = [withheld._replace(check=GRANTED_BY_OTHERS)] if withheld else []
    return Audit(
        device, origin, nodes, (*device.faults, *unreachable, *warned, *findings), incidental=incidental
    )


def _needs(
    family: Family, device: Device, scan: Scan, terms: Terms
) -> tuple[tuple[Node, ...], tuple[Finding, ...]]:
    """Returns the nodes to verify. An optional one need not be there, but if given it should be sound."""
    needed = family.steps().needs([device], scan, terms)
    nodes = tuple(
        node._replace(extra=True) if node.optional else node
        for _, node in needed.nodes
        if not node.optional or node.extra or node.path in terms.spec.given.paths
    )
    return nodes or device.nodes[:1], needed.findings
