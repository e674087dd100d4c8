"""RDMA requests: which adapters, which of their nodes, and what sysfs may go on showing."""

from __future__ import annotations

import errno

from devhook.errors import cannot_read, shorten
from devhook.inventory import rdma
from devhook.plan.planning import Catalog, Planning
from devhook.request import MELLANOX, Selection

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devhook.inventory.model import Device, Node
    from devhook.inventory.rdma import Adapter

# MPI and NCCL register far more than the usual 64 KiB or 8 MiB.
LOW_MEMLOCK = 1 << 30


def plan_rdma(planning: Planning, selections: list[Selection]) -> None:
    adapters = planning.inventory.adapters()
    manager = rdma.connection_manager(planning.host)
    chosen: dict[Device, None] = {}
    named: list[Device] = []
    scope: set[Device] = set()
    for selection in selections:
        catalog = _catalog(planning, adapters, selection.variable == MELLANOX)
        choice = planning.select(selection, catalog, planning.may_inject)
        family = "mellanox" if selection.variable == MELLANOX else "rdma"
        if selection.auto and planning.may_inject:
            from devhook.plan.affinity import nearest_adapters

            candidates = [a for a in adapters if a in catalog.members and a not in choice.excluded]
            idle = [device for device in catalog.idle() if device.bdf not in selection.excluded]
            choice.implied += nearest_adapters(planning, selection, candidates, idle)
            # A card that has left the bus may have been the nearest, or may not.
            planning.expect(family, "warn")
        if selection.all and planning.may_inject:
            planning.expect(family)
        chosen.update(dict.fromkeys(choice.devices))
        named += choice.named
        scope.update(catalog.members)
    if not planning.may_inject:
        planning.audit(named, [a for a in adapters if a.verbs and a in scope], [manager])
        return

    for device in chosen:
        planning.grant(device, wanted_nodes(planning, device))
    if chosen:
        planning.add_nodes("every RDMA device", [manager])
    others = [a for a in adapters if a not in chosen and _stays(planning, a, a in scope)]
    granted = [adapter for adapter in adapters if adapter in chosen and not adapter.foreign]
    if planning.target.by_cdi:
        _refuse_withheld(planning, adapters if any(selection.all for selection in selections) else granted)
    else:
        every_node = [manager, *(node for adapter in adapters for node in adapter.nodes)]
        staying = [node for adapter in others for node in (*adapter.nodes, manager)]
        planning.cover_nodes(rdma.NODES, every_node, staying)
        if planning.policy.hide_sysfs:
            _hide(planning, adapters, set(granted + others))
        _check_names(planning, adapters, granted + others)
    _check_links(planning, granted, set(named))
    limit = planning.target.memlock
    if granted and limit is not None and limit < LOW_MEMLOCK:
        text = (
            f"the memlock limit is {limit >> 10} KiB, so registering memory will fail and NCCL will use TCP"
        )
        remedy = "--ulimit memlock=-1, or LimitMEMLOCK=infinity for slurmd or the engine"
        planning.by_policy(planning.policy.low_memlock, "the container", text, remedy)


def _catalog(planning: Planning, adapters: list[Adapter], mellanox_only: bool) -> Catalog:
    numbered = ((a.mellanox_index if mellanox_only else a.index, a) for a in adapters)
    indices: dict[int, Device] = {index: adapter for index, adapter in numbered if index is not None}
    catalog = Catalog(adapters, indices, lambda: rdma.idle_functions(planning.host, adapters, mellanox_only))
    catalog.members = [adapter for adapter in adapters if adapter.mellanox or not mellanox_only]
    return catalog


def wanted_nodes(planning: Planning, device: Device) -> list[Node]:
    nodes = _not_barred(planning, device)
    for role, setting in planning.policy.management.items():
        if setting == "required" and nodes and planning.is_available(device):
            listed = [node for node in nodes if node.name.startswith(role)]
            for node in listed:
                node.optional = False
            if not listed:
                remedy = f'modprobe ib_umad, or set rdma.{role} = "auto" in {planning.policy.name}'
                planning.refuse(device.label, f"policy requires {role}, and the kernel lists none", remedy)
    return nodes


