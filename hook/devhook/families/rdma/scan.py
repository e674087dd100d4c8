"""RDMA devices. Nodes are paired with devices by each entry's `ibdev` file, never by their numbers."""

from __future__ import annotations

from devhook.errors import Problem, cannot_read
from devhook.inventory import pci
from devhook.inventory.model import Device, Node, in_flux, misc_node, sysfs_node, udev_remedy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devhook.host import Host
    from devhook.schemas import Json

CLASS, VERBS, MAD = "/sys/class/infiniband", "/sys/class/infiniband_verbs", "/sys/class/infiniband_mad"
NODES = "/dev/infiniband"

_MELLANOX_DRIVERS = ("mlx4_core", "mlx5_core")
_SHARED_NAMESPACES = "/sys/module/ib_core/parameters/netns_mode"
_INFINIBAND_CLASSES = ("0x0207", "0x0c06")

# Number, state, link layer.
Port = tuple[str, str, str]


class Adapter(Device):
    def __init__(self, host: Host, name: str, parent: str) -> None:
        bdf, function = pci.owner(parent)
        super().__init__("rdma", name, bdf, function)
        self.parent = parent
        self.driver = self.note_driver(host) if function else ""
        if not self.driver and (function or not parent):
            self.driver = _likely_driver(host, name, function)
        self.mellanox = self.driver in _MELLANOX_DRIVERS
        self.mellanox_index: int | None = None
        self.scalable = ".sf." in parent[len(function) :]
        self.verbs: Node | None = None
        # Its entries in sysfs, each in a directory named like the class.
        self.entries = [f"{parent}/infiniband/{name}"]
        self.elsewhere = False
        self.moved_ports: list[Port] | None = None
        # Every device's umad and issm entries, as they were when this one was read.
        self.known_mad: set[str] = set()
        self.netdevs: list[str] = []
        try:
            if bdf:
                self.netdevs = host.entries(f"{parent}/net")
            else:
                self.netdevs = host.read(f"{self.entries[0]}/parent").split()
        except OSError as error:
            self.doubt = cannot_read(error)
        # A BDF means the function itself, not every scalable function on it.
        self.keys = [*([name] if self.scalable else self.keys), *self.netdevs]

    def ports(self, host: Host) -> list[Port]:
        """Read only on demand: each state is a question to the firmware."""
        return read_ports(host, self.entries[0]) if self.moved_ports is None else self.moved_ports

    def is_active(self, host: Host) -> bool:
        return any(state == "ACTIVE" for _, state, _ in self.ports(host))

    def details(self, host: Host) -> Json:
        try:
            ports = [
                {"port": int(n), "state": state, "link_layer": link} for n, state, link in self.ports(host)
            ]
        except OSError:
            ports = []  # `doctor` says why.
        return {
            "mellanox_index": self.mellanox_index,
            "driver": self.driver,
            "netdevs": self.netdevs,
            "ports": ports,
        }


def _likely_driver(host: Host, name: str, function: str) -> str:
    """So that an adapter whose driver link has gone keeps its index."""
    if f"{name[:4]}_core" in _MELLANOX_DRIVERS:
        return f"{name[:4]}_core"
    if function and host.read(f"{function}/vendor") == pci.MELLANOX_VENDOR:
        return _mellanox_driver(host.read(f"{function}/device"))
    return ""


def _mellanox_driver(model: str) -> str:
    return "mlx4_core" if model in ("0x1003", "0x1004", "0x1007") else "mlx5_core"


def read_ports(host: Host, path: str) -> list[Port]:
    ports = f"{path}/ports"
    return [
        (port, host.read(f"{ports}/{port}/state").rpartition(" ")[2], host.read(f"{ports}/{port}/link_layer"))
        for port in host.entries(ports)
        if port.isdecimal()
    ]


def is_exclusive(host: Host) -> bool:
    """Whether each device belongs to one network namespace."""
    return host.read(_SHARED_NAMESPACES) == "N"


def connection_manager(host: Host) -> Node:
    return misc_node(host, f"{NODES}/rdma_cm", "rdma_ucm")


