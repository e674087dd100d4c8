"""RDMA devices in sysfs. Each entry's `ibdev` file says whose it is, and its number does not."""

from collections.abc import Collection, Container

from devhook.errors import cannot_read
from devhook.families.rdma import NODES
from devhook.families.rdma.adapter import (
    CLASS,
    MAD,
    MELLANOX_DRIVERS,
    MELLANOX_VENDOR,
    OWN_NODE_CLASSES,
    VERBS,
    Adapter,
    mellanox_driver,
)
from devhook.host import Host, pci
from devhook.host.nodes import sysfs_node, udev_remedy
from devhook.model.checks import BROKEN_DEVICE, UNAVAILABLE, Finding, in_flux, unreadable
from devhook.model.device import Device, Node, device_label, outside_cgroup
from devhook.model.selection import Key

SHARED_NAMESPACES = "/sys/module/ib_core/parameters/netns_mode"


class _Draft:
    """An adapter whose entries are still being gathered."""

    def __init__(self, host: Host, name: str, parent: str) -> None:
        self.name, self.parent = name, parent
        self.bdf, self.function = pci.owner(parent)
        self.label = device_label(name, self.bdf)
        self.driver, faults = pci.bound_driver(host, self.function, self.label) if self.bdf else ("", ())
        self.faults: list[Finding] = list(faults)
        if not self.driver and (self.bdf or not parent):
            self.driver = _likely_driver(host, name, self.function)
        self.scalable = ".sf." in parent[len(self.function) :]
        self.entries = [f"{parent}/infiniband/{name}"]
        # The names of its entries that have nodes, and the error of each whose `ibdev` cannot be read.
        self.verbs = ""
        self.management: list[str] = []
        self.failures: dict[str, OSError] = {}
        # The SMI device that an entry names, where that is not the adapter itself.
        self.parts: dict[str, str] = {}
        self.netdevs: list[str] = []
        self.doubt = ""

    def read_netdevs(self, host: Host) -> None:
        try:
            if self.bdf:
                self.netdevs = host.entries(f"{self.parent}/net")
            else:
                self.netdevs = host.read(f"{self.entries[0]}/parent").split()
        except OSError as error:
            self.doubt = cannot_read(error)

    def add(self, directory: str, entry: str) -> None:
        self.entries.append(f"{self.parent}/{directory.rpartition('/')[2]}/{entry}")
        if directory == VERBS:
            self.verbs = entry
        else:
            self.management.append(entry)

    def has(self, role: str) -> bool:
        return any(entry.startswith(role) for entry in (self.verbs, *self.management))

    @property
    def keys(self) -> tuple[str, ...]:
        # A BDF means the function itself, not every scalable function on it.
        return self.name, *([self.bdf] if self.bdf and not self.scalable else []), *self.netdevs

    def order(self) -> tuple[object, ...]:
        tie_break = self.verbs if self.bdf and self.verbs else self.name
        return self.scalable, not self.bdf, pci.bus_order(self.bdf), self.parent, tie_break


