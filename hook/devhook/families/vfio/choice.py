"""Which VFIO devices a request means, and which of them policy hands out."""

from collections.abc import Sequence

from devhook.families.covers import cover_directory
from devhook.families.interface import whole_devices
from devhook.families.vfio import NODES, PASSTHROUGH, VFIO
from devhook.families.vfio.scan import member_of
from devhook.model import narrowed
from devhook.model.caller import DEVHOOK
from devhook.model.checks import BAD_REQUEST, TRY_AGAIN, UNREADABLE, Finding
from devhook.model.device import Device
from devhook.model.grant import ACCELERATOR, Choice, Edits, Grant, Peers, Scan, Terms
from devhook.model.selection import Selection


def refine(choice: Choice, selection: Selection, scan: Scan, terms: Terms, peers: Peers) -> Choice:
    if not (selection.all and terms.stance.gives):
        return choice
    text, remedy = (
        "`all` never selects VFIO devices",
        "name each device by UUID or BDF; `devhook list` shows them",
    )
    return choice._replace(findings=(*choice.findings, BAD_REQUEST.finding(str(selection), text, remedy)))


def withholds(device: Device, terms: Terms, peers: Peers) -> Finding | None:
    # A group's node opens every device in the group.
    for sibling in sorted(terms.deny.intersection(member_of(device).siblings)):
        return terms.withheld(device, f"its IOMMU group also holds {sibling}, which policy denies")
    for gpu in peers.devices.get(ACCELERATOR, ()):
        if gpu.bdf in device.keys and not gpu.part_of and terms.denies(gpu):
            return terms.withheld(device, f"policy denies its parent, {gpu.name}")
        if gpu.bdf in device.keys and terms.deny and gpu.doubt and not gpu.nodes:
            text = f"policy may deny its parent: {gpu.doubt}"
            return device.finding(UNREADABLE, text, TRY_AGAIN)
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
    held = bool(device.nodes) and terms.spec.given.holds(device.nodes[0])
    # Naming it has devhook add the rest of its nodes, or vouch for those of a CDI spec.
    named = any(key in device.keys for selection in terms.selections for key in selection.named)
    return terms.stance.giver != DEVHOOK or (held and not named)


def needs(devices: Sequence[Device], scan: Scan, terms: Terms) -> Edits:
    shared = scan.shared if any(len(device.nodes) > 1 for device in devices) else scan.shared[:1]
    return whole_devices(devices, scan._replace(shared=shared), VFIO.every_device)


def covers(grant: Grant) -> Edits:
    nodes = [*grant.scan.shared[:1], *(node for device in grant.scan.devices for node in device.nodes)]
    return Edits(covers=cover_directory(grant, NODES, nodes, (), narrowed(grant.scan.facts, dict)))
