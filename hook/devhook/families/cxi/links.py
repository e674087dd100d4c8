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
        state, speed = (host.read(f"{parent or device.path}/properties/{name}") for name in ("link", "speed"))
    except OSError as error:
        return Link(error=cannot_read(error))
    # The speed is in Mb/s, and is the one that was asked for even while the link is down.
    is_known = state == "1" and speed.isdecimal() and len(speed) < 10
    return Link({"0": False, "1": True}.get(state), int(speed) / 1000 if is_known else 0)


def read_links(host: Host, grant: Grant) -> dict[str, Link]:
    known: Mapping[str, Link] = grant.scan.facts.links
    links = {}
    for device in (device for device in grant.held if device.nodes):
        links[device.name] = link = known.get(device.name) or read_link(host, device)
        if grant.terms.surveying:
            with suppress(OSError):
                links[device.name] = link._replace(lanes=pci.lanes(host, device.bdf))
    return links
