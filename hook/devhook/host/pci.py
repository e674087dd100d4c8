"""PCI functions, and where they sit."""

from collections.abc import Container
from typing import NamedTuple

from devhook.host import Host
from devhook.model.checks import BROKEN_DEVICE, UNAVAILABLE, Finding, in_flux, unreadable
from devhook.model.device import Device
from devhook.model.selection import normal_bdf

DEVICES = "/sys/bus/pci/devices"


class Function(NamedTuple):
    bdf: str
    pci_class: str
    path: str
    vendor: str
    model: str
    driver: str
    virtual: bool

    def unused(self, kind: str, module: str) -> Device:
        """This function as a device that its usual driver has not taken."""
        device = Device(kind, self.bdf, self.bdf, self.path, (self.bdf,))
        if self.driver:
            remedy = f"select another, or bind it to {module}"
            return device._replace(
                unavailable=UNAVAILABLE.finding(self.bdf, f"it is bound to {self.driver}", remedy)
            )
        said = self.bdf, "it has no driver", f"modprobe {module}; dmesg | grep {self.bdf}"
        if self.virtual:
            return device._replace(unavailable=UNAVAILABLE.finding(*said))
        return device._replace(faults=(BROKEN_DEVICE.finding(*said),))


def functions(
    host: Host, classes: tuple[str, ...], known: Container[str], kind: str
) -> tuple[list[Function], list[Device]]:
    """The other functions of these classes, and as broken devices those that cannot be told from one."""
    found, unread = [], []
    for bdf in host.entries(DEVICES):
        try:
            if bdf not in known and (pci_class := host.read(f"{DEVICES}/{bdf}/class")).startswith(classes):
                path = host.follow(f"{DEVICES}/{bdf}")
                vendor, model = host.read(f"{path}/vendor"), host.read(f"{path}/device")
                driver, virtual = host.link_name(f"{path}/driver"), bool(host.readlink(f"{path}/physfn"))
                found.append(Function(bdf, pci_class, path, vendor, model, driver, virtual))
        except OSError as error:
            unread.append(
                Device(kind, bdf, bdf, f"{DEVICES}/{bdf}", (bdf,), faults=(unreadable(bdf, error),))
            )
    return found, unread


def may_be_made_by(host: Host, bdf: str, vendor: str) -> bool:
    try:
        return host.read(f"{DEVICES}/{bdf}/vendor") == vendor
    except OSError:
        return True


def bound_driver(host: Host, function: str, label: str) -> tuple[str, tuple[Finding, ...]]:
    """The name of the driver of a function that must have one, or else what is wrong."""
    try:
        if driver := host.link_name(f"{function}/driver"):
            return driver, ()
    except OSError as error:
        return "", (unreadable(label, error),)
    return "", (in_flux(label, "it has lost its driver"),)


def owner(path: str) -> tuple[str, str]:
    """The BDF and directory of the innermost PCI function on a sysfs path."""
    while path:
        above, _, name = path.rpartition("/")
        # The kernel's own names need no closer look.
        if name[-2:-1] == "." and name[-5:-4] == name[-8:-7] == ":":
            return name, path
        path = above
    return "", ""


def card(bdf: str) -> str:
    """What the functions of one card have in common."""
    return bdf.rpartition(".")[0]


def branch(path: str) -> list[str]:
    """The root bus and each bridge and function on a sysfs path, from the top."""
    return [part for part in path.split("/") if normal_bdf(part) or (part.startswith("pci") and ":" in part)]


def numa_node(host: Host, bdf: str) -> int | None:
    text = host.read(f"{DEVICES}/{bdf}/numa_node") if bdf else ""
    return int(text) if text.isdecimal() else None


def is_listed(host: Host, bdf: str) -> bool:
    return bool(host.stat(f"{DEVICES}/{bdf}"))


def model(host: Host, function: str) -> str:
    """Returns its vendor, device and class, as in 15b3:101b:020700, or "" once it has gone."""
    ids = [host.read(f"{function}/{name}").removeprefix("0x") for name in ("vendor", "device", "class")]
    return ":".join(ids) if all(ids) else ""


def bus_order(bdf: str) -> tuple[int, str]:
    return len(bdf), bdf
