"""Which AMD GPUs a request means, and what they need."""

from collections.abc import Sequence

from devhook.errors import NOTE, Finding
from devhook.families import lenient
from devhook.families.amd import AMD, step
from devhook.families.amd.scan import toolkit_follows
from devhook.families.defaults import Catalog, shortfall
from devhook.model.checks import DEVICE_NODE
from devhook.model.device import Device, Node
from devhook.model.grant import OBSERVE, Choice, Edits, Peers, Scan, Terms

# A job that has one of these was allocated GPUs.
_SLURM_SIGNS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE")


def choose(scan: Scan, terms: Terms, peers: Peers) -> Choice:
    held = _held(scan, terms)
    if not terms.selections:
        return Choice(OBSERVE, anchors=_for_whole_step(held, scan, terms))
    catalog = Catalog(scan.devices, scan.idle)
    choice = lenient.choose(AMD, catalog, terms)
    (selection,) = terms.selections
    if terms.advisory and toolkit_follows(terms):
        coming = scan.devices if selection.all else choice.named
        return choice._replace(anchors=tuple(gpu for gpu in coming if gpu.nodes and not gpu.foreign))
    if terms.advisory:
        named = tuple(device for device in choice.named if device in held)
        return choice._replace(anchors=_for_whole_step(named or held, scan, terms))
    findings = choice.findings
    if selection.all:
        findings += missing_gpus(scan, terms)
    # A GPU that the cgroup denies is named along with its fellows by their BDF or UUID, and is not meant.
    ours = {device.bdf for device in choice.named if not device.foreign}
    named = tuple(
        d for d in choice.named if not (d.foreign and d.bdf in ours and d.name not in selection.named)
    )
    choice = choice._replace(named=named, findings=findings)
    choice = step.for_entries_of_other_tasks(choice, catalog, scan, terms)
    return choice._replace(anchors=_for_whole_step(choice.devices, scan, terms))


def _held(scan: Scan, terms: Terms) -> tuple[Device, ...]:
    """Those that it can compute on without devhook."""
    given, (kfd,) = terms.target.given, scan.shared
    by_slurm = terms.target.under_slurm and any(sign in terms.env for sign in _SLURM_SIGNS)
    opens = given.reaches if by_slurm or terms.selections else given.holds

    def has(node: Node) -> bool:
        return opens(node) or given.has_own(node)

    return tuple(gpu for gpu in scan.devices if gpu.nodes and has(gpu.nodes[0])) if has(kfd) else ()


def _for_whole_step(own: tuple[Device, ...], scan: Scan, terms: Terms) -> tuple[Device, ...]:
    return (*own, *step.other_tasks_gpus(scan, terms)) if own else ()


def missing_gpus(scan: Scan, terms: Terms, level: str = "") -> tuple[Finding, ...]:
    """A GPU counts once, however it is divided."""
    found = {gpu.bdf for gpu in scan.devices if gpu.nodes or gpu.doubt}
    return shortfall(terms, "amd", len(found), "AMD GPUs", level)


def needs(device: Device, scan: Scan, terms: Terms) -> Edits:
    """Compute opens only the render node, so trouble with the card node costs no more than that node."""
    label, target = device.label, terms.target
    cards = [
        card
        for card in device.nodes[1:]
        if terms.settings["card_nodes"] and (card.path in target.given.paths or not target.by_cdi)
    ]
    return Edits(
        tuple((label, node) for node in (*device.nodes[:1], *(card for card in cards if not card.fault))),
        findings=tuple(
            DEVICE_NODE.finding(label, f"{card.fault}, so it is left out", level=NOTE)
            for card in cards
            if card.fault
        ),
    )


def shared_needs(devices: Sequence[Device], scan: Scan, terms: Terms) -> Edits:
    if not any(device.nodes for device in devices):
        return Edits()
    others = () if terms.advisory else step.other_tasks_nodes(scan, terms)
    return Edits(tuple((AMD.every_device, node) for node in (*scan.shared, *others)))
