"""What a function is, in words that can be compared between nodes."""

import re
from contextlib import suppress

from devhook.families.interface import Family
from devhook.health.likeness import RESTING_LANES, Likeness, past_name
from devhook.host import Host, pci
from devhook.model.device import Device
from devhook.model.grant import NETWORK_ROLES

# udev can name a device after its MAC address or GUID, which no two nodes share.
_ADDRESS_IN_NAME = re.compile(r"(?<=[a-z]x)[0-9a-f]{12,40}")


def facts_of(host: Host, family: Family, likeness: Likeness, device: Device) -> dict[str, str]:
    """A fact of one port has its number after its name. What cannot be read is left out."""
    facts = {"name": device.name} if family.role in NETWORK_ROLES else {}
    for (trait, port), value in likeness.traits(device).items():
        text = " ".join(sorted(value)) if isinstance(value, frozenset) else value
        if trait != RESTING_LANES:
            facts[past_name(trait, port)] = text if isinstance(text, str) else f"{text:g}"
    likeness.siblings(device)
    with suppress(OSError):
        facts |= what_it_is(host, device)
        facts["board"] = likeness.models.get(device.key, "").removeprefix(pci.model(host, device.path))
    with suppress(OSError):
        facts |= family.reports().facts(host, device)
    masked = {name: _ADDRESS_IN_NAME.sub("*", facts[name]) for name in ("name", "netdev") if name in facts}
    return {name: value for name, value in (facts | masked).items() if value}


def what_it_is(host: Host, device: Device) -> dict[str, str]:
    """A driver with no version of its own has the kernel's."""
    if not device.path:
        return {}
    driver = host.link_name(f"{device.path}/driver")
    version = driver and (
        host.read(f"/sys/module/{driver}/version") or host.read("/proc/sys/kernel/osrelease")
    )
    return {
        "model": pci.model(host, device.path).rpartition(":")[0],
        "driver": f"{driver} {version}".strip() or "none",
    }
