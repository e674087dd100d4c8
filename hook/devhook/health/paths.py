"""What only the monitor's look reads of the PCIe tree: its error counters, and ACS on its switches."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from devhook.host import Host, pci
from devhook.host.pcie import is_emulated
from devhook.model.checks import PCIE_ACS
from devhook.model.device import Device
from devhook.model.health import Count, Note

# By file: what to call its errors, and how many are too many. A sound link corrects some.
_ERRORS = {"fatal": ("fatal", 1), "nonfatal": ("uncorrected", 1), "correctable": ("many corrected", 1000)}
# In a port's ACS control register.
_REDIRECTS, _PASSES_TRANSLATED = 0x04 | 0x08, 0x40
# Grace's root ports. Its GPUDirect works only with ACS on.
_NEEDS_ACS = "0x10de"
_GUESTS = ("QEMU", "KVM", "VMware", "Virtual Machine", "OpenStack", "Google Compute Engine", "HVM domU")


def error_counts(host: Host, device: Device) -> Iterator[Count]:
    """Yields those of the function and of the port above it, since either end may be the one to notice."""
    port = device.path.rpartition("/")[0]
    for function in (device.path, port) if pci.owner(port)[1] == port else (device.path,):
        for file, (kind, limit) in _ERRORS.items():
            with suppress(OSError):
                rows = [line.split() for line in host.read(f"{function}/aer_dev_{file}").splitlines()]
                counts = {row[0]: int(row[-1]) for row in rows if row and row[-1].isdecimal()}
                totals = [count for name, count in counts.items() if name.startswith("TOTAL")]
                if counts:
                    text = f"its PCIe link has had {kind} errors"
                    remedy = f"reseat it; dmesg | grep -i aer; lspci -vv -s {device.bdf}"
                    name = f"{function.rpartition('/')[2]} {file}"
                    yield Count(name, sum(totals or counts.values()), limit, text, remedy)


def redirecting_ports(
    host: Host, adapters: Sequence[Device], gpus: Sequence[Device], before: Mapping[str, bool]
) -> tuple[list[Note], dict[str, bool]]:
    """Returns a note for each adapter whose traffic with a GPU on its switch is sent through the CPU.

    Only root can tell, so it returns too what it found of each port, and otherwise goes by `before`.
    """
    notes, found = [], dict[str, bool]()
    with suppress(OSError):
        for adapter in adapters if gpus and not _is_guest(host) else ():
            paths = {gpu.bdf: _ports_between(host, adapter, gpu) for gpu in gpus}
            for port in {port for ports in paths.values() for port in ports} - found.keys():
                control = host.acs_control(f"{pci.DEVICES}/{port}")
                found[port] = before.get(port, False) if control is None else _redirects(control)
            if ports := sorted({port for ports in paths.values() for port in ports if found[port]}):
                peers = tuple(bdf for bdf, between in paths.items() if any(map(found.get, between)))
                text = f"ACS on {', '.join(ports)} sends its traffic with {peers[0]} through the CPU"
                remedy = f"turn ACS off in the BIOS, or for now: setpci -s {ports[0]} ECAP_ACS+6.w=0"
                notes.append(Note(adapter.key, PCIE_ACS, text, remedy, peers))
    return notes, found


def _redirects(control: int) -> bool:
    return bool(control & _REDIRECTS) and not control & _PASSES_TRANSLATED


def _is_guest(host: Host) -> bool:
    """A virtual machine needs ACS."""
    said = " ".join(host.read(f"/sys/class/dmi/id/{name}") for name in ("sys_vendor", "product_name"))
    return any(word in said for word in _GUESTS)


def _ports_between(host: Host, first: Device, second: Device) -> list[str]:
    """Returns the bridges below the switch that both are on, or none if they meet only in the CPU."""
    ours, theirs = pci.branch(first.path), pci.branch(second.path)
    shared = next((n for n, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), 0)
    # A root bus, a root port, and a switch's upstream port.
    if shared < 3:
        return []
    root_port = f"{pci.DEVICES}/{ours[1]}"
    if is_emulated(host, root_port) or host.read(f"{root_port}/vendor") == _NEEDS_ACS:
        return []
    return [*ours[shared:-1], *theirs[shared:-1]]
