"""How near two PCI devices are."""

from collections.abc import Mapping, Sequence

from devhook.errors import Finding
from devhook.host import pci
from devhook.model.device import Device

# The bridges above a device, from the top, and its NUMA node.
Position = tuple[list[str], int | None]
# How many bridges two devices share, and whether they share a NUMA node. Greater is nearer.
Closeness = tuple[int, bool]


def closeness(first: Device, second: Device, topology: Mapping[str, Position]) -> Closeness:
    (ours, our_numa), (theirs, their_numa) = (
        topology.get(pci.card(device.bdf)) or (pci.branch(device.path)[:-1], device.numa)
        for device in (first, second)
    )
    shared = 0
    while shared < min(len(ours), len(theirs)) and ours[shared] == theirs[shared]:
        shared += 1
    return shared, our_numa is not None and our_numa == their_numa


def nearest(
    anchor: Device, candidates: Sequence[Device], topology: Mapping[str, Position]
) -> tuple[Closeness, list[Device]]:
    ranks = [closeness(anchor, candidate, topology) for candidate in candidates]
    best = max(ranks)
    return best, [candidate for candidate, rank in zip(candidates, ranks, strict=True) if rank == best]


def undecided(
    anchor: Device, candidates: Sequence[Device], topology: Mapping[str, Position]
) -> list[Finding]:
    """The read errors that the choice depends on. NUMA nodes only decide between equally near cards."""
    if not any(device.unplaced for device in (anchor, *candidates)):
        return []
    shared = [closeness(anchor, candidate, topology)[0] for candidate in candidates]
    tied = [candidate for candidate, count in zip(candidates, shared, strict=True) if count == max(shared)]
    deciding = (anchor, *tied) if len({pci.card(device.bdf) for device in tied}) > 1 else ()
    return [d.unplaced for d in deciding if d.unplaced and pci.card(d.bdf) not in topology]
