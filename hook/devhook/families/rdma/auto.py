"""`auto`: for each of the container's GPUs, the nearest card on the fabric that jobs use."""

from collections.abc import Callable, Iterator, Sequence

from devhook.errors import Finding, shorten
from devhook.families.affinity import closeness, nearest, undecided
from devhook.families.rdma.adapter import Port, adapter_of
from devhook.families.rdma.libraries import nccl_uses, way_to_adapters
from devhook.host import pci
from devhook.model.checks import AFFINITY, BAD_REQUEST
from devhook.model.device import Device
from devhook.model.grant import Peers, Scan, Terms
from devhook.model.selection import Selection

_NAME_THEM = "name the adapters, or have the admin set rdma.topology_file or deny those that jobs do not use"


def nearest_adapters(
    selection: Selection, pool: Sequence[Device], scan: Scan, terms: Terms, peers: Peers
) -> tuple[list[Device], list[Finding]]:
    subject, topology = str(selection), scan.facts.topology
    if not peers.anchors:
        remedy = "request GPUs too, or name the adapters"
        return [], [BAD_REQUEST.finding(subject, "the container has no GPU to be near", remedy)]
    # A broken function is chosen like any other, and refuses: a further one would be slow in silence.
    offered = [device for device in pool if terms.offers(device) and (device.nodes or device.faults)]
    if not offered:
        remedy = way_to_adapters(terms) if terms.target.under_slurm else "devhook list"
        return [], [BAD_REQUEST.finding(subject, "there is no adapter to choose from", remedy)]
    # Slurm has chosen for each task, which could open no other.
    if bound := [device for device in offered if device.name in scan.facts.bound_to_tasks]:
        return bound, []
    # The admin's topology file and the job's own variable each say which adapters are for jobs.
    meant = _prefer(offered, lambda device: pci.card(device.bdf) in topology)
    meant = _prefer(meant, lambda device: not device.nodes or nccl_uses(terms, device.name))
    if unread := [finding for device in meant if (finding := adapter_of(device).unread_ports)]:
        return [], unread
    fabric = _main_fabric(meant)
    on_fabric = _prefer(
        meant, lambda device: _link_layers(device) <= {fabric} or fabric in _link_layers(device)
    )
    any_active = any(map(_active_ports, on_fabric))
    working = [device for device in on_fabric if _active_ports(device) or not device.nodes or not any_active]

    chosen: set[Device] = set()
    guesses = list(_unplaced(peers.anchors, scan, terms))
    for anchor in peers.anchors:
        rank, found = nearest(anchor, working, topology)
        found = _without_doubles(_fastest_cards(found))
        chosen.update(found)
        if len({pci.card(device.bdf) for device in found}) > 1 and not rank[0]:
            guesses.append(f"the PCI tree does not show which of {_names(found)} is nearest, so it gets each")
        nearer = [device for device in meant if closeness(anchor, device, topology) > rank]
        if passed := list(filter(_active_ports, nearer)):
            guesses.append(
                f"it takes {fabric} for the fabric that jobs use, and so passes over {_names(passed)}"
            )
        # One on another link layer counts too, since a fabric that is down has no bandwidth to win by.
        if down := [device for device in nearer if device not in passed]:
            guesses.append(f"the nearest adapter, {_names(down)}, is down, so it gets {_names(found)}")
    findings = [AFFINITY.finding(subject, text, _NAME_THEM) for text in dict.fromkeys(guesses)]
    findings = [f for anchor in peers.anchors for f in undecided(anchor, working, topology)] or findings
    return [device for device in working if device in chosen], findings


def _prefer(devices: list[Device], wanted: Callable[[Device], bool]) -> list[Device]:
    return list(filter(wanted, devices)) or devices


def _active_ports(device: Device) -> list[Port]:
    return [port for port in adapter_of(device).ports or () if port.active]


def _link_layers(device: Device) -> set[str]:
    return {port.link_layer for port in adapter_of(device).ports or ()}


def _main_fabric(devices: list[Device]) -> str:
    """NCCL cannot mix link layers. The one with the most bandwidth is taken, and InfiniBand wins a tie."""
    totals = {"InfiniBand": 0.0}
    for port in (port for device in devices for port in _active_ports(device)):
        totals[port.link_layer] = totals.get(port.link_layer, 0) + (port.gbps or 1)
    return max(totals, key=totals.__getitem__)


def _fastest_cards(devices: list[Device]) -> list[Device]:
    """A slow card beside a fast one is for storage or management, and would hold every collective back."""
    rates = [(max((port.gbps for port in _active_ports(device)), default=0), device) for device in devices]
    best = max(rate for rate, _ in rates)
    cards = {pci.card(device.bdf) for rate, device in rates if rate in (0, best)}
    return [device for device in devices if pci.card(device.bdf) in cards]


def _without_doubles(devices: list[Device]) -> list[Device]:
    """NCCL would take software devices, and a card's virtual and scalable functions, for further links."""
    devices = _prefer(devices, lambda device: bool(device.bdf))
    return _prefer(devices, lambda device: not (adapter_of(device).virtual or adapter_of(device).scalable))


def _unplaced(anchors: Sequence[Device], scan: Scan, terms: Terms) -> Iterator[str]:
    topology = scan.facts.topology
    if topology and (missing := [device.bdf for device in anchors if pci.card(device.bdf) not in topology]):
        yield f"{terms.settings['topology_file']} does not place {', '.join(missing)}"


def _names(devices: Sequence[Device]) -> str:
    return shorten(", ".join(device.name for device in devices))
