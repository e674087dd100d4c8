"""VFIO groups, from whole PCI functions and from mediated devices."""

import fcntl
import struct
from pathlib import Path
from typing import NamedTuple

from ..lab.layout import MDEV_PARENT
from . import pci

MDEVS = Path("/sys/bus/mdev/devices")
VFIO_GROUP_GET_STATUS = 0x3B67
VFIO_GROUP_FLAGS_VIABLE = 1


class VfioDevice(NamedTuple):
    name: str
    """A BDF, or an mdev's UUID."""
    group: int

    @property
    def node(self) -> Path:
        return Path(f"/dev/vfio/{self.group}")

    def is_viable(self) -> bool:
        with self.node.open("r+b", buffering=0) as group:
            status = fcntl.ioctl(group, VFIO_GROUP_GET_STATUS, struct.pack("II", 8, 0))
        _size, flags = struct.unpack("II", status)
        return bool(flags & VFIO_GROUP_FLAGS_VIABLE)


def bind_vfio(bdf: str) -> VfioDevice:
    pci.load("vfio_pci", "vfio_iommu_type1")
    pci.bind(bdf, "vfio-pci")
    return _describe(pci.sysfs(bdf))


def add_mdev(uuid: str) -> VfioDevice:
    pci.load("vfio", "vfio_iommu_type1", "mdev", "mtty")
    # A type's name starts with that of its parent's driver or bus.
    (pci.sysfs(MDEV_PARENT) / "mdev_supported_types/pci-1/create").write_text(uuid)
    return _describe(MDEVS / uuid)


def remove_mdevs() -> None:
    for switch in list(MDEVS.glob("*/remove")):
        switch.write_text("1")


def _describe(device: Path) -> VfioDevice:
    return VfioDevice(device.name, int((device / "iommu_group").readlink().name))