def _refuse_withheld(planning: Planning, adapters: list[Adapter]) -> None:
    """A CDI spec that is older than the policy goes on giving what the policy has taken back."""
    if planning.target.privileged:
        return
    for adapter in adapters:
        allowed = [] if planning.policy.denies(adapter) else _not_barred(planning, adapter)
        for node in adapter.nodes:
            if node not in allowed and node.path in planning.target.grants.paths:
                text = f"policy does not hand out {node.path}, which the container was given"
                planning.refuse(adapter.label, text, "run `devhook cdi` again")


def _not_barred(planning: Planning, device: Device) -> list[Node]:
    return [node for node in device.nodes if planning.policy.management.get(node.name[:4]) != "never"]


def _stays(planning: Planning, adapter: Adapter, in_scope: bool) -> bool:
    """Whether an adapter that was not selected is usable anyway, and not the request's to take away."""
    if adapter.verbs is None or adapter.elsewhere:
        return False
    grants = planning.target.grants
    opens = grants.reaches(adapter.verbs) and adapter.verbs.denial != errno.EACCES
    return grants.holds(adapter.verbs) or (opens and not in_scope)


def _hide(planning: Planning, adapters: list[Adapter], shown: set[Adapter]) -> None:
    """Cover each class directory, and each directory under /sys/devices, that lists a hidden adapter."""
    keep: dict[str, set[str]] = {}
    covered: set[str] = set()
    for adapter in adapters:
        for entry in adapter.entries:
            directory, _, name = entry.rpartition("/")
            for listing in (directory, f"/sys/class/{directory.rpartition('/')[2]}"):
                names = keep.setdefault(listing, {"abi_version"})
                if adapter in shown:
                    names.add(name)
                else:
                    covered.add(listing)
        if adapter not in shown:
            planning.plan.hidden.append(adapter.name)
    planning.plan.covers.update({directory: keep[directory] for directory in sorted(covered)})


def _check_links(planning: Planning, granted: list[Adapter], named: set[Device]) -> None:
    host, setting = planning.host, planning.policy.port_down
    for adapter in granted:
        try:
            if adapter in named and setting != "ignore" and not adapter.is_active(host):
                planning.by_policy(setting, adapter.label, "it has no active port", f"ibstat {adapter.name}")
        except OSError as error:
            planning.by_policy(setting, adapter.label, cannot_read(error), f"ibstat {adapter.name}")
        # A netdev that the host still lists is not in the container.
        if planning.target.own_network and adapter.netdevs and _is_roce(planning, adapter):
            text = f"RoCE needs {adapter.netdevs[0]}, which is not in the container's network namespace"
            planning.by_policy("warn", adapter.label, text, "--network host, or a macvlan on that netdev")


def _is_roce(planning: Planning, adapter: Adapter) -> bool:
    host, ports = planning.host, f"{adapter.entries[0]}/ports"
    try:
        return any(host.read(f"{ports}/{port}/link_layer") == "Ethernet" for port in host.entries(ports))
    except OSError:
        return False  # Only a warning depends on it.


def _check_names(planning: Planning, adapters: list[Adapter], usable: list[Adapter]) -> None:
    """NCCL and UCX fall back to TCP in silence when the device that they are told to use is absent."""
    names = {adapter.name for adapter in usable}
    nccl, ucx = planning.request.words("NCCL_IB_HCA"), planning.request.words("UCX_NET_DEVICES")
    absent: dict[str, list[str]] = {}
    if nccl and not nccl[0].startswith("^"):
        exact = nccl[0].startswith("=")
        wanted = [word.removeprefix("=").partition(":")[0] for word in nccl]
        absent["NCCL_IB_HCA"] = [
            w for w in wanted if not any(n == w if exact else n.startswith(w) for n in names)
        ]
    if ucx and not ucx[0].startswith("^"):
        known = {adapter.name for adapter in adapters}
        # An entry with no port is a netdev, for TCP.
        wanted = [word.partition(":")[0] for word in ucx if ":" in word or word in known]
        absent["UCX_NET_DEVICES"] = [name for name in wanted if name not in names and "*" not in name]
    for variable, missing in absent.items():
        if missing:
            text = f"it names {shorten(', '.join(dict.fromkeys(missing)))}, which the container does not get"
            planning.by_policy("warn", variable, text, "request that device too, or correct the variable")
