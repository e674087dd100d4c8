"""What people's commands ask of a family. No start loads any of it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from devhook.host import Host
from devhook.host.nodes import existing_node
from devhook.model import Json
from devhook.model.checks import Finding
from devhook.model.device import Device, Node
from devhook.model.grant import Observation, Peers, Scan
from devhook.model.health import Count, Vitals, flaps
from devhook.model.holder import Holder

# A metric's name, its labels and its value.
Sample = tuple[str, dict[str, str], float]
# By heading: a field of a device's JSON, or a function of that JSON.
Columns = Mapping[str, str | Callable[[Json], object]]


class Table(NamedTuple):
    """One of the tables in `list`."""

    kinds: tuple[str, ...]
    columns: Columns
    # What `list --tree` says of a device.
    summary: Callable[[Json], str] = lambda row: ""
    # Tables and paragraphs to print after it.
    postscript: Callable[[list[Json]], Iterable[str | list[Sequence[str]]]] = lambda rows: ()


class Shown(NamedTuple):
    """A device, as programs in a container come upon it."""

    name: str
    # None if it has no node to open.
    node: Node | None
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
    tables: tuple[Table, ...]
    # For `check`.
    read_shown: Callable[[Host], Iterable[Shown]]
    # For `list`: a device's further fields, given its details, and their schemas.
    describe: Callable[[Host, Device, object], Json] = lambda *_: {}
    fields: Mapping[str, Json] = {}
    # For `doctor`: what is wrong with the host as a whole, given every device in service. It raises BadInput
    # for a setting that names a file which is not what it should be.
    examine: Callable[[Host, Observation, Peers], Iterable[Finding]] = lambda *_: ()
    # For the monitor's look, given what it kept last time and the seconds since boot.
    read_vitals: Callable[[Host, Scan, Mapping[str, Json], float], Vitals] = lambda *_: Vitals()
    # The schema of what that keeps of one function.
    kept: Mapping[str, object] = {"type": "object"}
    # For `compare` and `metrics`: what nodes of one kind should share, beyond a device's traits.
    facts: Callable[[Host, Device], Mapping[str, str]] = lambda *_: {}
    # For `metrics`: each gauge's help, by its name, and their samples.
    gauges: Mapping[str, str] = {}
    samples: Callable[[Observation, Meter], Iterable[Sample]] = lambda *_: ()
    # For `agent`: variables that point a container's programs at the devices that it holds.
    tuning: Callable[[Sequence[Device]], Mapping[str, str]] = lambda held: {}
    # For `snapshot`: variables that make it read all that it ever would; the schema of each topic that it
    # asks a host about; a file's text, or the policy's under the path "", less what identifies the machine;
    # whether to keep an entry of a directory outside /sys, /proc and /dev; and UUIDs that are only names.
    snapshot_env: Callable[[Host], Mapping[str, str]] = lambda host: {}
    topics: Mapping[str, Json] = {}
    scrub: Callable[[Host, str, str], str] = lambda host, path, text: text
    keeps_entry: Callable[[Host, str, str], bool] = lambda *_: False
    plain_uuids: Callable[[Host], Iterable[str]] = lambda host: ()


def numbered_nodes(host: Host, stem: str) -> list[Shown]:
    """Returns the nodes whose paths are this stem and a number, each as a device."""
    directory, prefix = os.path.split(stem)
    names = (name for name in host.entries(directory) if name.startswith(prefix))
    paths = [f"{directory}/{name}" for name in names if name.removeprefix(prefix).isdecimal()]
    return [Shown(path, existing_node(host, path)) for path in paths]


def _netdev(host: Host, device: Device) -> str:
    """Returns the directory of an adapter's own netdev, whose name is shorter than its children's."""
    names = host.entries(f"{device.path}/net") if device.path else ()
    return f"{device.path}/net/{min(names, key=len)}" if names else ""


def netdev_facts(host: Host, device: Device) -> dict[str, str]:
    netdev = _netdev(host, device)
    return {"netdev": netdev.rpartition("/")[2], "MTU": host.read(f"{netdev}/mtu")} if netdev else {}


def netdev_flaps(host: Host, device: Device) -> list[Count]:
    """For an adapter with one port. This counts a drop that is over before the monitor looks."""
    with suppress(OSError, ValueError):
        if netdev := _netdev(host, device):
            return [flaps("carrier", "1", int(host.read(f"{netdev}/carrier_down_count")))]
    return []
