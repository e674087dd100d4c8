"""Read the host's AMD GPUs, and as much more as the request depends on."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from devhook.errors import Finding
from devhook.families import covers, lenient
from devhook.families.amd import AMD, KFD, KFD_ENTRY, NODES
from devhook.families.amd.gpus import (
    partition_mode,
    read_gpus,
    read_idle,
    read_nodes_of_faulty,
    read_partition_nodes,
)
from devhook.families.amd.topology import read_topology
from devhook.families.defaults import Catalog, has_unknown_keys
from devhook.host import Host, pci
from devhook.host.nodes import sysfs_node, udev_remedy
from devhook.model.checks import in_flux, unreadable
from devhook.model.device import Device, Node
from devhook.model.grant import START, Grant, Scan, Terms

_RUNTIME = "amd-container-runtime"
# Where AMD's deb and rpm put it.
_TOOLKIT = (f"/usr/local/bin/{_RUNTIME}", f"/usr/bin/{_RUNTIME}")
_BINDINGS = ("SLURMD_TRES_BIND", "SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND")


class GpuHost(NamedTuple):
    """A scan's `facts`. Each is read only where it matters."""

    # Partitions' nodes that are no device's: unused, or denied by the cgroup.
    spare: tuple[Node, ...]
    # All that /dev/dri has, where some of it may have to be hidden.
    directory: covers.Extras
    # Of those, the nodes of GPUs that have a fault.
    faulty: tuple[Node, ...]


class Board(NamedTuple):
    """A device's details, which its GPU's partitions share."""

    model: str
    compute_partition: str
    memory_partition: str
    lanes: tuple[int, int]


def stands_aside(host: Host, terms: Terms) -> bool:
    # AMD's toolkit, its CDI specs and its device plugin leave no mark but the nodes that they add.
    has_nodes = all(lenient.was_given(AMD, terms, path) for path in (KFD, NODES))
    in_pod = terms.target.in_pod and AMD.name not in terms.target.cdi_families
    is_served = has_nodes or in_pod or toolkit_follows(terms)
    return lenient.stands_aside(
        AMD, terms, is_served, lambda: _has_gpus(host), lambda: _means_other_gpus(host, terms)
    )


def toolkit_follows(terms: Terms) -> bool:
    """Whether it is yet to add its nodes. It knows nothing of the policy's defaults."""
    return _RUNTIME in terms.target.later_runtime and not terms.by_default


def _means_other_gpus(host: Host, terms: Terms) -> bool:
    """Whether the value has entries that name nothing here, in a container that starts well without them."""
    (selection,), target = terms.selections, terms.target
    if terms.by_default or not (selection.keys or selection.flaw):
        return False
    # The toolkit starts a container with no GPU if it skips every entry, and leaves no sign of that.
    may_be_skipped = not (selection.all or target.under_enroot) and any(map(host.stat, _TOOLKIT))
    if not (may_be_skipped or target.given.whole_dev):
        return False
    scan = read(host, terms)
    catalog = Catalog(scan.devices, scan.idle)
    if catalog.doubt or not (selection.flaw or any(key not in catalog.table for key in selection.keys)):
        return False
    if may_be_skipped and scan.devices and not catalog.find(selection.named):
        return True
    # Such as Slurm's ids, which count the whole node's GPUs, where the job's cgroup has already chosen.
    reaches = target.given.reaches
    return all(map(reaches, scan.shared)) and any(reaches(gpu.nodes[0]) for gpu in scan.devices if gpu.nodes)


def _has_gpus(host: Host) -> bool:
    topology = read_topology(host)
    if topology.agents or topology.has_denied:
        return True
    gpus = read_gpus(host, topology)
    return lenient.any_is_broken((*gpus, *read_idle(host, {gpu.bdf for gpu in gpus})))


def read(host: Host, terms: Terms) -> Scan:
    gpus, target = read_gpus(host, read_topology(host)), terms.target
    injects = bool(terms.selections) and not terms.advisory
    is_wide = injects and any(each.all or has_unknown_keys(each, gpus) for each in terms.selections)
    idle = read_idle(host, {gpu.bdf for gpu in gpus}) if is_wide or terms.purpose != START else ()
    kfd = sysfs_node(host, KFD, KFD_ENTRY, udev_remedy("kfd"))

    has_others = target.given.whole_dev or any(path.startswith(NODES) for path in target.given.paths)
    may_hide = bool(gpus) and (terms.surveying or (injects and has_others))
    spare: Sequence[Node] = ()
    if may_hide or (injects and is_shared_by_tasks(terms)):
        known = {node.path for gpu in gpus for node in gpu.nodes}
        spare = [node for node in read_partition_nodes(host) if node.path not in known]
    facts = GpuHost(tuple(spare), {}, ())
    if may_hide and injects:
        faulty = tuple(read_nodes_of_faulty(host, gpus))
        facts = facts._replace(directory=covers.read_extras(host, NODES, set()), faulty=faulty)
    return Scan(tuple(gpus), tuple(idle), (kfd,), facts)


def is_shared_by_tasks(terms: Terms) -> bool:
    """Whether it is one container for several of Slurm's tasks, each with its own GPUs in its cgroup."""
    env = terms.env
    return terms.target.under_slurm and env.get("SLURM_NTASKS") != "1" and any(map(env.get, _BINDINGS))


def read_boards(host: Host, grant: Grant) -> dict[str, Board]:
    """Only people need these."""
    boards = {}
    for device in grant.held if grant.terms.surveying else ():
        with suppress(OSError):
            boards[device.name] = _read_board(host, device)
    return boards


def _read_board(host: Host, device: Device) -> Board:
    return Board(
        host.read(f"{device.path}/product_name"),
        partition_mode(host, device.path),
        host.read(f"{device.path}/current_memory_partition"),
        pci.lanes(host, device.bdf),
    )


def read_changes(host: Host, grant: Grant) -> Iterator[Finding]:
    """A new partition mode leaves every node in place, and changes which of them work."""
    topology = read_topology(host)
    for device in grant.asked_for:
        if device.facts and device.facts not in topology.agents:
            error = topology.error
            yield (
                unreadable(device.label, error) if error else in_flux(device.label, "kfd no longer lists it")
            )
