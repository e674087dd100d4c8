"""Read the host's adapters, and as much more as the request depends on."""

from collections.abc import Iterator, Mapping

from devhook.errors import Finding
from devhook.families import covers
from devhook.families.defaults import has_unknown_keys
from devhook.families.rdma import NODES
from devhook.families.rdma.adapter import CLASS, MAD, Port, RdmaHost, adapter_of
from devhook.families.rdma.idle import read_idle
from devhook.families.rdma.links import read_ports
from devhook.families.rdma.sysfs import SHARED_NAMESPACES, read_adapters
from devhook.host import Host, pci
from devhook.host.nodes import misc_node
from devhook.model.checks import in_flux, unreadable
from devhook.model.device import Device, Node
from devhook.model.grant import ACCELERATOR, START, Grant, Scan, Terms

NVLINK_MARK = "SMDL=SW_MNG"
# The devices in a network namespace, and their ports as plain data.
View = Mapping[str, list[tuple[str, str, str, float]]]


def read(host: Host, terms: Terms) -> Scan:
    target, selections = terms.target, terms.selections
    exclusive = target.own_network and host.read(SHARED_NAMESPACES) == "N"
    view = _containers_view(terms) if exclusive else terms.settings.get("view")
    mad = host.entries(MAD)
    auto = terms.may_inject and any(selection.auto for selection in selections)
    everything = terms.may_inject and (terms.needed or any(selection.all for selection in selections))
    takes_any = auto or everything or terms.purpose != START
    # Whether the container can have an adapter that its request does not name.
    given_any = any(path.startswith(NODES) for path in target.given.paths)
    in_step = target.under_slurm and "SLURM_STEP_NICS" in terms.env
    has_others = given_any or target.given.whole_dev or target.pinned or in_step or not terms.may_inject
    named = None if takes_any or has_others else {key for selection in selections for key in selection.keys}
    devices = read_adapters(host, mad, view, named)
    idle = (
        read_idle(host, devices) if takes_any or any(has_unknown_keys(s, devices) for s in selections) else []
    )
    if takes_any:
        devices = _with_nvlink_marked(host, devices)
    if auto or terms.expect["active_ports"] or view:
        devices = [_with_ports(host, device, view or {}, auto, terms) for device in devices]

    manager = connection_manager(host)
    extras: covers.Extras = {}
    if (terms.may_inject or terms.hides) and covers.is_shared(NODES, terms):
        extras = covers.read_extras(host, NODES, {manager.path, *(n.path for d in devices for n in d.nodes)})
    topology = {}
    if auto and terms.settings["topology_file"]:
        from devhook.host.topology import read_topology

        topology = read_topology(host, terms.settings["topology_file"])
    unloaded = _unloaded_modules(host, devices, idle) if terms.surveying else ()
    scan = Scan(
        tuple(devices),
        tuple(idle),
        shared=(manager,),
        facts=RdmaHost(frozenset(mad), extras, topology, unloaded),
        needs=(ACCELERATOR,) if auto else (),
        provisional=exclusive and view is None,
    )
    if in_step and any(device.foreign or (device.nodes and device.nodes[0].fault) for device in devices):
        from devhook.families.rdma.step import for_whole_step

        return for_whole_step(host, scan, terms.env)
    return scan


def connection_manager(host: Host) -> Node:
    return misc_node(host, f"{NODES}/rdma_cm", "rdma_ucm")


def _containers_view(terms: Terms) -> View | None:
    """Where each device belongs to one network namespace."""
    if terms.target.under_enroot:
        return {}  # The namespace is new, so nothing has been moved into it.
    if not terms.target.pid:
        return None
    from devhook.linux.network import run_in_network_of

    def look() -> View:
        host = Host()
        return {
            name: [(*port,) for port in read_ports(host, f"{CLASS}/{name}")] for name in host.entries(CLASS)
        }

    return run_in_network_of(terms.target.pid, look)


def _with_ports(host: Host, device: Device, view: View, auto: bool, terms: Terms) -> Device:
    adapter = adapter_of(device)
    ports = tuple(Port(*port) for port in view[device.name]) if device.name in view else None
    if ports is None and (auto or terms.expect["active_ports"]):
        try:
            ports = read_ports(host, adapter.entries[0])
        except OSError as error:
            adapter = adapter._replace(unread_ports=unreadable(device.label, error))
    virtual = auto and bool(device.bdf) and bool(host.readlink(f"{device.path}/physfn"))
    return device._replace(facts=adapter._replace(ports=ports, virtual=virtual))


def _with_nvlink_marked(host: Host, devices: list[Device]) -> list[Device]:
    """Reading a VPD is slow, so it is read only on cards with several functions, as NVLink's bridge has."""
    cards: dict[str, list[Device]] = {}
    for device in devices:
        if adapter_of(device).mellanox and not adapter_of(device).scalable:
            cards.setdefault(pci.card(device.bdf), []).append(device)
    several = (members for members in cards.values() if len(members) > 1)
    marked = {device for members in several if any(_has_mark(host, d) for d in members) for device in members}
    return [
        d._replace(facts=adapter_of(d)._replace(manages_nvlink=True)) if d in marked else d for d in devices
    ]


def _has_mark(host: Host, device: Device) -> bool:
    try:
        return NVLINK_MARK in host.read(f"{device.path}/vpd")
    except OSError:
        return False  # Only root may read it.


def _unloaded_modules(host: Host, devices: list[Device], idle: list[Device]) -> tuple[str, ...]:
    drivers = {adapter_of(device).driver for device in idle} - {
        adapter_of(device).driver for device in devices
    }
    modules = sorted(f"{driver[:4]}_ib" for driver in drivers if driver.startswith("mlx"))
    return tuple(module for module in modules if not host.stat(f"/sys/module/{module}"))


def late_entries(host: Host, grant: Grant) -> Iterator[Finding]:
    """The kernel adds a device's umad entries after its uverbs entry."""
    held = {device.name: device for device in grant.asked_for}
    for entry in host.entries(MAD):
        if entry not in grant.scan.facts.mad_entries and (
            owner := held.get(host.read(f"{MAD}/{entry}/ibdev"))
        ):
            yield in_flux(owner.label, f"{entry} has appeared during this start")
