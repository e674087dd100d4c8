"""What people's commands ask of a family. Every part has a default, and no start loads any of it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from devhook.errors import Finding
from devhook.families.interface import Family
from devhook.host import Host
from devhook.host.nodes import existing_node, existing_nodes
from devhook.model import Json
from devhook.model.checks import LINK_DEGRADED
from devhook.model.device import Device, Node
from devhook.model.grant import Grant, Peers, Terms
from devhook.model.holder import Holder

# A metric's name, its labels and its value.
Sample = tuple[str, dict[str, str], float]


class Table(NamedTuple):
    """One of the tables in `list`."""

    kinds: tuple[str, ...]
    # By heading: a field of a device's JSON, or a function of that JSON.
    columns: Mapping[str, str | Callable[[Json], object]]


class Shown(NamedTuple):
    """A device, as programs in a container come upon it."""

    name: str
    # None if it has no node to open.
    node: Node | None
    # The other nodes that it needs.
    companions: tuple[Node, ...] = ()
    # The directory in sysfs that offers it, or "" if its node is all that does.
    place: str = ""
    # The directory in which programs look for it in vain, or "".
    missing_from: str = ""


class Meter(NamedTuple):
    """What `metrics` knows beside the devices."""

    holders: Sequence[Holder]
    owner_of: Callable[[int], Holder | None]
    idle_watts: float | None
    # Takes the milliwatts of the devices that are idle now, and returns the lowest ever seen of each.
    lowest_idle: Callable[[dict[str, int]], dict[str, int]]


class Reports(NamedTuple):
    # For `list`: a device's further fields, from its details; their schemas; and how they are printed.
    describe: Callable[[Device, Any], Json] = lambda device, details: {}
    fields: Mapping[str, Json] = {}
    tables: tuple[Table, ...] = ()
    in_tree: Callable[[Json], Iterable[str]] = lambda row: ()
    # Tables and paragraphs to print after its devices.
    postscript: Callable[[list[Json]], Iterable[str | list[Sequence[str]]]] = lambda rows: ()

    # For `doctor`: checks of the host as a whole, and what is read for them. The grant holds every device.
    read_surroundings: Callable[[Host, Grant], Any] = lambda host, grant: None
    host_checks: tuple[Callable[[Grant, Peers], Iterable[Finding]], ...] = ()
    # Raises BadInput for a setting that names a file which is not what it should be.
    check_settings: Callable[[Host, Terms], None] = lambda host, terms: None

    # For draining: whether a device's details show a link that is as fast as policy expects.
    has_expected_rate: Callable[[Any, Terms], bool] = lambda details, terms: False

    # For `check`. By default, each node that starts like the family's stands for a device.
    read_shown: Callable[[Host], Iterable[Shown]] | None = None

    # For `metrics`: each gauge's help, by its name, and their samples.
    gauges: Mapping[str, str] = {}
    samples: Callable[[Grant, Meter], Iterable[Sample]] = lambda grant, meter: ()

    # For `agent`: variables that point a pod's programs at the devices that it holds.
    tuning: Callable[[Grant], Mapping[str, str]] = lambda grant: {}

    # For `snapshot`: variables that make it read all that it ever would; the schema of each topic that it
    # asks a host about; a file's text, less what identifies the machine; and whether to keep an entry of a
    # directory outside /sys, /proc and /dev.
    snapshot_env: Callable[[Host], Mapping[str, str]] = lambda host: {}
    topics: Mapping[str, Json] = {}
    scrub: Callable[[Host, str, str], str] = lambda host, path, text: text
    keeps_entry: Callable[[Host, str, str], bool] = lambda host, directory, name: False
    # The policy's JSON, with the stand-ins that `scrub` gives to the devices that it names.
    scrub_policy: Callable[[Host, str], str] = lambda host, text: text
    # UUIDs that are only names, and so need no scrubbing.
    plain_uuids: Callable[[Host], Iterable[str]] = lambda host: ()


def reports_of(family: Family) -> Reports:
    reports = family.reports() if family.reports else Reports()
    columns = {family.name.upper(): "index", "NAME": "name", "BDF": "bdf"}
    return reports._replace(
        tables=reports.tables or (Table(tuple(family.kinds), columns),),
        read_shown=reports.read_shown
        or (lambda host: [Shown(node.path, node) for node in existing_nodes(host, family.node_prefixes)]),
    )


def narrow_link(device: Device, lanes: tuple[int, int]) -> list[Finding]:
    now, best = lanes
    text, remedy = (
        f"its PCIe link has {now} lanes, and can have {best}",
        f"reseat it; lspci -vv -s {device.bdf}",
    )
    return [LINK_DEGRADED.finding(device.label, text, remedy)] if 0 < now < best else []


def numbered_nodes(host: Host, stem: str, *companions: str) -> list[Shown]:
    """The nodes whose paths are this stem and a number, each as a device."""
    directory, prefix = os.path.split(stem)
    names = (name for name in host.entries(directory) if name.startswith(prefix))
    paths = [f"{directory}/{name}" for name in names if name.removeprefix(prefix).isdecimal()]
    needed = tuple(existing_node(host, path) for path in companions) if paths else ()
    return [Shown(path, existing_node(host, path), needed) for path in paths]
