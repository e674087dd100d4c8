"""An adapter's ports and addresses, which are read only of those that the container has."""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from devhook.errors import cannot_read
from devhook.families.rdma.adapter import CLASS, SELF_ADDRESSING_DRIVERS, Port, adapter_of
from devhook.families.rdma.libraries import GID_VARIABLES
from devhook.host import Host, pci
from devhook.model.device import Device
from devhook.model.grant import Grant, Terms


class Link(NamedTuple):
    ports: tuple[Port, ...] = ()
    # Why the ports could not be read.
    error: str = ""
    has_zero_guid: bool = False
    # Tells a software device's driver.
    description: str = ""
    # The job's variables that name a GID which a RoCE port does not have.
    empty_gids: tuple[str, ...] = ()
    # It is RoCE, and the container's network has none of its addresses.
    lacks_netdev: bool = False
    # These two are read only for people. The second is the PCIe link's width, and what that could be.
    firmware: str = ""
    lanes: tuple[int, int] = (0, 0)

    @property
    def is_active(self) -> bool:
        return any(port.active for port in self.ports)


def read_ports(host: Host, device: str, with_state: bool = True) -> tuple[Port, ...]:
    ports = []
    for number in filter(str.isdecimal, host.entries(f"{device}/ports")):
        place = f"{device}/ports/{number}"
        state = host.read(f"{place}/state").rpartition(" ")[2] if with_state else ""
        gbps = _rate(host, place) if state == "ACTIVE" else 0
        ports.append(Port(number, state, host.read(f"{place}/link_layer"), gbps))
    return tuple(ports)


def _rate(host: Host, port: str) -> float:
    try:
        return float(host.read(f"{port}/rate").partition(" ")[0])
    except (OSError, ValueError):
        return 0  # Some drivers cannot tell.


def read_links(host: Host, grant: Grant) -> dict[str, Link]:
    terms, named = grant.terms, set(grant.choice.named)
    gids = {name: index for name in GID_VARIABLES if (index := terms.env.get(name, "").strip()).isdecimal()}
    every_state = terms.surveying or bool(terms.expect["link_gbps"] or gids)
    links, any_active = dict(grant.details), False
    for device in (device for device in grant.held if adapter_of(device).entries):
        # Of the adapters that `all` stands for, it is enough to know that one is active.
        with_state, link = every_state or device in named or not any_active, links.get(device.name)
        # The active one of an earlier reading may have turned out not to be the container's.
        if link is None or (with_state and not any(port.state for port in link.ports)):
            link = links[device.name] = _read_link(host, device, terms, gids, with_state)
        any_active = any_active or link.is_active
    return links


def _read_link(host: Host, device: Device, terms: Terms, gids: dict[str, str], with_state: bool) -> Link:
    adapter, target = adapter_of(device), terms.target
    entry, link = adapter.entries[0], Link(adapter.ports or ())
    try:
        if adapter.ports is None and (with_state or (target.own_network and adapter.netdevs)):
            link = Link(read_ports(host, entry, with_state))
    except OSError as failure:
        link = Link(error=cannot_read(failure))
    with suppress(OSError):  # What follows can only add a warning, so an error in it is no reason to refuse.
        if target.pid and target.own_network and adapter.ports and not host.stat(entry):
            from devhook.linux.network import run_in_network_of

            # It has been moved into the container's network namespace, and shows only there.
            def look() -> tuple[Any, ...]:
                return _with_addresses(Host(), link, device, f"{CLASS}/{device.name}", terms, gids)[1:]

            return Link(link.ports, *run_in_network_of(target.pid, look))
        link = _with_addresses(host, link, device, entry, terms, gids)
        if terms.surveying:
            link = link._replace(firmware=host.read(f"{entry}/fw_ver"), lanes=pci.lanes(host, device.bdf))
    return link


def _with_addresses(
    host: Host, link: Link, device: Device, entry: str, terms: Terms, gids: dict[str, str]
) -> Link:
    adapter = adapter_of(device)
    with suppress(OSError):
        guid = "" if adapter.driver in SELF_ADDRESSING_DRIVERS else host.read(f"{entry}/node_guid")
        # Some kernels put a software device under its network card.
        description = "" if device.name.startswith("mlx") else host.read(f"{entry}/node_desc")
        link = link._replace(has_zero_guid=bool(guid) and not guid.strip("0:"), description=description)
        roce = {f"{entry}/ports/{p.number}/gids": p for p in link.ports if p.link_layer == "Ethernet"}
        if roce and gids:
            tables = [table for table, port in roce.items() if port.active and host.stat(table)]
            empty = (name for name, index in gids.items() if any(_is_empty(host, t, index) for t in tables))
            link = link._replace(empty_gids=tuple(empty))
        if roce and terms.target.own_network and adapter.netdevs:
            link = link._replace(lacks_netdev=not _has_address_in(host, list(roce), terms.target.pid))
    return link


def _is_empty(host: Host, table: str, index: str) -> bool:
    return not host.read(f"{table}/{index[:9].lstrip('0') or 0}").strip("0:")


def _has_address_in(host: Host, tables: list[str], pid: int) -> bool:
    """A macvlan on the adapter's netdev puts the container's own addresses among the adapter's GIDs."""
    if not pid:
        return False
    addresses = {line[:32] for line in host.read(f"/proc/{pid}/net/if_inet6").splitlines()}
    for parts in re.findall(r"(\d+)\.(\d+)\.(\d+)\.(\d+)\s+/32 host", host.read(f"/proc/{pid}/net/fib_trie")):
        addresses.add(f"{'ffff':0>24}{bytes(map(int, parts)).hex()}")
    gids = (host.read(f"{table}/{index}") for table in tables for index in host.entries(table))
    return any(gid.replace(":", "") in addresses for gid in gids)
