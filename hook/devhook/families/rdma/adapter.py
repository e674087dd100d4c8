"""What is known of an adapter and of its host, and what each driver needs for its device to be whole."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from devhook.errors import Finding
from devhook.model.device import Device

CLASS, VERBS, MAD = "/sys/class/infiniband", "/sys/class/infiniband_verbs", "/sys/class/infiniband_mad"
MELLANOX_VENDOR = "0x15b3"
MELLANOX_DRIVERS = ("mlx4_core", "mlx5_core")
# EFA has no connection manager and no GUID: libfabric addresses it in its own way.
SELF_ADDRESSING_DRIVERS = ("efa",)
# PSM2 opens a node of the driver's own, which has the RDMA device's name. This is its class in sysfs.
OWN_NODE_CLASSES = {"hfi1": "hfi1_user"}


class Port(NamedTuple):
    number: str
    # Empty where it was not read, since each state is a question to the firmware.
    state: str
    link_layer: str
    gbps: float = 0

    @property
    def active(self) -> bool:
        return self.state == "ACTIVE"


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
    # It leads to the machine's NVSwitches, and not to the network.
    manages_nvlink: bool = False
    # None where the choice does not depend on them.
    ports: tuple[Port, ...] | None = None
    # Why that failed.
    unread_ports: Finding | None = None
    virtual: bool = False


class RdmaHost(NamedTuple):
    """A scan's `facts`."""

    # Every device's umad and issm entries.
    mad_entries: frozenset[str]
    # What else /dev/infiniband has, where the container shares that directory.
    extras: Mapping[str, Any]
    topology: Mapping[str, tuple[list[str], int | None]]
    # For `doctor`: the Mellanox RDMA modules that idle functions need, and that are not loaded.
    unloaded_modules: tuple[str, ...] = ()
    # The names of a step's adapters, if Slurm has parted them among its tasks; or why that is not known.
    bound_to_tasks: frozenset[str] = frozenset()
    about_step: tuple[Finding, ...] = ()


def adapter_of(device: Device) -> Adapter:
    adapter: Adapter = device.facts
    return adapter


def mellanox_driver(model: str) -> str:
    return "mlx4_core" if model in ("0x1003", "0x1004", "0x1007") else "mlx5_core"
