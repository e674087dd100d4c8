"""Network functions that could have an RDMA device, and have none."""

from collections.abc import Sequence

from devhook.families.rdma.adapter import (
    MELLANOX_DRIVERS,
    MELLANOX_VENDOR,
    Adapter,
    adapter_of,
    mellanox_driver,
)
from devhook.host import Host, pci
from devhook.model.checks import BROKEN_DEVICE, UNAVAILABLE, unreadable
from devhook.model.device import Device

_INFINIBAND_CLASSES = ("0x0207", "0x0c06")


def read_idle(host: Host, adapters: Sequence[Device]) -> list[Device]:
    in_use = {device.bdf: device for device in adapters if device.bdf and not adapter_of(device).scalable}
    functions, unread = pci.functions(host, ("0x02", "0x0c06"), in_use, "rdma")
    idle = []
    for function in functions:
        try:
            if module := _driver_for(function) or _twins_driver(host, function, list(in_use.values())):
                idle.append(_idle(function, module))
        except OSError as error:
            unread.append(function.unused("rdma", "")._replace(faults=(unreadable(function.bdf, error),)))
    return idle + [
        d._replace(facts=Adapter("", pci.may_be_made_by(host, d.bdf, MELLANOX_VENDOR))) for d in unread
    ]


def _driver_for(function: pci.Function) -> str:
    if function.vendor == MELLANOX_VENDOR:
        return mellanox_driver(function.model)
    if function.vendor == "0x1d0f" and function.model.startswith("0xefa"):
        return "efa"
    return (function.driver or "its-driver") if function.pci_class.startswith(_INFINIBAND_CLASSES) else ""


def _twins_driver(host: Host, function: pci.Function, adapters: list[Device]) -> str:
    """An ordinary NIC's missing driver is no business of ours, unless one just like it does RDMA."""
    for device in () if function.driver else adapters:
        adapter = adapter_of(device)
        if not adapter.mellanox:
            identity = host.read(f"{device.path}/vendor"), host.read(f"{device.path}/device")
            if identity == (function.vendor, function.model):
                return adapter.driver
    return ""


def _idle(function: pci.Function, module: str) -> Device:
    device = function.unused("rdma", module)._replace(
        facts=Adapter(function.driver, module in MELLANOX_DRIVERS)
    )
    if function.driver != module:
        return device
    load = f"modprobe {module[:4]}_ib" if module in MELLANOX_DRIVERS else f"modprobe {module}"
    # An Ethernet NIC is of use without RDMA. These are not.
    if module == "efa" or (function.pci_class.startswith(_INFINIBAND_CLASSES) and not function.virtual):
        fault = BROKEN_DEVICE.finding(
            function.bdf, "it has no RDMA device", f"{load}; dmesg | grep {function.bdf}"
        )
        return device._replace(unavailable=None, faults=(fault,))
    text = "it has no RDMA device: RDMA is off, or it is the second function of a bond"
    return device._replace(
        unavailable=UNAVAILABLE.finding(function.bdf, text, f"select the bond's RDMA device, or {load}")
    )