def scan(host: Host, view: dict[str, list[Port]] | None = None) -> list[Adapter]:
    """`view` is what the container's network namespace has, where that differs from ours."""
    visible = host.entries(CLASS)
    adapters = {name: _adapter(host, name) for name in visible}
    mad = host.entries(MAD)
    for directory, entries in ((VERBS, host.entries(VERBS)), (MAD, mad)):
        nameless = [e for e in entries if e != "abi_version" and not _add_entry(host, adapters, directory, e)]
        for entry in nameless:
            _add_nameless_entry(host, adapters, directory, entry)
    _merge_sub_devices(adapters)
    ours, known_mad = set(visible if view is None else view), set(mad)
    for name, adapter in adapters.items():
        adapter.known_mad = known_mad
        adapter.nodes.sort(key=lambda node: node.name[:4], reverse=True)  # uverbs, umad, issm
        if view is not None and name in view:
            adapter.moved_ports = view[name]
        if adapter.verbs:
            adapter.note_cgroup()
        else:
            adapter.faults.append(Problem(adapter.label, "it has no verbs node", "modprobe ib_uverbs"))
        if name in ours:
            continue
        if name not in visible and (host.stat(adapter.entries[0]) or host.read(_SHARED_NAMESPACES) == "Y"):
            adapter.faults.append(in_flux(adapter.label, f"{CLASS} does not list it"))
        else:
            adapter.elsewhere = True
            remedy = f"select another, or move it: rdma dev set {name} netns NAMESPACE"
            adapter.foreign = Problem(adapter.label, "it is in another network namespace", remedy)
    return _numbered(list(adapters.values()))


def _adapter(host: Host, name: str) -> Adapter:
    path = host.follow(f"{CLASS}/{name}")
    adapter = Adapter(host, name, _parent(path))
    if not path:
        adapter.faults.append(in_flux(adapter.label, f"{CLASS}/{name} has gone"))
    return adapter


def _add_entry(host: Host, adapters: dict[str, Adapter], directory: str, entry: str) -> bool:
    try:
        name = host.read(f"{directory}/{entry}/ibdev")
    except OSError:
        return False
    if name:
        if name not in adapters:
            adapters[name] = Adapter(host, name, _parent(host.follow(f"{directory}/{entry}")))
        _add_node(host, adapters[name], directory, entry)
    return bool(name)


def _add_nameless_entry(host: Host, adapters: dict[str, Adapter], directory: str, entry: str) -> None:
    """Where an entry sits says whose it may be, so the other devices keep their indices."""
    if not (parent := _parent(host.follow(f"{directory}/{entry}"))):
        return
    failure = None
    try:
        host.read(f"{directory}/{entry}/ibdev")
    except OSError as error:
        failure = error
    if not failure and _add_entry(host, adapters, directory, entry):
        return
    owners = [a for a in adapters.values() if a.parent == parent and not (directory == VERBS and a.verbs)]
    if not owners and directory == VERBS:
        owners = [adapters.setdefault(entry, Adapter(host, entry, parent))]
    for adapter in owners:
        node = _add_node(host, adapter, directory, entry)
        if failure:
            node.mark_unreadable(failure)
        else:
            adapter.faults.append(in_flux(adapter.label, f"{directory}/{entry} names no device"))


def _add_node(host: Host, adapter: Adapter, directory: str, entry: str) -> Node:
    subsystem = directory.rpartition("/")[2]
    node = sysfs_node(host, f"{NODES}/{entry}", f"{directory}/{entry}", udev_remedy(subsystem))
    # After a rebind, the same entry can be another device's.
    node.witness = f"{directory}/{entry}/ibdev", adapter.name
    adapter.entries.append(f"{adapter.parent}/{subsystem}/{entry}")
    adapter.nodes.append(node)
    if directory == VERBS:
        adapter.verbs = node
    else:
        node.optional = True
    return node


