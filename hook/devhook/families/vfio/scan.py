"""Read the host's VFIO devices."""

from contextlib import suppress
from typing import NamedTuple

from devhook.errors import Finding
from devhook.families import covers
from devhook.families.vfio import NODES, PASSTHROUGH
from devhook.host import Host, pci
from devhook.host.nodes import misc_node, sysfs_node, udev_remedy
from devhook.model.checks import BROKEN_DEVICE, unreadable
from devhook.model.device import Device, Node, device_label, outside_cgroup
from devhook.model.grant import ACCELERATOR, Grant, Scan, Terms
from devhook.model.selection import normal_bdf

MDEVS, _DRIVERS = "/sys/bus/mdev/devices", "/sys/bus/pci/drivers"
_NVIDIA_VENDOR = "0x10de"
# Drivers that do no DMA of their own, and so may share a group with VFIO.
_HARMLESS_DRIVERS = ("", "pci-stub", "pcieport")


class Member(NamedTuple):
    """A device's `facts`: its place among functions and IOMMU groups."""

    function: str
    parent: str
    group: str
    siblings: tuple[str, ...]


class VgpuType(NamedTuple):
    id: str
    name: str
    free: int | None
    is_nvidia: bool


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
    if terms.may_inject and covers.is_shared(NODES, terms):
        extras = covers.read_extras(host, NODES, {n.path for d in devices for n in (*d.nodes, *shared)})
    # Policy may deny the GPU that a vGPU is on, by a name that only the GPU's own family knows.
    on_gpus = terms.deny and any(
        device.kind != PASSTHROUGH and device.bdf and pci.may_be_made_by(host, device.bdf, _NVIDIA_VENDOR)
        for device in devices
    )
    return Scan(tuple(devices), shared=tuple(shared), facts=extras, needs=(ACCELERATOR,) if on_gpus else ())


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
        foreign=outside_cgroup(label, nodes[0]) if nodes else None,
        driver_link="" if kind == "mdev" else f"{path}/driver",
        facts=Member(function, parent, group, tuple(siblings)),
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


def read_types(host: Host, grant: Grant) -> dict[str, VgpuType]:
    """Only people need these."""
    types = {}
    for device in grant.held if grant.terms.surveying else ():
        with suppress(OSError):
            if device.kind != PASSTHROUGH:
                found = _mdev_type(host, device) if device.kind == "mdev" else _vgpu_type(host, device)
                vendor = host.read(f"{device.facts.function}/vendor") if device.bdf else ""
                types[device.name] = VgpuType(*found, vendor == _NVIDIA_VENDOR)
    return types


def _mdev_type(host: Host, device: Device) -> tuple[str, str, int | None]:
    directory = host.follow(f"{device.path}/mdev_type")
    free = host.read(f"{directory}/available_instances")
    return (
        directory.rpartition("/")[2],
        host.read(f"{directory}/name"),
        int(free) if free.isdecimal() else None,
    )


def _vgpu_type(host: Host, device: Device) -> tuple[str, str, int | None]:
    """A function that has a type lists no others, so its name comes from those still free."""
    type_id, names = host.read(f"{device.path}/nvidia/current_vgpu_type"), []
    physical = f"{pci.DEVICES}/{device.facts.parent}"
    for entry in host.entries(physical):
        if entry.startswith("virtfn"):
            rows = host.read(f"{physical}/{entry}/nvidia/creatable_vgpu_types").splitlines()
            names += [
                row.partition(":")[2].strip() for row in rows if row.partition(":")[0].strip() == type_id
            ]
    return type_id, names[0] if names else "", len(names)
