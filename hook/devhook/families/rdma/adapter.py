"""What is known of an adapter and of its host, and what each driver needs for its device to be whole."""

from typing import NamedTuple

from devhook.families.covers import Extras
from devhook.model import narrowed
from devhook.model.device import Device
from devhook.model.grant import Scan

CLASS, VERBS, MAD = "/sys/class/infiniband", "/sys/class/infiniband_verbs", "/sys/class/infiniband_mad"
MELLANOX_VENDOR = "0x15b3"
MELLANOX_DRIVERS = ("mlx4_core", "mlx5_core")
# EFA has no connection manager and no GUID: libfabric addresses it in its own way.
SELF_ADDRESSING_DRIVERS = ("efa",)
# PSM2 opens a node of the driver's own, which has the RDMA device's name. This is its class in sysfs.
OWN_NODE_CLASSES = {"hfi1": "hfi1_user"}


class Adapter(NamedTuple):
    """A device's `facts`. An idle function has only the first two."""

    driver: str
    mellanox: bool
    # The directory that has its entries: its PCI function's, a scalable function's, or the virtual one.
    parent: str = ""
    # Its entries in sysfs, each in a directory named like the class. The first is the device's own.
    entries: tuple[str, ...] = ()
    netdevs: tuple[str, ...] = ()
    # If so, that is the device's first node, unless no request could mean it and its nodes were not read.
    has_verbs: bool = False
    scalable: bool = False
    mellanox_index: int | None = None
    # In another network namespace.
    elsewhere: bool = False


class RdmaHost(NamedTuple):
    """A scan's `facts`."""

    # Every device's umad and issm entries.
    mad_entries: frozenset[str]
    # What else /dev/infiniband has, where the container shares that directory.
    extras: Extras


def adapter_of(device: Device) -> Adapter:
    return narrowed(device.facts, Adapter)


def host_of(scan: Scan) -> RdmaHost:
    return narrowed(scan.facts, RdmaHost)


def mellanox_driver(model: str) -> str:
    return "mlx4_core" if model in ("0x1003", "0x1004", "0x1007") else "mlx5_core"
