"""A family whose devices are the numbered entries of one class in sysfs, each with the node of its name."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from devhook.families import covers
from devhook.families.catalog import wants_idle
from devhook.families.interface import Family, Setting, Steps, whole_devices
from devhook.host import Host, pci
from devhook.host.nodes import misc_node, sysfs_node, udev_remedy
from devhook.model import narrowed
from devhook.model.checks import Check, Finding
from devhook.model.device import Device, device_label, outside_cgroup
from devhook.model.grant import Edits, Grant, Observation, Scan, Terms

if TYPE_CHECKING:
    from devhook.families.reports import Reports


def class_family(
    name: str,
    variable: str,
    node_directory: str = "",
    shared: tuple[str, ...] = (),
    role: str = "",
    card: tuple[str, str] | None = None,
    attributes: tuple[str, ...] = (),
    settings: Mapping[str, Setting] | None = None,
    checks: Mapping[Check, Callable[[Observation], Iterable[Finding]]] | None = None,
) -> Family:
    """Returns the family of /sys/class/NAME/NAMEn. docs/adding-a-family.md explains the arguments."""
    directory, stem = f"/sys/class/{name}", f"{node_directory or '/dev'}/{name}"

    def read(host: Host, terms: Terms) -> Scan:
        entries = numbered_entries(host, name, directory)
        devices, idle = tuple(read_entry(host, name, directory, entry, stem) for entry in entries), []
        if card and wants_idle(terms, devices):
            functions, unread = pci.functions(host, card[1:], {device.bdf for device in devices}, name)
            idle = [function.unused(name, name) for function in functions if function.vendor == card[0]]
            idle += [device for device in unread if pci.may_be_made_by(host, device.bdf, card[0])]
        nodes, counts = (
            tuple(misc_node(host, path, name) for path in shared),
            (name, f"{name}s", len(devices)),
        )
        return Scan(devices, tuple(idle), nodes, counts={variable: counts}, numbered={stem: directory})

    def hide_others(grant: Grant) -> Edits:
        nodes = (*grant.scan.shared, *(node for device in grant.scan.devices for node in device.nodes))
        return Edits(
            covers=covers.cover_directory(grant, node_directory, nodes, (), {}) if node_directory else {}
        )

    def read_details(host: Host, grant: Grant, devices: Sequence[Device]) -> dict[str, dict[str, str]]:
        found: dict[str, dict[str, str]] = {device.name: {} for device in devices}
        for device, file in ((device, file) for device in devices for file in attributes):
            with suppress(OSError):  # A check can only warn, so an error here is no reason to refuse.
                found[device.name][file] = host.read(f"{directory}/{device.name}/{file}")
        return found

    def reports() -> "Reports":
        from devhook.families.reports import Reports, Table, numbered_nodes

        table = Table((name,), {name.upper(): "index", "NAME": "name", "BDF": "bdf"})
        return Reports((table,), lambda host: numbered_nodes(host, stem))

    steps = Steps(
        read,
        lambda devices, scan, terms: whole_devices(devices, scan, f"every {name}"),
        covers=hide_others,
        read_details=read_details,
        checks=tuple((checks or {}).values()),
    )
    named = name, name, (variable,), {name: name.capitalize()}, (node_directory or stem,)
    keys = settings or {}, (name,), tuple(checks or ())
    return Family(*named, lambda: steps, reports, role, *keys, node_directory=node_directory)


def attributes_of(seen: Observation, device: Device) -> Mapping[str, str]:
    """Returns the text of each of the device's attributes, which is empty for one that cannot be read."""
    return defaultdict(str, narrowed(seen.details[device.name], dict))


def numbered_entries(host: Host, name: str, *directories: str) -> list[str]:
    entries = {entry for directory in directories for entry in host.entries(directory)}
    numbers = ((entry.removeprefix(name), entry) for entry in entries if entry.startswith(name))
    return [
        entry for _, entry in sorted((int(n), entry) for n, entry in numbers if n.isdecimal() and len(n) < 9)
    ]


def read_entry(host: Host, name: str, directory: str, entry: str, stem: str) -> Device:
    """Returns one device. Its index is the number in its name, which no other device's leaving can shift."""
    bdf, function = pci.owner(host.follow(f"{directory}/{entry}"))
    label, number = device_label(entry, bdf), entry.removeprefix(name)
    node = sysfs_node(host, stem + number, f"{directory}/{entry}", udev_remedy(directory.rpartition("/")[2]))
    return Device(
        name,
        entry,
        bdf,
        function,
        keys=tuple(filter(None, (entry, bdf))),
        nodes=(node,),
        index=int(number),
        faults=pci.bound_driver(host, function, label)[1] if bdf else (),
        unavailable=outside_cgroup(label, node),
        driver_link=f"{function}/driver" if bdf else "",
    )
