"""The state of a NIC's link."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from devhook.errors import cannot_read
from devhook.host import Host, pci
from devhook.model.device import Device
from devhook.model.grant import Grant

VIRTUAL_MODEL = "0x0372"


class Link(NamedTuple):
    # None where the driver does not tell.
    is_up: bool | None = None
    # 0 where it does not.
    gbps: float = 0
    error: str = ""
    # For `doctor`: the PCIe link's width, and what that could be.
    lanes: tuple[int, int] = (0, 0)

    @property
    def may_be_up(self) -> bool:
        return self.is_up is not False and not self.error


def read_link(host: Host, device: Device) -> Link:
    try:
        # A virtual function always says that it is down. The link is its parent's, which a guest cannot see.
        parent = host.follow(f"{device.path}/physfn")
        if not parent and host.read(f"{device.path}/device") == VIRTUAL_MODEL:
            return Link()
        function = parent or device.path
        state, speed = (host.read(f"{function}/properties/{name}") for name in ("link", "speed"))
    except OSError as error:
        return Link(error=cannot_read(error))
    # The speed is the one that was asked for even while the link is down.
    gbps = (_gbps(speed) or _netdevs_gbps(host, function)) if state == "1" else 0
    return Link({"0": False, "1": True}.get(state), gbps)


def _gbps(mbps: str) -> float:
    return int(mbps) / 1000 if mbps.isdecimal() and len(mbps) < 10 else 0


def _netdevs_gbps(host: Host, function: str) -> float:
    """Cassini 2 has -1 among its properties, and tells its speed only here."""
    with suppress(OSError):  # A netdev that is not up gives EINVAL.
        for netdev in host.entries(f"{function}/net"):
            if gbps := _gbps(host.read(f"{function}/net/{netdev}/speed")):
                return gbps
    return 0


def read_links(host: Host, grant: Grant) -> dict[str, Link]:
    known: Mapping[str, Link] = grant.scan.facts.links
    links = {}
    for device in (device for device in grant.held if device.nodes):
        links[device.name] = link = known.get(device.name) or read_link(host, device)
        if grant.terms.surveying:
            with suppress(OSError):
                links[device.name] = link._replace(lanes=pci.lanes(host, device.bdf))
    return links