def read_adapters(
    host: Host, mad: list[str], view: Container[str] | None, only: Collection[Key] | None, by_place: bool
) -> list[Device]:
    """`view` names those in the container's network namespace, where that differs from ours.

    With `only`, an adapter that none of those keys could mean is left without its nodes, and `by_place`,
    which says that no name matters, without its netdevs too.
    """
    drafts = {name: _visible(host, name) for name in host.entries(CLASS)}
    visible = set(drafts)
    _add_entries(host, drafts, VERBS, host.entries(VERBS))
    counted = sorted((draft for draft in drafts.values() if draft.verbs), key=_Draft.order)
    # The variable's indices have always been those of a glob over /sys/bus/pci/drivers/mlx?_core.
    mellanox = sorted(
        (d for d in counted if d.driver in MELLANOX_DRIVERS), key=lambda d: (d.scalable, d.driver)
    )
    indices, mellanox_indices = ({d.name: n for n, d in enumerate(group)} for group in (counted, mellanox))
    for draft in () if by_place else counted:
        draft.read_netdevs(host)
    keys = {d.name: {*d.keys, indices[d.name], mellanox_indices.get(d.name)} for d in counted}
    # If a key means none, the refusal will list those that the job could have.
    is_settled = only is not None and not set(only).difference(*keys.values())
    meant = {name for name in keys if not keys[name].isdisjoint(only or ())} if is_settled else None
    _add_entries(host, drafts, MAD, mad if meant is None else _beside(host, drafts, meant, mad))
    _merge_sub_devices(drafts)
    ordered = counted if len(counted) == len(drafts) else sorted(drafts.values(), key=_Draft.order)
    devices = []
    for draft in ordered:
        elsewhere = draft.name not in (visible if view is None else view)
        if elsewhere and draft.name not in visible and _should_be_visible(host, draft):
            elsewhere = False
            draft.faults.append(in_flux(draft.label, f"{CLASS} does not list it"))
        is_meant = meant is None or draft.name in meant
        if is_meant and (by_place or not draft.verbs):
            draft.read_netdevs(host)
        nodes = _read_nodes(host, draft) if is_meant else ()
        devices.append(
            _device(draft, nodes, indices.get(draft.name), mellanox_indices.get(draft.name), elsewhere)
        )
    return devices


def _add_entries(host: Host, drafts: dict[str, _Draft], directory: str, entries: list[str]) -> None:
    nameless = [e for e in entries if e != "abi_version" and not _add_entry(host, drafts, directory, e)]
    for entry in nameless:
        _add_nameless_entry(host, drafts, directory, entry)


def _beside(host: Host, drafts: dict[str, _Draft], meant: set[str], mad: list[str]) -> list[str]:
    """Returns the umad and issm entries that may be those adapters'. The others' are hidden all together."""
    try:
        places = {entry: parent_of(host.follow(f"{MAD}/{entry}")) for entry in mad}
    except OSError:
        return mad
    others = {draft.parent for draft in drafts.values() if draft.parent}.intersection(places.values())
    others -= {drafts[name].parent for name in meant}
    for draft in (draft for draft in drafts.values() if draft.parent in others):
        draft.entries.append(f"{draft.parent}/infiniband_mad/")
    return [entry for entry in mad if places[entry] not in others]


def _should_be_visible(host: Host, draft: _Draft) -> bool:
    return bool(host.stat(draft.entries[0])) or host.read(SHARED_NAMESPACES) == "Y"


def _read_nodes(host: Host, draft: _Draft) -> tuple[Node, ...]:
    # umad comes before issm.
    management = [
        _node(host, draft, MAD, e) for e in sorted(draft.management, key=lambda e: e[:4], reverse=True)
    ]
    if not draft.verbs:
        return tuple(management)
    return _node(host, draft, VERBS, draft.verbs), *management, *_own_nodes(host, draft)


def _node(host: Host, draft: _Draft, directory: str, entry: str) -> Node:
    place, remedy = f"{directory}/{entry}", udev_remedy(directory.rpartition("/")[2])
    # After a rebind, the same entry can be another device's.
    witness = f"{place}/ibdev", draft.parts.get(entry, draft.name)
    node = sysfs_node(host, f"{NODES}/{entry}", place, remedy, witness, directory == MAD, directory == VERBS)
    failure = draft.failures.get(entry)
    return node._replace(unreadable=unreadable(node.path, failure)) if failure else node


