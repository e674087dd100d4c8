"""Which adapters a request means, which of their nodes it gets, and what may go on showing."""

import errno
from collections.abc import Sequence

from devhook.errors import WARN, Finding
from devhook.families.covers import cover_directory
from devhook.families.defaults import Catalog, merged, select, shortfall
from devhook.families.rdma import MELLANOX_VARIABLE, NODES, RDMA, RDMA_VARIABLE
from devhook.families.rdma.adapter import SELF_ADDRESSING_DRIVERS, adapter_of
from devhook.model.checks import SET_UP
from devhook.model.device import Device, Node
from devhook.model.grant import INJECT, VERIFY, Choice, Covers, Edits, Grant, Peers, Scan, Terms
from devhook.model.selection import Selection

_MANAGEMENT = ("umad", "issm")


def choose(scan: Scan, terms: Terms, peers: Peers) -> Choice:
    brought = [Selection(RDMA_VARIABLE, "all", all=True)] if peers.all_brought else []
    return merged([_choose(selection, scan, terms, peers) for selection in (*terms.selections, *brought)])


def _choose(selection: Selection, scan: Scan, terms: Terms, peers: Peers) -> Choice:
    if selection.is_default and selection.auto and not (peers.anchors or selection.all):
        selection = selection._replace(auto=False, none=not selection.named)
    catalog = _catalog(scan, mellanox_only=selection.variable == MELLANOX_VARIABLE)
    choice = select(selection, catalog, terms, INJECT if terms.may_inject else VERIFY)
    if choice.mode == VERIFY:
        return choice
    implied = [device for device in choice.implied if not adapter_of(device).manages_nvlink]
    findings = [*choice.findings, *scan.facts.about_step]
    if selection.auto and not selection.all:
        from devhook.families.rdma.auto import nearest_adapters

        excluded = catalog.find(selection.excluded)
        pool = [d for d in catalog.members if d not in excluded and not adapter_of(d).manages_nvlink]
        implied, said = nearest_adapters(selection, pool, scan, terms, peers)
        findings += said
    if selection.all or selection.auto:
        # A card that has left the bus may have been the nearest, or may not.
        findings += missing_adapters(scan, terms, selection.variable, "" if selection.all else WARN)
    return choice._replace(implied=tuple(implied), findings=tuple(findings))


def _catalog(scan: Scan, mellanox_only: bool) -> Catalog:
    if not mellanox_only:
        return Catalog(scan.devices, scan.idle)
    numbered = ((adapter_of(device).mellanox_index, device) for device in scan.devices)
    indices = {index: device for index, device in numbered if index is not None}
    catalog = Catalog(scan.devices, [device for device in scan.idle if adapter_of(device).mellanox], indices)
    catalog.members = [device for device in catalog.members if adapter_of(device).mellanox]
    return catalog


def missing_adapters(scan: Scan, terms: Terms, variable: str, level: str = "") -> tuple[Finding, ...]:
    adapters = [adapter for device in scan.devices if (adapter := adapter_of(device)).has_verbs]
    if variable == MELLANOX_VARIABLE:
        return shortfall(terms, "mellanox", sum(a.mellanox for a in adapters), "Mellanox adapters", level)
    return shortfall(terms, "rdma", len(adapters), "RDMA devices", level)


def needs(device: Device, scan: Scan, terms: Terms) -> Edits:
    label, nodes, findings = device.label, list(device.nodes), []
    for role in _MANAGEMENT:
        if terms.settings[role] == "auto" or not device.nodes:
            continue
        listed = [node for node in nodes if node.name.startswith(role)]
        if terms.settings[role] == "never":
            nodes = [node for node in nodes if node not in listed]
        elif listed:
            nodes = [node._replace(optional=False) if node in listed else node for node in nodes]
        else:
            remedy = f'modprobe ib_umad, or set rdma.{role} = "auto" in {terms.policy_name}'
            findings.append(
                SET_UP.finding(label, f"policy requires {role}, and the kernel lists none", remedy)
            )
    return Edits(tuple([(label, node) for node in nodes]), findings=tuple(findings))


def barred_nodes(device: Device, terms: Terms) -> list[Node]:
    roles = tuple(role for role in _MANAGEMENT if terms.settings[role] == "never")
    return [node for node in device.nodes if node.name.startswith(roles)]


def shared_needs(devices: Sequence[Device], scan: Scan, terms: Terms) -> Edits:
    (manager,), devices = scan.shared, [device for device in devices if device.nodes]
    if all(adapter_of(device).driver in SELF_ADDRESSING_DRIVERS for device in devices):
        target = terms.target
        if manager.fault or not devices or (target.by_cdi and manager.path not in target.given.paths):
            return Edits()
        manager = manager._replace(optional=True)  # Some libraries look for it all the same.
    return Edits(((RDMA.every_device, manager),))


def staying(grant: Grant) -> list[Device]:
    """Adapters that were not chosen, and are usable anyway, and are not the request's to take away."""
    given = grant.terms.target.given
    if not (given.paths or given.whole_dev):
        return []
    chosen, scope = set(grant.choice.devices), set(grant.choice.scope)

    def stays(device: Device) -> bool:
        verbs = device.nodes[0]
        opens = device not in scope and given.reaches(verbs) and verbs.denial != errno.EACCES
        return opens or given.holds(verbs)

    others = (device for device in grant.scan.devices if device.nodes and device not in chosen)
    return [d for d in others if adapter_of(d).has_verbs and not adapter_of(d).elsewhere and stays(d)]


def covers(grant: Grant) -> tuple[Covers, tuple[str, ...]]:
    scan, others = grant.scan, staying(grant)
    every_node = (node for group in (scan.shared, *(d.nodes for d in scan.devices)) for node in group)
    kept = [node for device in others for node in (*device.nodes, *scan.shared)]
    # libibverbs lists by netlink, and drops only the adapters whose node is absent. A pod that asks for any
    # and has none keeps the nodes, for its refusal to name.
    in_vain = not grant.held and any(each.all or each.auto for each in grant.choice.selections)
    narrows = grant.choice.mode == INJECT or (grant.terms.hides and not in_vain)
    covered = cover_directory(grant, NODES, every_node, kept, scan.facts.extras) if narrows else {}
    if not (grant.terms.settings["hide_sysfs"] or grant.terms.hides):
        return covered, ()
    shown = {*others, *set(grant.held).intersection(grant.choice.devices)}
    hidden = tuple(device.name for device in scan.devices if device not in shown)
    return covered | (_sysfs_covers(scan.devices, shown) if hidden else {}), hidden


def _sysfs_covers(adapters: Sequence[Device], shown: set[Device]) -> Covers:
    """Each class directory, and each directory under /sys/devices, that lists a hidden adapter."""
    keep: Covers = {}
    covered: set[str] = set()
    for device in adapters:
        is_shown = device in shown
        for entry in adapter_of(device).entries:
            directory, _, name = entry.rpartition("/")
            for listing in (directory, f"/sys/class/{directory.rpartition('/')[2]}"):
                names = keep.setdefault(listing, {"abi_version"})
                if is_shown:
                    names.add(name)
                else:
                    covered.add(listing)
    return {directory: keep[directory] for directory in sorted(covered)}
