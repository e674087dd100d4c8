"""An NCCL topology file, which cloud vendors ship because their guests see a flat bus."""

from xml.etree import ElementTree

from devhook.errors import BadInput
from devhook.host import Host, pci
from devhook.model.network import Position
from devhook.model.selection import normal_bdf

Topology = dict[str, Position]


def read_topology(host: Host, path: str) -> Topology:
    text = host.read(path).removeprefix("\ufeff")
    if not text:
        raise BadInput(f"{path}: missing or empty, though policy names it as a topology_file")
    topology: Topology = {}
    try:
        for cpu in ElementTree.fromstring(text).iter("cpu"):
            numa = cpu.get("numaid", "")
            _place(cpu, [], int(numa) if numa.isdecimal() else None, topology)
    except (ElementTree.ParseError, RecursionError) as error:
        raise BadInput(f"{path}: not valid XML: {error}") from None
    if not topology:
        raise BadInput(f"{path}: not an NCCL topology file: it has no <pci> inside a <cpu>")
    return topology


def _place(parent: ElementTree.Element, above: list[str], numa: int | None, topology: Topology) -> None:
    for element in parent.findall("pci"):
        bdf = normal_bdf(element.get("busid", ""))
        # Such files often list only a card's first function.
        topology[pci.card(bdf) or "?"] = (above, numa)
        _place(element, [*above, bdf], numa, topology)
