"""From one family's choice to its grant: the nodes to add, or the devices to verify."""

import errno
from collections.abc import Iterator, Sequence

from devhook.checks.inside import by_others
from devhook.errors import NODE, NOTE, REFUSE, WARN, Finding
from devhook.families.interface import Family
from devhook.model.checks import BAD_REQUEST, NO_ACCESS, UNREADABLE
from devhook.model.device import Device, Node
from devhook.model.grant import DEFER, INJECT, VERIFY, Audit, Choice, Edits, Grant, Peers, Scan, Terms


def make_grant(family: Family, terms: Terms, scan: Scan, choice: Choice, peers: Peers) -> Grant:
    granting = _Granting(family, terms, scan, peers)
    findings, devices = list(choice.findings), choice.devices if choice.mode != VERIFY else choice.named
    wanted: list[Edits] = []
    bars: dict[Device, Finding | None] = {}
    if choice.mode != DEFER:
        bars = {device: granting.bar(device) for device in devices}
        for device, bar in bars.items():
            findings += [bar] if bar else device.faults
        if choice.mode == INJECT:
            wanted = [granting.steps.needs(device, scan, terms) for device, bar in bars.items() if not bar]
            wanted.append(granting.shared_needs(devices))
    else:
        findings += filter(None, (granting.steps.withholds(device, terms, peers) for device in choice.named))
    if terms.undecided and any((f.check, f.level) == (BAD_REQUEST.id, REFUSE) for f in choice.findings):
        # But for this error, the request might only have drawn a warning.
        findings = list(dict.fromkeys([terms.undecided, *findings]))
    nodes: dict[str, tuple[str, Node]] = {}
    absent: dict[str, Node] = {}
    for edits in wanted:
        findings += edits.findings
        for subject, node in edits.nodes:
            if not (finding := _why_not(subject, node, terms)):
                nodes.setdefault(node.path, (subject, node))
                continue
            findings.append(finding)
            if not node.unreadable and (node.absent or not node.listed):
                absent[node.path] = node
    audits = () if choice.mode == DEFER else tuple(granting.audits(choice, devices))
    by_spec = [
        a.device for a in audits if not a.required and (a.unasked or terms.target.given.holds(a.nodes[0]))
    ]
    files = tuple(file for edits in wanted for file in edits.files)
    held = (*(device for device in devices if choice.mode != INJECT or not bars[device]), *by_spec)
    return Grant(
        family.name,
        terms,
        scan,
        choice,
        nodes,
        files,
        audits,
        tuple(findings),
        tuple(absent.values()),
        held,
        {},
    )


def _why_not(subject: str, node: Node, terms: Terms) -> Finding | None:
    """What keeps a node of the host's from being given."""
    target = terms.target
    if node.fault:
        finding = node.finding(subject)
        if node.made_by and node.absent and not target.has_waited:
            # A start will say nothing of it. The admin should hear, since a start without root cannot.
            level = WARN if terms.surveying else NOTE
            return finding._replace(text=f"{finding.text}; a start will make it", level=level)
        return finding
    if node.denial == errno.EPERM:
        text, remedy = (
            f"{node.path} is outside this job's cgroup",
            "add it to the device's File= in gres.conf",
        )
    elif target.shuts_out(node):
        user = f"uid {target.user.uid}" if target.user else "this user"
        text = f"{node.path} is closed to {user}: mode {node.mode:04o}, owner {node.uid}:{node.gid}"
        remedy = f"chmod 0666 {node.path} (a udev rule makes it last), or run as its owner or in its group"
    else:
        return None
    if node.optional:
        return NO_ACCESS.finding(subject, f"{text}, so it is left out", level=NOTE)
    finding = NO_ACCESS.finding(subject, text, remedy)
    # A Slurm job's user and cgroup are not its author's to choose.
    return finding._replace(fault=NODE) if target.under_slurm else finding


class _Granting:
    def __init__(self, family: Family, terms: Terms, scan: Scan, peers: Peers) -> None:
        self.family, self.steps = family, family.steps()
        self.terms, self.scan, self.peers = terms, scan, peers

    def bar(self, device: Device) -> Finding | None:
        """Why a device is not to be given, even where a refusal only warns."""
        if found := device.foreign or self.steps.withholds(device, self.terms, self.peers):
            return found
        if device.doubt and self.terms.deny:
            text = f"policy may deny it: {device.doubt}"
            return next(iter(device.faults), UNREADABLE.finding(device.label, text, "start it again; dmesg"))
        return None

    def shared_needs(self, devices: Sequence[Device]) -> Edits:
        if self.steps.shared_needs:
            return self.steps.shared_needs(devices, self.scan, self.terms)
        return Edits(tuple((self.family.every_device, node) for node in self.scan.shared if devices))

    def audits(self, choice: Choice, chosen: Sequence[Device]) -> Iterator[Audit]:
        verifying, given = choice.mode == VERIFY, self.terms.target.given
        for device in chosen if verifying else ():
            if device.nodes and not device.foreign:
                yield Audit(device, *self._needs(device), required=True)
        if not (verifying or self.terms.holding):
            return
        taken, scope = set(chosen), set(choice.scope if verifying else ())
        for device in self.scan.devices:
            if device in taken or not device.nodes or (first := device.nodes[0]).optional:
                continue
            is_given = first.path in given.paths or (given.presents(first) and given.permits(first))
            if device in scope or (self.terms.holding and is_given):
                yield self._audit_if_held(device, unasked=device not in scope)

    def _audit_if_held(self, device: Device, unasked: bool) -> Audit:
        target, first = self.terms.target, device.nodes[0]
        given = target.given
        by_directory = given.whole_dev or (given.presents(first) and first.path not in given.paths)
        # A hook that serves one part of a divided device may mount the directory that has them all.
        by_directory |= bool(device.part_of) and not given.presents(first)
        incidental = by_directory or bool(device.foreign)
        # What holds every device holds the half-installed ones too, and may be their installer.
        if target.has_every_device or (given.whole_dev and not unasked):
            return Audit(device, (first,), (), incidental=incidental)
        nodes, findings = self._needs(device)
        withheld = self.steps.withholds(device, self.terms, self.peers)
        # A node that was given by name opens in vain if its device is out of the container's reach.
        foreign = None if by_directory or first.denial else device.foreign
        unnamed = [*device.faults, *filter(None, [withheld, foreign]), *(findings if unasked else ())]
        findings = (*map(by_others, unnamed), *(() if unasked else findings))
        return Audit(device, nodes, findings, incidental=incidental, unasked=unasked)

    def _needs(self, device: Device) -> tuple[tuple[Node, ...], tuple[Finding, ...]]:
        """An optional node need not be there, but one that was given should be sound."""
        paths, parts = (
            self.terms.target.given.paths,
            (self.steps.needs(device, self.scan, self.terms), self.shared_needs([device])),
        )
        nodes = tuple(
            node._replace(extra=True) if node.optional else node
            for part in parts
            for _, node in part.nodes
            if not node.optional or node.extra or node.path in paths
        )
        return nodes or device.nodes[:1], tuple(finding for part in parts for finding in part.findings)
