"""Which AMD GPUs a request means, and what they need."""

from collections.abc import Sequence

from devhook.families.amd import AMD
from devhook.families.interface import whole_devices
from devhook.model.checks import DEVICE_NODE, REMARK
from devhook.model.device import Device, Node
from devhook.model.grant import Choice, Edits, Peers, Scan, Terms
from devhook.model.selection import Selection


def refine(choice: Choice, selection: Selection, scan: Scan, terms: Terms, peers: Peers) -> Choice:
    """A partition that the cgroup denies is named with its fellows by their BDF or UUID, and is not meant."""
    ours = {device.bdf for device in choice.named if not device.unavailable}
    fellows = {d for d in choice.named if d.unavailable and d.bdf in ours and d.name not in selection.named}
    return choice._replace(named=tuple(device for device in choice.named if device not in fellows))


def needs(devices: Sequence[Device], scan: Scan, terms: Terms) -> Edits:
    """Compute opens only the render node, so trouble with a card node costs no more than that node."""

    def is_wanted(card: Node) -> bool:
        return bool(terms.settings["card_nodes"]) and (
            card.path in terms.spec.given.paths or not terms.caller.by_cdi
        )

    kept = [
        d._replace(nodes=(*d.nodes[:1], *(c for c in d.nodes[1:] if is_wanted(c) and not c.fault)))
        for d in devices
    ]
    notes = (
        device.finding(DEVICE_NODE.meaning(REMARK), f"{card.fault}, so it is left out")
        for device in devices
        for card in device.nodes[1:]
        if is_wanted(card) and card.fault
    )
    return whole_devices(kept, scan, AMD.every_device) + Edits(findings=tuple(notes))
