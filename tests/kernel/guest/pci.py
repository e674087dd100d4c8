"""Drivers and the guest's PCI functions. There is no udev, so nothing loads or binds by itself."""

from pathlib import Path

from ..lab.layout import EXCHANGE
from ..lab.tools import LabError, run

BUS = Path("/sys/bus/pci")


def load(*modules: str) -> None:
    """Load Debian's modules or the lab's own, in order."""
    for module in modules:
        if Path("/sys/module", module).exists():
            continue
        ours = EXCHANGE / f"{module}.ko"
        run(*(("insmod", ours) if ours.exists() else ("modprobe", module)))


def sysfs(bdf: str) -> Path:
    return BUS / "devices" / bdf


def driver(bdf: str) -> str | None:
    link = sysfs(bdf) / "driver"
    return link.readlink().name if link.exists() else None


def bind(bdf: str, name: str) -> None:
    unbind(bdf)
    (sysfs(bdf) / "driver_override").write_text(name)
    (BUS / "drivers_probe").write_text(bdf)
    if driver(bdf) != name:
        raise LabError(f"{name} did not take {bdf}")


def unbind(bdf: str) -> None:
    if driver(bdf):
        (sysfs(bdf) / "driver/unbind").write_text(bdf)
    (sysfs(bdf) / "driver_override").write_text("\n")
