"""Which adapters a request means, which of their nodes it gets, and what may go on showing."""

import errno
from collections.abc import Sequence

from devhook.families.catalog import Catalog
from devhook.families.covers import cover_directory
from devhook.families.interface import whole_devices
from devhook.families.rdma import MELLANOX_VARIABLE, NODES, RDMA
from devhook.families.rdma.adapter import CLASS, MAD, SELF_ADDRESSING_DRIVERS, VERBS, adapter_of, host_of
from devhook.model.checks import PARTIAL, SET_UP
from devhook.model.device import Device
from devhook.model.grant import Covers, Edits, Grant, Peers, Scan, Terms
from devhook.model.selection import Selection

MANAGEMENT = ("umad", "issm")


def catalog(scan: Scan, selection: Selection, peers: Peers) -> Catalog:
    if selection.variable != MELLANOX_VARIABLE:
        return Catalog(scan.devices, scan.idle)
    numbered = ((adapter_of(device).mellanox_index, device) for device in scan.devices)
    indices = {index: device for index, device in numbered if index is not None}
    found = Catalog(scan.devices, [device for device in scan.idle if adapter_of(device).mellanox], indices)
    found.members = [device for device in found.members if adapter_of(device).mellanox]
    return found


def needs(devices: Sequence[Device], scan: Scan, terms: Terms) -> Edits:
    (manager,), devices, findings = scan.shared, [device for device in devices if device.nodes], []
    for role in (role for role in MANAGEMENT if terms.settings[role] != "auto"):
        is_required = terms.settings[role] == "required"
        remedy = f'modprobe ib_umad, or set rdma.{role} = "auto" in {terms.policy_name}'
        findings += [
            device.finding(
                SET_UP.meaning(PARTIAL), f"policy requires {role}, and the kernel lists none", remedy
            )
            for device in devices
            if is_required and not any(node.name.startswith(role) for node in device.nodes)
        ]
        devices = [_with_role(device, role, is_required) for device in devices]
    if all(adapter_of(device).driver in SELF_ADDRESSING_DRIVERS for device in devices):
        # Some libraries look for it all the same.
        is_there = not manager.fault and (manager.path in terms.spec.given.paths or not terms.caller.by_cdi)
        scan = scan._replace(shared=(manager._replace(optional=True),) * is_there)
    return whole_devices(devices, scan, RDMA.every_device) + Edits(findings=tuple(findings))


def _with_role(device: Device, role: str, is_required: bool) -> Device:
    """Returns the device with its umad or issm nodes required, or else without them."""
    nodes = (n._replace(optional=False) if n.name.startswith(role) else n for n in device.nodes)
    return device._replace(
        nodes=tuple(node for node in nodes if is_required or not node.name.startswith(role))
    )


def _staying(grant: Grant) -> list[Device]:
    """Returns the adapters that were not chosen, are usable, and are not the request's to take away."""
    given = grant.terms.spec.given
    if not (given.paths or given.whole_dev):
        return []
    chosen, scope = set(grant.choice.devices), set(grant.choice.scope)

    def stays(device: Device) -> bool:
        verbs = device.nodes[0]
        opens = device not in scope and given.reaches(verbs) and verbs.denial != errno.EACCES
        return opens or given.holds(verbs)

    others = (device for device in grant.scan.devices if device.nodes and device not in chosen)
    return [d for d in others if adapter_of(d).has_verbs and not adapter_of(d).elsewhere and stays(d)]


def covers(grant: Grant) -> Edits:
    scan, terms, others = grant.scan, grant.terms, _staying(grant)
    every_node = (node for group in (scan.shared, *(d.nodes for d in scan.devices)) for node in group)
    kept = [node for device in others for node in (*device.nodes, *scan.shared)]
    # libibverbs lists by netlink, and drops only the adapters whose node is absent. A container that another
    # tool has left with none of what it asks for keeps the nodes, for its refusal to name.
    narrows = terms.stance.gives or bool(grant.held) or not terms.takes_any
    covered = cover_directory(grant, NODES, every_node, kept, host_of(scan).extras) if narrows else {}
    if not (terms.settings["hide_sysfs"] or terms.hides):
        return Edits(covers=covered)
    shown = {*others, *set(grant.held).intersection(grant.choice.devices)}
    hidden = tuple(device.name for device in scan.devices if device not in shown)
    return Edits(covers=covered | (_sysfs_covers(scan.devices, shown) if hidden else {}), hidden=hidden)


def _sysfs_covers(adapters: Sequence[Device], shown: set[Device]) -> Covers:
    """Covers each class directory, and each directory under /sys/devices, that lists a hidden adapter."""
    keep: Covers = {}
    covered: set[str] = set()
    for device in adapters:
        is_shown = device in shown
        for entry in adapter_of(device).entries:
            directory, _, name = entry.rpartition("/")
            listing = f"/sys/class/{directory.rpartition('/')[2]}"
            if is_shown:
                keep.setdefault(directory, set()).add(name)
                keep.setdefault(listing, set()).add(name)
            else:
                covered.update((directory, listing))
    for listing in (CLASS, VERBS, MAD):
        keep.setdefault(listing, set()).add("abi_version")
    return {directory: keep.get(directory) or set() for directory in sorted(covered)}
