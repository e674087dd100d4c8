"""Read the host's AMD GPUs, and as much more as the request depends on."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from devhook.families import covers
from devhook.families.amd import KFD, KFD_ENTRY, NODES, VARIABLE
from devhook.families.amd.gpus import DRM, read_gpus, read_idle, read_nodes_of_faulty, read_partition_nodes
from devhook.families.amd.topology import read_topology
from devhook.families.catalog import wants_idle
from devhook.host import Host
from devhook.host.nodes import sysfs_node, udev_remedy
from devhook.model.checks import Finding, in_flux, unreadable
from devhook.model.device import Device, Node
from devhook.model.grant import ACCELERATOR, Scan, Terms


class GpuHost(NamedTuple):
    """A scan's `facts`, which are read only where some of /dev/dri may have to be hidden."""

    directory: covers.Extras
    # The nodes there that are no device's: of unused or denied partitions, or of a GPU with a fault.
    loose: tuple[Node, ...]


def read(host: Host, terms: Terms) -> Scan:
    gpus, given, gives = read_gpus(host, read_topology(host)), terms.spec.given, terms.stance.gives
    idle = read_idle(host, {gpu.bdf for gpu in gpus}) if wants_idle(terms, gpus) else ()
    has_others = given.whole_dev or any(path.startswith(NODES) for path in given.paths)
    may_hide = bool(gpus) and gives and has_others
    partitions: list[Node] = []
    if may_hide or (gpus and terms.surveying) or (gives and ACCELERATOR in terms.caller.per_task):
        known = {node.path for gpu in gpus for node in gpu.nodes}
        partitions = [node for node in read_partition_nodes(host) if node.path not in known]
    facts = GpuHost({}, ())
    if may_hide:
        facts = GpuHost(
            covers.read_extras(host, NODES, set()), (*partitions, *read_nodes_of_faulty(host, gpus))
        )
    return Scan(
        tuple(gpus),
        tuple(idle),
        shared=(sysfs_node(host, KFD, KFD_ENTRY, udev_remedy("kfd")),),
        facts=facts,
        # A GPU counts once, however it is divided.
        counts={VARIABLE: ("amd", "AMD GPUs", len({gpu.bdf for gpu in gpus if gpu.nodes or gpu.doubt}))},
        numbered={f"{NODES}/renderD": DRM},
        spare=tuple(node for node in partitions if node.name.startswith("renderD")),
    )


def read_changes(host: Host, scan: Scan, devices: Sequence[Device]) -> Iterator[Finding]:
    """A new partition mode leaves every node in place, and changes which of them work."""
    topology = read_topology(host)
    for device in devices:
        if device.facts and device.facts not in topology.agents:
            error = topology.error
            yield (
                unreadable(device.label, error) if error else in_flux(device.label, "kfd no longer lists it")
            )
