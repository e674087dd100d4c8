"""What an adapter should have in common with its siblings."""

from contextlib import suppress

from devhook.families.rdma.adapter import adapter_of
from devhook.families.rdma.links import read_link
from devhook.host import Host
from devhook.model.checks import UNLIKE_SIBLINGS
from devhook.model.device import Device
from devhook.model.health import PORT_UP, Trait, Traits, traits_of_port

FIRMWARE = Trait("firmware", UNLIKE_SIBLINGS, "its firmware is {value}", "give it the same firmware", "{}")
_LAYER = Trait(
    "link layer",
    UNLIKE_SIBLINGS,
    "its port {port} is on {value}",
    "set its link type with mlxconfig, or deny it if jobs are not to use it",
    "{}",
)
_GIDS = Trait("GIDs", UNLIKE_SIBLINGS, "its port {port} has no GID for {value}", "give its netdev an address")
_KEYS = Trait(
    "pkeys", UNLIKE_SIBLINGS, "its port {port} lacks the pkey {value}", "add its GUID to that partition"
)
_MAX_GIDS, _MAX_KEYS = 256, 16


def read_traits(host: Host, device: Device) -> Traits:
    if not (adapter := adapter_of(device)).entries:
        return {}
    entry, traits = adapter.entries[0], Traits()
    for port in read_link(host, entry).ports:
        place, own = f"{entry}/ports/{port.number}", traits_of_port(port)
        # In this order, since a port's first difference is taken for the cause of the rest.
        traits |= {(_LAYER, port.number): port.link_layer, **own}
        if own[PORT_UP, port.number] and port.link_layer == "InfiniBand":
            traits[_KEYS, port.number] = _partition_keys(host, place)
        elif own[PORT_UP, port.number] and port.link_layer == "Ethernet":
            traits[_GIDS, port.number] = _kinds_of_gid(host, place, adapter.parent)
    if firmware := host.read(f"{entry}/fw_ver"):
        traits[FIRMWARE, ""] = firmware
    return traits


def _partition_keys(host: Host, port: str) -> frozenset[str]:
    """Each is a question to the firmware, and the subnet manager fills the table from its start."""
    keys = set()
    for index in range(_MAX_KEYS):
        key = host.read(f"{port}/pkeys/{index}")
        if key not in ("", "0x0000", "0x8000"):
            keys.add(key)
        elif index or not key:
            break
    return frozenset(keys)


def _kinds_of_gid(host: Host, port: str, parent: str) -> frozenset[str]:
    """Leaves out those of containers' own netdevs, which come and go."""
    kinds = set[str]()
    for index in range(_MAX_GIDS):
        with suppress(OSError):  # Older kernels give EINVAL for an empty entry.
            gid = host.read(f"{port}/gids/{index}")
            is_empty = not gid.strip("0:") or gid == "fe80" + ":0000" * 7
            # The table can have gaps, so an empty entry ends it only once an address has been found.
            if not gid or (is_empty and any("IPv4" in kind for kind in kinds)):
                break
            netdev = "" if is_empty else host.read(f"{port}/gid_attrs/ndevs/{index}")
            places = (f"{directory}/net/{netdev}" for directory in ("/sys/class", parent))
            if not is_empty and (not netdev or any(map(host.stat, places))):
                kinds.add(_kind_of(gid, host.read(f"{port}/gid_attrs/types/{index}")))
    return frozenset(kinds)


def _kind_of(gid: str, version: str) -> str:
    address = "IPv4" if gid.startswith("0000:" * 5 + "ffff") else "IPv6"
    return (
        f"{version.removeprefix('IB/') or 'RoCE'} over {'link-local IPv6' if gid[:4] == 'fe80' else address}"
    )
