"""Which VFIO devices a request means, and which of them policy hands out."""

from collections.abc import Sequence

from devhook.errors import Finding
from devhook.families import defaults
from devhook.families.covers import cover_directory
from devhook.families.vfio import NODES, PASSTHROUGH, VFIO
from devhook.model.checks import BAD_REQUEST, UNREADABLE
from devhook.model.device import Device
from devhook.model.grant import ACCELERATOR, INJECT, VERIFY, Choice, Covers, Edits, Grant, Peers, Scan, Terms


def choose(scan: Scan, terms: Terms, peers: Peers) -> Choice:
    choice = defaults.choose(scan, terms, peers)
    if not (terms.selections or peers.referred):
        return choice
    remedy = "name each device by UUID or BDF; `devhook list` shows them"
    refusals = tuple(
        BAD_REQUEST.finding(str(selection), "`all` never selects VFIO devices", remedy)
        for selection in terms.selections
        if selection.all and terms.may_inject
    )
    named = {*choice.named, *peers.referred}
    return choice._replace(
        mode=INJECT if terms.may_inject else VERIFY,
        named=tuple(device for device in scan.devices if device in named),
        implied=(),
        scope=scan.devices,
        findings=choice.findings + refusals,
    )


def withholds(device: Device, terms: Terms, peers: Peers) -> Finding | None:
    if denied := defaults.withholds(device, terms, peers):
        return denied
    # A group's node opens every device in the group.
    for sibling in sorted(terms.deny.intersection(device.facts.siblings)):
        return terms.withheld(device, f"its IOMMU group also holds {sibling}, which policy denies")
    for gpu in peers.devices.get(ACCELERATOR, ()):
        if gpu.bdf in device.keys and not gpu.part_of and terms.denies(gpu):
            return terms.withheld(device, f"policy denies its parent, {gpu.name}")
        if gpu.bdf in device.keys and terms.deny and gpu.doubt and not gpu.nodes:
            text = f"policy may deny its parent: {gpu.doubt}"
            return UNREADABLE.finding(device.label, text, "start it again; dmesg")
    if device.kind != PASSTHROUGH:
        key, what = "mdev", "mediated devices"
    elif _is_given_by_others(device, terms):
        return None  # Passthrough is off by default, which says nothing of what a device plugin may give.
    else:
        key, what = "passthrough", "whole PCI functions"
    if terms.settings[key]:
        return None
    return terms.withheld(device, f"policy does not hand out {what}", f"set vfio.{key} = true")


def _is_given_by_others(device: Device, terms: Terms) -> bool:
    held = bool(device.nodes) and terms.target.given.holds(device.nodes[0])
    # Naming it has devhook add the rest of its nodes, or vouch for those of a CDI spec.
    named = any(key in device.keys for selection in terms.selections for key in selection.named)
    return not terms.may_inject or (held and not named)


def shared_needs(devices: Sequence[Device], scan: Scan, terms: Terms) -> Edits:
    nodes = scan.shared if any(len(device.nodes) > 1 for device in devices) else scan.shared[:1]
    return Edits(tuple((VFIO.every_device, node) for node in nodes if devices))


def covers(grant: Grant) -> tuple[Covers, tuple[str, ...]]:
    nodes = [*grant.scan.shared[:1], *(node for device in grant.scan.devices for node in device.nodes)]
    return cover_directory(grant, NODES, nodes, (), grant.scan.facts), ()
