"""RDMA devices: stand-in adapters on PCI functions, and Soft-RoCE, which has a data path."""

import time
from ipaddress import IPv6Address
from pathlib import Path
from typing import NamedTuple

from ..lab.layout import HCA_FUNCTIONS
from ..lab.tools import LabError, run
from . import pci

CORE_MODULES = ("ib_uverbs", "ib_umad", "rdma_ucm")


class Hca(NamedTuple):
    bdf: str
    name: str
    uverbs: Path
    umads: list[Path]
    issms: list[Path]


class Rxe(NamedTuple):
    name: str
    netdev: str
    address: str
    gid_index: int
    uverbs: Path
    umads: list[Path]
    issms: list[Path]


class StandinHcas:
    """The kernel hands out the lowest free numbers, so the order of binding decides them."""

    def bind(self, bdf: str, ports: int = 1) -> Hca:
        if bdf not in HCA_FUNCTIONS:
            raise LabError(f"{bdf} is not one of the spare functions {HCA_FUNCTIONS}")
        pci.load(*CORE_MODULES, "standin_hca")
        Path("/sys/module/standin_hca/parameters/ports").write_text(str(ports))
        pci.bind(bdf, "standin_hca")
        (device,) = (pci.sysfs(bdf) / "infiniband").iterdir()
        return Hca(bdf, device.name, *_nodes(device.name))

    def unbind(self, bdf: str) -> None:
        pci.unbind(bdf)

    def unbind_all(self) -> None:
        for bdf in HCA_FUNCTIONS:
            self.unbind(bdf)


def add_rxe(name: str, netdev: str, address: str) -> Rxe:
    # rxe asks for crc32 by its algorithm's name, so depmod does not know of the dependency.
    pci.load(*CORE_MODULES, "crc32_generic", "rdma_rxe", "dummy")
    steps = [
        f"link add {netdev} type dummy",
        f"address add {address}/24 dev {netdev}",
        f"link set {netdev} up",
    ]
    run("ip", "-batch", "-", stdin="\n".join(steps))
    run("rdma", "link", "add", name, "type", "rxe", "netdev", netdev)
    return Rxe(name, netdev, address, _gid_index(name, address), *_nodes(name))


def remove_rxe(name: str, netdev: str) -> None:
    # Deleting the netdev alone would remove the device too, but only some time later.
    if Path("/sys/class/infiniband", name).exists():
        run("rdma", "link", "delete", name)
    if Path("/sys/class/net", netdev).exists():
        run("ip", "link", "delete", netdev)


def set_netns_mode(mode: str) -> None:
    """Switch to "exclusive" or "shared". No other network namespace may exist."""
    # The kernel frees a namespace some time after its last process is gone.
    deadline = time.monotonic() + 20
    while True:
        try:
            run("rdma", "system", "set", "netns", mode)
            return
        except LabError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def _gid_index(name: str, address: str) -> int:
    wanted = IPv6Address(f"::ffff:{address}")
    for entry in Path("/sys/class/infiniband", name, "ports/1/gids").iterdir():
        if IPv6Address(entry.read_text().strip()) == wanted:
            return int(entry.name)
    raise LabError(f"{name} has no GID for {address}")


def _nodes(name: str) -> tuple[Path, list[Path], list[Path]]:
    def owned(pattern: str) -> list[Path]:
        entries = [e for e in Path("/sys/class").glob(pattern) if (e / "ibdev").read_text().strip() == name]
        if len(entries) > 1:
            entries.sort(key=lambda entry: int((entry / "port").read_text()))
        return [Path("/dev/infiniband", entry.name) for entry in entries]

    (uverbs,) = owned("infiniband_verbs/uverbs*")
    return uverbs, owned("infiniband_mad/umad*"), owned("infiniband_mad/issm*")
