"""Mediated devices, vGPUs on virtual functions, and whole functions bound to VFIO."""

from __future__ import annotations

from devhook.errors import Problem, unreadable
from devhook.inventory import pci
from devhook.inventory.model import Device, Node, misc_node, sysfs_node, udev_remedy
from devhook.request import normal_bdf

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devhook.host import Host
    from devhook.schemas import Json

NODES = "/dev/vfio"
_MDEVS, _DRIVERS = "/sys/bus/mdev/devices", "/sys/bus/pci/drivers"
# Drivers that do no DMA of their own, and so may share a group with VFIO.
_HARMLESS_DRIVERS = ("", "pci-stub", "pcieport")


class VfioDevice(Device):
    """Of kind "mdev", "vgpu" (on a virtual function) or "vfio" (a whole function)."""

    def __init__(self, host: Host, kind: str, name: str, path: str) -> None:
        bdf, self.function = pci.owner(path)
        super().__init__(kind, name, bdf, path)
        physical = host.link_name(f"{self.function}/physfn") if bdf and kind != "vfio" else ""
        self.parent = path.rpartition("/")[0].rpartition("/")[2] if kind == "mdev" else physical
        if physical:
            self.keys.append(physical)
        self.group = ""
        self.siblings: list[str] = []
        try:
            self._add_nodes(host)
        except OSError as error:
            self.faults.append(unreadable(self.label, error))
        if kind != "mdev":
            self.note_driver(host)

    def _add_nodes(self, host: Host) -> None:
        path = self.path
        self.group = host.link_name(f"{path}/iommu_group")
        if self.group:
            self._add_group(host)
        else:
            remedy = "turn the IOMMU on (intel_iommu=on), and check that the device's VFIO driver is loaded"
            self.faults.append(Problem(self.label, "it has no IOMMU group", remedy))
        for entry in host.entries(f"{path}/vfio-dev"):
            node = sysfs_node(
                host, f"{NODES}/devices/{entry}", f"{path}/vfio-dev/{entry}", udev_remedy("vfio-dev")
            )
            self.nodes += _if_present(node)
        self.note_cgroup()

    def _add_group(self, host: Host) -> None:
        name = self.group
        if host.readlink(f"/sys/class/vfio/noiommu-{name}"):
            name = f"noiommu-{name}"
        self.nodes.append(sysfs_node(host, f"{NODES}/{name}", f"/sys/class/vfio/{name}", udev_remedy("vfio")))
        members = f"/sys/kernel/iommu_groups/{self.group}/devices"
        self.siblings = [member for member in host.entries(members) if member != self.name]
        for sibling in self.siblings:
            driver = host.link_name(f"{members}/{sibling}/driver")
            if driver not in _HARMLESS_DRIVERS and "vfio" not in driver:
                text = f"IOMMU group {self.group} is not viable: its member {sibling} is bound to {driver}"
                self.faults.append(Problem(self.label, text, f"bind {sibling} to vfio-pci too, or unbind it"))

    def details(self, host: Host) -> Json:
        facts: Json = {"group": int(self.group) if self.group.isdecimal() else None}
        if self.kind == "vfio":
            return facts
        type_id, type_name, free = self._mdev_type(host) if self.kind == "mdev" else self._vgpu_type(host)
        resource = variable = None
        # KubeVirt falls back to an mdev's type id. A full GPU's functions do not tell their type's name.
        name = type_name or (type_id if self.kind == "mdev" else "")
        if name and self.bdf and host.read(f"{self.function}/vendor") == pci.NVIDIA_VENDOR:
            resource = "nvidia.com/" + "_".join(name.split())
            prefix = "MDEV_PCI_RESOURCE_" if self.kind == "mdev" else "PCI_RESOURCE_"
            variable = prefix + resource.upper().replace("/", "_").replace(".", "_")
        kubevirt = {"kubevirt_resource": resource, "kubevirt_variable": variable}
        return {
            "type_id": type_id,
            "type_name": type_name,
            "parent": self.parent,
            "free": free,
            **facts,
            **kubevirt,
        }

    def _mdev_type(self, host: Host) -> tuple[str, str, int | None]:
        directory = host.follow(f"{self.path}/mdev_type")
        free = host.read(f"{directory}/available_instances")
        return (
            directory.rpartition("/")[2],
            host.read(f"{directory}/name"),
            int(free) if free.isdecimal() else None,
        )

    def _vgpu_type(self, host: Host) -> tuple[str, str, int | None]:
        """A function that has a type lists no others, so its name comes from those still free."""
        type_id, names = host.read(f"{self.path}/nvidia/current_vgpu_type"), []
        physical = f"{pci.DEVICES}/{self.parent}"
        for entry in host.entries(physical):
            if entry.startswith("virtfn"):
                rows = host.read(f"{physical}/{entry}/nvidia/creatable_vgpu_types").splitlines()
                names += [
                    row.partition(":")[2].strip() for row in rows if row.partition(":")[0].strip() == type_id
                ]
        return type_id, names[0] if names else "", len(names)


def scan(host: Host) -> list[VfioDevice]:
    devices = [
        VfioDevice(host, "mdev", uuid, host.follow(f"{_MDEVS}/{uuid}")) for uuid in host.entries(_MDEVS)
    ]
    for driver in host.entries(_DRIVERS):
        if driver == "nvidia" or "vfio" in driver:
            for bdf in filter(normal_bdf, host.entries(f"{_DRIVERS}/{driver}")):
                path = host.follow(f"{pci.DEVICES}/{bdf}")
                if driver != "nvidia":
                    devices.append(VfioDevice(host, "vfio", bdf, path))
                else:
                    devices += _vgpu(host, bdf, path)
    return devices


def _vgpu(host: Host, bdf: str, path: str) -> list[VfioDevice]:
    try:
        has_type = host.read(f"{path}/nvidia/current_vgpu_type") not in ("", "0")
    except OSError as error:
        device = VfioDevice(host, "vgpu", bdf, path)
        device.faults.insert(0, unreadable(device.label, error))
        return [device]
    return [VfioDevice(host, "vgpu", bdf, path)] if has_type else []


def control_nodes(host: Host, devices: list[Device]) -> list[Node]:
    nodes = [misc_node(host, f"{NODES}/vfio", "vfio")]
    if any(len(device.nodes) > 1 for device in devices):
        nodes += _if_present(misc_node(host, "/dev/iommu", "iommufd"))
    return nodes


def _if_present(node: Node) -> list[Node]:
    """iommufd is a second way to the same device, which sysfs may list on kernels that lack it."""
    node.optional = True
    return [] if not node.error and (node.absent or not node.listed) else [node]
