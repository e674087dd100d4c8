"""Read the host's VFIO devices."""

from typing import NamedTuple

from devhook.families import covers
from devhook.families.vfio import NODES, PASSTHROUGH
from devhook.host import Host, pci
from devhook.host.nodes import misc_node, sysfs_node, udev_remedy
from devhook.model import narrowed
from devhook.model.caller import DEVHOOK
from devhook.model.checks import BROKEN_DEVICE, Finding, unreadable
from devhook.model.device import Device, Node, device_label, outside_cgroup
from devhook.model.grant import ACCELERATOR, Scan, Terms
from devhook.model.selection import normal_bdf

MDEVS, _DRIVERS = "/sys/bus/mdev/devices", "/sys/bus/pci/drivers"
NVIDIA_VENDOR = "0x10de"
# Drivers that do no DMA of their own, and so may share a group with VFIO.
_HARMLESS_DRIVERS = ("", "pci-stub", "pcieport")


class Member(NamedTuple):
    """A device's `facts`: its place among functions and IOMMU groups."""

    function: str
    parent: str
    group: str
    siblings: tuple[str, ...]


def member_of(device: Device) -> Member:
    return narrowed(device.facts, Member)


def read(host: Host, terms: Terms) -> Scan:
    devices = [_device(host, "mdev", uuid, host.follow(f"{MDEVS}/{uuid}")) for uuid in host.entries(MDEVS)]
    for driver in host.entries(_DRIVERS):
        if driver == "nvidia" or "vfio" in driver:
            for bdf in filter(normal_bdf, host.entries(f"{_DRIVERS}/{driver}")):
                path = host.follow(f"{pci.DEVICES}/{bdf}")
                devices += (
                    _vgpu(host, bdf, path) if driver == "nvidia" else [_device(host, PASSTHROUGH, bdf, path)]
                )
    shared = [misc_node(host, f"{NODES}/vfio", "vfio")]
    if any(len(device.nodes) > 1 for device in devices):
        shared += _if_present(misc_node(host, "/dev/iommu", "iommufd"))
    extras: covers.Extras = {}
    if terms.stance.giver == DEVHOOK and covers.is_shared(NODES, terms):
        extras = covers.read_extras(host, NODES, {n.path for d in devices for n in (*d.nodes, *shared)})
    # Policy may deny the GPU that a vGPU is on, by a name that only the GPU's own family knows.
    on_gpus = terms.deny and any(
        device.kind != PASSTHROUGH and device.bdf and pci.may_be_made_by(host, device.bdf, NVIDIA_VENDOR)
        for device in devices
    )
    numbered = {f"{NODES}/": "/sys/class/vfio", f"{NODES}/devices/vfio": "/sys/class/vfio-dev"}
    depends_on = (ACCELERATOR,) if on_gpus else ()
    return Scan(tuple(devices), shared=tuple(shared), facts=extras, numbered=numbered, depends_on=depends_on)


def _vgpu(host: Host, bdf: str, path: str) -> list[Device]:
    try:
        has_type = host.read(f"{path}/nvidia/current_vgpu_type") not in ("", "0")
    except OSError as error:
        device = _device(host, "vgpu", bdf, path)
        return [device._replace(faults=(unreadable(device.label, error), *device.faults))]
    return [_device(host, "vgpu", bdf, path)] if has_type else []


def _device(host: Host, kind: str, name: str, path: str) -> Device:
    bdf, function = pci.owner(path)
    label = device_label(name, bdf)
    physical = host.link_name(f"{function}/physfn") if bdf and kind != PASSTHROUGH else ""
    parent = path.rpartition("/")[0].rpartition("/")[2] if kind == "mdev" else physical
    group, siblings = "", []
    nodes: list[Node] = []
    faults: list[Finding] = []
    try:
        if group := host.link_name(f"{path}/iommu_group"):
            nodes.append(_group_node(host, group))
            members = f"/sys/kernel/iommu_groups/{group}/devices"
            siblings = [member for member in host.entries(members) if member != name]
            drivers = {sibling: host.link_name(f"{members}/{sibling}/driver") for sibling in siblings}
            faults += _unviable(label, group, drivers)
        else:
            remedy = "turn the IOMMU on (intel_iommu=on), and check that the device's VFIO driver is loaded"
            faults.append(BROKEN_DEVICE.finding(label, "it has no IOMMU group", remedy))
        for entry in host.entries(f"{path}/vfio-dev"):
            place, remedy = f"{path}/vfio-dev/{entry}", udev_remedy("vfio-dev")
            nodes += _if_present(sysfs_node(host, f"{NODES}/devices/{entry}", place, remedy))
    except OSError as error:
        faults.append(unreadable(label, error))
    if kind != "mdev":
        faults += pci.bound_driver(host, path, label)[1]
    return Device(
        kind,
        name,
        bdf,
        path,
        keys=tuple(dict.fromkeys(filter(None, (name, bdf, physical)))),
        nodes=tuple(nodes),
        faults=tuple(faults),
        unavailable=outside_cgroup(label, nodes[0]) if nodes else None,
        driver_link="" if kind == "mdev" else f"{path}/driver",
        facts=Member(function, parent, group, tuple(siblings)),
        by_name_only=True,
    )


def _group_node(host: Host, group: str) -> Node:
    name = f"noiommu-{group}" if host.readlink(f"/sys/class/vfio/noiommu-{group}") else group
    return sysfs_node(host, f"{NODES}/{name}", f"/sys/class/vfio/{name}", udev_remedy("vfio"), mapped=False)


def _unviable(label: str, group: str, drivers: dict[str, str]) -> list[Finding]:
    return [
        BROKEN_DEVICE.finding(
            label,
            f"IOMMU group {group} is not viable: its member {sibling} is bound to {driver}",
            f"bind {sibling} to vfio-pci too, or unbind it",
        )
        for sibling, driver in drivers.items()
        if driver not in _HARMLESS_DRIVERS and "vfio" not in driver
    ]


def _if_present(node: Node) -> list[Node]:
    """iommufd is a second way to the same device, which sysfs may list on kernels that lack it."""
    return [node._replace(optional=True)] if node.unreadable or (node.listed and not node.absent) else []
