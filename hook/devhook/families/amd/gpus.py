"""The host's AMD GPUs as devices: one for each render node that can compute, so one for each partition."""

import errno
from collections.abc import Container, Iterable

from devhook.errors import cannot_read
from devhook.families.amd import KIND, NODES
from devhook.families.amd.topology import Agent, Topology
from devhook.host import Host, pci
from devhook.host.nodes import sysfs_node, udev_remedy
from devhook.model.checks import BROKEN_DEVICE, UNAVAILABLE, Finding, unreadable
from devhook.model.device import Device, Node, device_label, outside_cgroup
from devhook.model.selection import normal_bdf

VENDOR = "0x1002"
DRM, _DRIVER = "/sys/class/drm", "/sys/bus/pci/drivers/amdgpu"
# Instinct cards. One of the VGA class may be there only for a console, and is no fault if it cannot compute.
_COMPUTE_CLASSES = ("0x0380", "0x1200")


def read_gpus(host: Host, topology: Topology) -> list[Device]:
    """In the order of AMD's toolkit: by PCI address, and within a GPU by render minor."""
    bound = list(filter(normal_bdf, host.entries(_DRIVER)))
    functions: dict[str, list[tuple[Agent, str]]] = {bdf: [] for bdf in bound}
    for agent in topology.agents:
        entry = host.follow(f"{DRM}/renderD{agent.render_minor}")
        # Partitions after the first are platform devices, with no PCI function above them.
        on_card = (bdf for bdf in bound if pci.card(bdf) == agent.card)
        functions.setdefault(pci.owner(entry)[0] or next(on_card, f"{agent.card}.0"), []).append(
            (agent, entry)
        )
    gpus: list[Device] = []
    counted, is_certain = 0, True
    for bdf in sorted(functions, key=pci.bus_order):
        parts = _read_function(host, bdf, functions[bdf], topology)
        # How many indices this one takes is not known, and so neither are those after it.
        is_certain &= not any(part.doubt for part in parts)
        for part in parts:
            counts = is_certain and part.facts is not None and not part.unavailable
            gpus.append(part._replace(index=counted) if counts else part)
            counted += counts
    return gpus


def _read_function(host: Host, bdf: str, agents: list[tuple[Agent, str]], topology: Topology) -> list[Device]:
    path = host.follow(f"{pci.DEVICES}/{bdf}")
    # What stands in for a partition that kfd does not describe answers to its fellows' UUID too.
    keys = (bdf, *dict.fromkeys(agent.uuid for agent, _ in agents if agent.uuid))
    function = Device(KIND, bdf, bdf, path, keys, driver_link=f"{path}/driver")
    parts = [_listed(host, function, agent, entry) for agent, entry in agents]
    try:
        if not any(pci.owner(entry)[0] for _, entry in agents):
            parts.insert(0, _unlisted(host, function, topology))
        elif topology.error and partition_mode(host, path) not in ("", "SPX"):
            parts.append(_in_doubt(function, topology.error))
    except OSError as error:
        parts.append(_in_doubt(function, error))
    return parts


def _listed(host: Host, function: Device, agent: Agent, entry: str) -> Device:
    name = f"renderD{agent.render_minor}"
    label, nodes = device_label(name, function.bdf), [drm_node(host, name)]
    faults: list[Finding] = [*pci.bound_driver(host, function.path, label)[1]]
    try:
        # Their numbers need not match, so a card belongs to the render node that it lies beside.
        siblings = host.entries(entry.rpartition("/")[0]) if entry else ()
        nodes += [drm_node(host, card, optional=True) for card in siblings if card.startswith("card")]
        if host.is_off_bus(function.path):
            faults.append(
                BROKEN_DEVICE.finding(label, "it has fallen off the PCI bus", "dmesg | grep amdgpu")
            )
    except OSError as error:
        faults.append(unreadable(label, error))
    return function._replace(
        name=name,
        keys=tuple(filter(None, (name, function.bdf, agent.uuid))),
        nodes=tuple(nodes),
        faults=tuple(faults),
        unavailable=outside_cgroup(label, nodes[0]),
        facts=agent,
    )


def _unlisted(host: Host, function: Device, topology: Topology) -> Device:
    """A function that the driver has, and whose own render node the topology does not name."""
    names = [name for name in host.entries(f"{function.path}/drm") if name.startswith("renderD")]
    for node in (drm_node(host, name) for name in names):
        function = function._replace(name=node.name, keys=(node.name, *function.keys))
        # A mode that shuts the user out is judged before the cgroup, and so hides its answer.
        if topology.has_denied and (node.denial or node.fault):
            serial = host.read(f"{function.path}/unique_id").lstrip("0")
            return function._replace(
                keys=tuple(dict.fromkeys(function.keys + (f"0x{serial}",) * bool(serial))),
                nodes=(node,),
                unavailable=outside_cgroup(function.label, node._replace(denial=errno.EPERM)),
            )
    if topology.error:
        return _in_doubt(function, topology.error)
    said = function.label, "kfd does not list it, so it cannot compute", "dmesg | grep -e kfd -e amdgpu"
    if is_for_compute(host, function.path):
        return function._replace(faults=(BROKEN_DEVICE.finding(*said),))
    return function._replace(unavailable=UNAVAILABLE.finding(*said))


def _in_doubt(function: Device, error: OSError) -> Device:
    return function._replace(faults=(unreadable(function.label, error),), doubt=cannot_read(error))


def drm_node(host: Host, name: str, optional: bool = False) -> Node:
    return sysfs_node(host, f"{NODES}/{name}", f"{DRM}/{name}", udev_remedy("drm"), optional=optional)


def partition_mode(host: Host, function: str) -> str:
    """SPX for a GPU in one piece, and "" for one that cannot be divided."""
    return host.read(f"{function}/current_compute_partition")


def is_for_compute(host: Host, function: str) -> bool:
    return host.read(f"{function}/class").startswith(_COMPUTE_CLASSES)


def read_idle(host: Host, known: Container[str]) -> list[Device]:
    """Instinct cards that have another driver, or none."""
    functions, unread = pci.functions(host, _COMPUTE_CLASSES, known, KIND)
    return [
        *(
            each.unused(KIND, "amdgpu")
            for each in functions
            if each.vendor == VENDOR and each.driver != "amdgpu"
        ),
        *(device for device in unread if pci.may_be_made_by(host, device.bdf, VENDOR)),
    ]


def read_partition_nodes(host: Host) -> list[Node]:
    """Those of every partition that a GPU could have. The kernel makes them whichever are in use."""
    return _nodes_below(host, ["/amdgpu_xcp"])


def read_nodes_of_faulty(host: Host, gpus: Iterable[Device]) -> list[Node]:
    """A GPU with a fault may not have told which nodes are its own."""
    parents = [f"/{gpu.bdf}/drm/" for gpu in gpus if gpu.faults]
    return _nodes_below(host, parents) if parents else []


def _nodes_below(host: Host, parents: list[str]) -> list[Node]:
    links = ((name, host.readlink(f"{DRM}/{name}")) for name in host.entries(DRM))
    return [drm_node(host, name) for name, link in links if any(parent in link for parent in parents)]