def late_entries(host: Host, adapters: list[Adapter]) -> list[Problem]:
    """The kernel adds a device's umad entries after its uverbs entry."""
    by_name = {adapter.name: adapter for adapter in adapters}
    new = (entry for entry in host.entries(MAD) if entry not in adapters[0].known_mad)
    owners = ((entry, by_name.get(host.read(f"{MAD}/{entry}/ibdev"))) for entry in new)
    return [
        in_flux(owner.label, f"{entry} has appeared during this start") for entry, owner in owners if owner
    ]


def _merge_sub_devices(adapters: dict[str, Adapter]) -> None:
    """A multi-plane adapter manages its ports through an SMI device, which never has verbs."""
    owners = {adapter.parent: adapter for adapter in adapters.values() if adapter.verbs and adapter.bdf}
    for part in [adapter for adapter in adapters.values() if not adapter.verbs and adapter.parent in owners]:
        owners[part.parent].nodes += part.nodes
        owners[part.parent].entries += part.entries
        del adapters[part.name]


def _parent(entry: str) -> str:
    return entry.rsplit("/", 2)[0]


def _numbered(adapters: list[Adapter]) -> list[Adapter]:
    adapters.sort(key=lambda a: (a.scalable, not a.bdf, pci.bus_order(a.bdf), a.parent, _tie_break(a)))
    counted = [adapter for adapter in adapters if adapter.verbs]
    for index, adapter in enumerate(counted):
        adapter.index = index
    # enroot's order is that of a glob over /sys/bus/pci/drivers/mlx?_core.
    mellanox = sorted((a for a in counted if a.mellanox), key=lambda a: (a.scalable, a.driver))
    for index, adapter in enumerate(mellanox):
        adapter.mellanox_index = index
    return adapters


def _tie_break(adapter: Adapter) -> str:
    return adapter.verbs.name if adapter.bdf and adapter.verbs else adapter.name


def idle_functions(host: Host, adapters: list[Adapter], mellanox_only: bool) -> list[Device]:
    """Network functions that could have an RDMA device, and have none."""
    in_use = {adapter.bdf: adapter for adapter in adapters if adapter.bdf and not adapter.scalable}
    vendor = pci.MELLANOX_VENDOR if mellanox_only else ""
    idle, unread = pci.functions(host, ("0x02", "0x0c06"), set(in_use), "rdma", vendor)
    twins: dict[tuple[str, str], str] = {}
    if not mellanox_only and any(not function.driver for function in idle):
        twins = {
            (host.read(f"{a.path}/vendor"), host.read(f"{a.path}/device")): a.driver for a in in_use.values()
        }
    modules = ((function, _driver_for(function, mellanox_only, twins)) for function in idle)
    return [_idle(function, module) for function, module in modules if module] + unread


def _driver_for(function: pci.Function, mellanox_only: bool, twins: dict[tuple[str, str], str]) -> str:
    """Empty for an ordinary NIC, whose missing driver is no business of ours."""
    if function.vendor == pci.MELLANOX_VENDOR:
        return _mellanox_driver(function.model)
    if mellanox_only:
        return ""
    if function.vendor == "0x1d0f" and function.model.startswith("0xefa"):
        return "efa"
    if function.pci_class.startswith(_INFINIBAND_CLASSES):
        return function.driver or "its-driver"
    return twins.get((function.vendor, function.model), "")


def _idle(function: pci.Function, module: str) -> Device:
    device = function.unused("rdma", module)
    if function.driver == module:
        load = f"modprobe {module[:4]}_ib" if module in _MELLANOX_DRIVERS else f"modprobe {module}"
        # An Ethernet NIC is of use without RDMA. These are not.
        if module == "efa" or (function.pci_class.startswith(_INFINIBAND_CLASSES) and not function.virtual):
            remedy = f"{load}; dmesg | grep {function.bdf}"
            device.foreign, device.faults = None, [Problem(function.bdf, "it has no RDMA device", remedy)]
        else:
            text = "it has no RDMA device: RDMA is off, or it is the second function of a bond"
            device.foreign = Problem(function.bdf, text, f"select the bond's RDMA device, or {load}")
    return device
