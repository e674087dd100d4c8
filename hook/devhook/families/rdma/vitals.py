"""What the monitor counts on an adapter's ports, and what `compare` says of it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from devhook.families.rdma.adapter import adapter_of
from devhook.families.reports import netdev_facts, netdev_flaps
from devhook.host import Host
from devhook.model import Json
from devhook.model.device import Device
from devhook.model.grant import Scan
from devhook.model.health import Count, Vitals, flaps

# By counter: the growth that is too much. A sound link has the odd bad symbol.
_LIMITS = {
    "symbol_error": 100,
    "port_rcv_errors": 100,
    "link_error_recovery": 3,
    "local_link_integrity_errors": 1,
    "excessive_buffer_overrun_errors": 1,
}


def read_vitals(host: Host, scan: Scan, kept: Mapping[str, Json], now: float) -> Vitals:
    counts, watched = dict[str, list[Count]](), list[str]()
    for device in scan.devices:
        with suppress(OSError):
            if device.key not in counts and not (device.path and host.readlink(f"{device.path}/physfn")):
                ports = _ports(host, device)
                watched += [f"{port}/state" for port in ports]
                counts[device.key] = [count for port in ports for count in _counts(host, port)]
                counts[device.key] += netdev_flaps(host, device) if len(ports) == 1 else ()
    return Vitals(counts=counts, watched=watched)


def _ports(host: Host, device: Device) -> list[str]:
    directories = (f"{entry}/ports" for entry in adapter_of(device).entries[:1])
    return [f"{each}/{name}" for each in directories for name in host.entries(each) if name.isdecimal()]


def _counts(host: Host, port: str) -> Iterator[Count]:
    number = port.rpartition("/")[2]
    for name in ("link_downed", *_LIMITS) if host.stat(f"{port}/counters") else ():
        with suppress(OSError, ValueError):  # A driver has a file even for a counter that it lacks.
            value = int(host.read(f"{port}/counters/{name}"))
            if name in _LIMITS:
                text = f"its port {number} has had errors ({name})"
                yield Count(f"{name} {number}", value, _LIMITS[name], text, "clean or change its cable")
            else:
                yield flaps(f"{name} {number}", number, value)


def facts(host: Host, device: Device) -> dict[str, str]:
    found = netdev_facts(host, device)
    for port in _ports(host, device):
        # A port learns its prefix from the subnet manager.
        if host.read(f"{port}/link_layer") == "InfiniBand" and host.read(f"{port}/state").endswith("ACTIVE"):
            found[f"subnet prefix {port.rpartition('/')[2]}"] = host.read(f"{port}/gids/0")[:19]
    return found