def _device(
    draft: _Draft, nodes: tuple[Node, ...], index: int | None, mellanox_index: int | None, elsewhere: bool
) -> Device:
    name, faults = draft.name, draft.faults
    unavailable = outside_cgroup(draft.label, nodes[0]) if draft.verbs and nodes else None
    if not draft.verbs:
        faults.append(BROKEN_DEVICE.finding(draft.label, "it has no verbs node", "modprobe ib_uverbs"))
    if elsewhere:
        remedy = f"select another, or move it: rdma dev set {name} netns NAMESPACE"
        unavailable = UNAVAILABLE.finding(draft.label, "it is in another network namespace", remedy)
    adapter = Adapter(
        draft.driver,
        draft.driver in MELLANOX_DRIVERS,
        draft.parent,
        tuple(draft.entries),
        tuple(draft.netdevs),
        has_verbs=bool(draft.verbs),
        scalable=draft.scalable,
        mellanox_index=mellanox_index,
        elsewhere=elsewhere,
    )
    return Device(
        "rdma",
        name,
        draft.bdf,
        draft.function,
        keys=draft.keys,
        nodes=nodes,
        index=index,
        faults=tuple(faults),
        unavailable=unavailable,
        doubt=draft.doubt,
        driver_link=f"{draft.function}/driver" if draft.bdf else "",
        facts=adapter,
    )


def _own_nodes(host: Host, draft: _Draft) -> list[Node]:
    if not (subsystem := OWN_NODE_CLASSES.get(draft.driver)):
        return []
    node = sysfs_node(
        host, f"/dev/{draft.name}", f"/sys/class/{subsystem}/{draft.name}", udev_remedy(subsystem)
    )
    return [node._replace(optional=True, extra=True)] if node.listed or node.unreadable else []


def _likely_driver(host: Host, name: str, function: str) -> str:
    """So that an adapter whose driver link has gone keeps its index."""
    if f"{name[:4]}_core" in MELLANOX_DRIVERS:
        return f"{name[:4]}_core"
    if function and host.read(f"{function}/vendor") == MELLANOX_VENDOR:
        return mellanox_driver(host.read(f"{function}/device"))
    return ""


def _visible(host: Host, name: str) -> _Draft:
    path = host.follow(f"{CLASS}/{name}")
    draft = _Draft(host, name, parent_of(path))
    try:
        if not path or not host.stat(path):
            draft.faults.append(in_flux(draft.label, f"{CLASS}/{name} has gone"))
    except OSError as error:
        draft.faults.append(unreadable(draft.label, error))
    return draft


def _add_entry(host: Host, drafts: dict[str, _Draft], directory: str, entry: str) -> bool:
    try:
        name = host.read(f"{directory}/{entry}/ibdev")
    except OSError:
        return False
    if name:
        if name not in drafts:
            drafts[name] = _Draft(host, name, parent_of(host.follow(f"{directory}/{entry}")))
        drafts[name].add(directory, entry)
    return bool(name)


def _add_nameless_entry(host: Host, drafts: dict[str, _Draft], directory: str, entry: str) -> None:
    """Where an entry sits says whose it may be, so the other devices keep their indices."""
    if not (parent := parent_of(host.follow(f"{directory}/{entry}"))):
        return
    failure = None
    try:
        host.read(f"{directory}/{entry}/ibdev")
    except OSError as error:
        failure = error
    if not failure and _add_entry(host, drafts, directory, entry):
        return
    siblings = [draft for draft in drafts.values() if draft.parent == parent]
    owners = [draft for draft in siblings if not draft.has(entry.rstrip("0123456789"))]
    if not owners:
        # A device has one uverbs entry, and a umad entry for each of its ports.
        owners = [drafts.setdefault(entry, _Draft(host, entry, parent))] if directory == VERBS else siblings
    for draft in owners:
        draft.add(directory, entry)
        if failure:
            draft.failures[entry] = failure
        else:
            draft.faults.append(in_flux(draft.label, f"{directory}/{entry} names no device"))


def _merge_sub_devices(drafts: dict[str, _Draft]) -> None:
    """A multi-plane adapter manages its ports through an SMI device, which never has verbs."""
    owners = {draft.parent: draft for draft in drafts.values() if draft.verbs and draft.bdf}
    for part in [draft for draft in drafts.values() if not draft.verbs and draft.parent in owners]:
        owners[part.parent].management += part.management
        owners[part.parent].parts |= dict.fromkeys(part.management, part.name)
        owners[part.parent].failures |= part.failures
        owners[part.parent].entries += part.entries
        del drafts[part.name]


def parent_of(entry: str) -> str:
    return entry.rsplit("/", 2)[0]
