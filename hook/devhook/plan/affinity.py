"""`auto`: the adapters nearest the container's GPUs."""

from __future__ import annotations

from devhook.errors import BadInput
from devhook.inventory import pci
from devhook.request import normal_bdf

TYPE_CHECKING = False
if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

    from devhook.host import Host
    from devhook.inventory.model import Device
    from devhook.inventory.rdma import Adapter
    from devhook.plan.planning import Planning
    from devhook.request import Selection

# The bridges above a function, from the top, and its NUMA node.
Position = tuple[list[str], int | None]


def nearest_adapters(
    planning: Planning, selection: Selection, adapters: list[Adapter], idle: list[Device]
) -> list[Device]:
    host = planning.host
    gpus = planning.gpus or planning.held_gpus()
    if not gpus:
        remedy = "request GPUs with NVIDIA_VISIBLE_DEVICES, or name the adapters"
        planning.refuse(str(selection), "the container has no GPU to be near", remedy)
        return []
    available = list(filter(planning.is_available, adapters))
    # The nearest adapter is no use while its link is down.
    candidates: list[Device] = [*([adapter for adapter in available if adapter.is_active(host)] or available)]
    # One that is broken is chosen like any other, and refuses: a further one would be slow in silence.
    candidates += [device for device in idle if device.faults and planning.is_available(device)]
    if not candidates:
        planning.refuse(str(selection), "there is no adapter to choose from", "devhook list")
        return []
    topology = read_topology(host, planning.policy.topology_file)
    if topology and (unplaced := [gpu.bdf for gpu in gpus if gpu.bdf not in topology]):
        text = f"{planning.policy.topology_file} does not place {', '.join(unplaced)}"
        planning.by_policy(
            "warn", str(selection), text, "name this machine type's file as rdma.topology_file"
        )
    positions = {
        device: topology.get(device.bdf) or (pci.branch(device.path)[:-1], pci.numa_node(host, device.bdf))
        for device in (*gpus, *candidates)
    }
    nearest: set[Device] = set()
    for gpu in gpus:
        ranks = {adapter: _closeness(positions[gpu], positions[adapter]) for adapter in candidates}
        best = max(ranks.values())
        nearest.update(adapter for adapter, rank in ranks.items() if rank == best)
    return [adapter for adapter in candidates if adapter in nearest]


def _closeness(first: Position, second: Position) -> tuple[int, bool]:
    shared = 0
    for ours, theirs in zip(first[0], second[0], strict=False):
        if ours != theirs:
            break
        shared += 1
    return shared, first[1] is not None and first[1] == second[1]


def read_topology(host: Host, path: str) -> dict[str, Position]:
    """An NCCL topology file, which cloud vendors ship because their guests see a flat bus."""
    if not path:
        return {}
    from xml.etree import ElementTree

    text = host.read(path).removeprefix("\ufeff")
    if not text:
        raise BadInput(f"{path}: missing or empty, though policy names it as rdma.topology_file")
    positions: dict[str, Position] = {}
    try:
        for cpu in ElementTree.fromstring(text).iter("cpu"):
            numa = cpu.get("numaid", "")
            _place(cpu, [], int(numa) if numa.isdecimal() else None, positions)
    except (ElementTree.ParseError, RecursionError) as error:
        raise BadInput(f"{path}: not valid XML: {error}") from None
    if not positions:
        raise BadInput(f"{path}: not an NCCL topology file: it has no <pci> inside a <cpu>")
    return positions


def _place(parent: Element, above: list[str], numa: int | None, positions: dict[str, Position]) -> None:
    for element in parent.findall("pci"):
        bdf = normal_bdf(element.get("busid", ""))
        positions[bdf or "?"] = (above, numa)
        _place(element, [*above, bdf], numa, positions)
