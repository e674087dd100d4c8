"""PCI functions, and where they sit."""

from __future__ import annotations

from devhook.errors import Problem, unreadable
from devhook.inventory.model import Device
from devhook.request import normal_bdf

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devhook.host import Host

DEVICES = "/sys/bus/pci/devices"
MELLANOX_VENDOR, NVIDIA_VENDOR = "0x15b3", "0x10de"


class Function:
    def __init__(self, host: Host, bdf: str, pci_class: str) -> None:
        self.bdf = bdf
        self.pci_class = pci_class
        self.path = host.follow(f"{DEVICES}/{bdf}")
        self.vendor = host.read(f"{self.path}/vendor")
        self.model = host.read(f"{self.path}/device")
        self.driver = host.link_name(f"{self.path}/driver")
        self.virtual = bool(host.readlink(f"{self.path}/physfn"))

    def unused(self, kind: str, module: str) -> Device:
        """This function as a device that its usual driver has not taken."""
        device = Device(kind, self.bdf, self.bdf, self.path)
        if self.driver:
            remedy = f"select another, or bind it to {module}"
            device.foreign = Problem(self.bdf, f"it is bound to {self.driver}", remedy)
            return device
        problem = Problem(self.bdf, "it has no driver", f"modprobe {module}; dmesg | grep {self.bdf}")
        if self.virtual:
            device.foreign = problem
        else:
            device.faults.append(problem)
        return device


def functions(
    host: Host, classes: tuple[str, ...], known: set[str], kind: str, vendor: str = ""
) -> tuple[list[Function], list[Device]]:
    """The other functions of these classes, and as broken devices those that cannot be told from one."""
    found, unread = [], []
    for bdf in host.entries(DEVICES):
        try:
            if bdf not in known and (pci_class := host.read(f"{DEVICES}/{bdf}/class")).startswith(classes):
                found.append(Function(host, bdf, pci_class))
        except OSError as error:
            if _may_be_made_by(host, bdf, vendor):
                unread.append(Device(kind, bdf, bdf, f"{DEVICES}/{bdf}"))
                unread[-1].faults.append(unreadable(bdf, error))
    return found, unread


def _may_be_made_by(host: Host, bdf: str, vendor: str) -> bool:
    try:
        return not vendor or host.read(f"{DEVICES}/{bdf}/vendor") == vendor
    except OSError:
        return True


def owner(path: str) -> tuple[str, str]:
    """The BDF and directory of the innermost PCI function on a sysfs path."""
    while path:
        above, _, name = path.rpartition("/")
        if ":" in name and normal_bdf(name):
            return name, path
        path = above
    return "", ""


def branch(path: str) -> list[str]:
    """The root bus and each bridge and function on a sysfs path, from the top."""
    return [part for part in path.split("/") if normal_bdf(part) or (part.startswith("pci") and ":" in part)]


def numa_node(host: Host, bdf: str) -> int | None:
    text = host.read(f"{DEVICES}/{bdf}/numa_node") if bdf else ""
    return int(text) if text.isdecimal() else None


def bus_order(bdf: str) -> tuple[int, str]:
    return len(bdf), bdf
