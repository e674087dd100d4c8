"""RDMA devices. Nodes are paired with devices by each entry's `ibdev` file, never by their numbers."""

from __future__ import annotations

from devhook.errors import Problem
from devhook.inventory import pci
from devhook.inventory.model import Device, Node, misc_node, udev_remedy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devhook.host import Host
    from devhook.schemas import Json

CLASS, VERBS, MAD = "/sys/class/infiniband", "/sys/class/infiniband_verbs", "/sys/class/infiniband_mad"
NODES = "/dev/infiniband"

_MELLANOX_DRIVERS = ("mlx4_core", "mlx5_core")
_INFINIBAND_CLASSES = ("0x0207", "0x0c06")

# Number, state, link layer.
Port = tuple[str, str, str]


class Adapter(Device):
    def __init__(self, host: Host, name: str, parent: str) -> None:
        bdf, function = pci.owner(parent)
        super().__init__("rdma", name, bdf, function)
        self.parent = parent
        self.driver = host.link_name(f"{function}/driver") if function else ""
        self.mellanox = self.driver in _MELLANOX_DRIVERS
        self.mellanox_index: int | None = None
        self.scalable = ".sf." in parent[len(function) :]
        self.verbs: Node | None = None
        # Its entries in sysfs, each in a directory named like the class.
        self.entries = [f"{parent}/infiniband/{name}"]
        self.elsewhere = False
        self.moved_ports: list[Port] | None = None
        if bdf:
            self.netdevs = host.entries(f"{parent}/net")
        else:
            self.netdevs = host.read(f"{self.entries[0]}/parent").split()
        # A BDF means the function itself, not every scalable function on it.
        self.keys = [*([name] if self.scalable else self.keys), *self.netdevs]

    def ports(self, host: Host) -> list[Port]:
        """Read only on demand: each state is a question to the firmware."""
        return read_ports(host, self.entries[0]) if self.moved_ports is None else self.moved_ports

    def is_active(self, host: Host) -> bool:
        return any(state == "ACTIVE" for _, state, _ in self.ports(host))

    def details(self, host: Host) -> Json:
        ports = [
            {"port": int(port), "state": state, "link_layer": link} for port, state, link in self.ports(host)
        ]
        return {
            "mellanox_index": self.mellanox_index,
            "driver": self.driver,
            "netdevs": self.netdevs,
            "ports": ports,
        }


def read_ports(host: Host, path: str) -> list[Port]:
    ports = f"{path}/ports"
    return [
        (port, host.read(f"{ports}/{port}/state").rpartition(" ")[2], host.read(f"{ports}/{port}/link_layer"))
        for port in host.entries(ports)
        if port.isdecimal()
    ]


def is_exclusive(host: Host) -> bool:
    """Whether each device belongs to one network namespace."""
    return host.read("/sys/module/ib_core/parameters/netns_mode") == "N"


def connection_manager(host: Host) -> Node:
    return misc_node(host, f"{NODES}/rdma_cm", "rdma_ucm")


def scan(host: Host, view: dict[str, list[Port]] | None = None) -> list[Adapter]:
    """`view` is what the container's network namespace has, where that differs from ours."""
    visible = host.entries(CLASS)
    adapters = {name: Adapter(host, name, _parent(host.follow(f"{CLASS}/{name}"))) for name in visible}
    for directory in (VERBS, MAD):
        for entry in host.entries(directory):
            if entry != "abi_version":
                _add_entry(host, adapters, directory, entry)
    _merge_sub_devices(adapters)
    ours = set(visible if view is None else view)
    for name, adapter in adapters.items():
        adapter.nodes.sort(key=lambda node: node.name[:4], reverse=True)  # uverbs, umad, issm
        if view is not None and name in view:
            adapter.moved_ports = view[name]
        if adapter.verbs:
            adapter.note_cgroup()
        else:
            adapter.faults.append(Problem(adapter.label, "it has no verbs node", "modprobe ib_uverbs"))
        if name not in ours:
            adapter.elsewhere = True
            remedy = f"select another, or move it: rdma dev set {name} netns NAMESPACE"
            adapter.foreign = Problem(adapter.label, "it is in another network namespace", remedy)
    return _numbered(list(adapters.values()))


def _add_entry(host: Host, adapters: dict[str, Adapter], directory: str, entry: str) -> None:
    path = host.follow(f"{directory}/{entry}") or f"{directory}/{entry}"
    name = host.read(f"{path}/ibdev")
    if not name:
        return  # It went away while we looked.
    if name not in adapters:
        adapters[name] = Adapter(host, name, _parent(path))
    adapter = adapters[name]
    node = Node(host, f"{NODES}/{entry}", host.read(f"{path}/dev"), udev_remedy(directory.rpartition("/")[2]))
    adapter.entries.append(path)
    adapter.nodes.append(node)
    if directory == VERBS:
        adapter.verbs = node
    else:
        node.optional = True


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
    idle = pci.functions(host, ("0x02", "0x0c06"), set(in_use))
    twins: dict[tuple[str, str], str] = {}
    if not mellanox_only and any(not function.driver for function in idle):
        twins = {
            (host.read(f"{a.path}/vendor"), host.read(f"{a.path}/device")): a.driver for a in in_use.values()
        }
    modules = ((function, _driver_for(function, mellanox_only, twins)) for function in idle)
    return [_idle(function, module) for function, module in modules if module]


def _driver_for(function: pci.Function, mellanox_only: bool, twins: dict[tuple[str, str], str]) -> str:
    """Empty for an ordinary NIC, whose missing driver is no business of ours."""
    if function.vendor == pci.MELLANOX_VENDOR:
        return "mlx4_core" if function.model in ("0x1003", "0x1004", "0x1007") else "mlx5_core"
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
