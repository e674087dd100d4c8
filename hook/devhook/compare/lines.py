"""The one line in which a node describes itself."""

import json
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from devhook.errors import BadInput
from devhook.families import family_named
from devhook.formats.schema import COUNT, TEXT, array, fits, mapping, whole
from devhook.health.facts import facts_of, what_it_is
from devhook.health.likeness import Likeness
from devhook.inventory import Inventory, every_device
from devhook.model import Json
from devhook.model.grant import ACCELERATOR, GUEST_DEVICE, Scan
from devhook.model.health import PORT_UP, RATE
from devhook.policy import Policy

_FORMAT = 1
# srun passes output on in pieces of 1,024 bytes, and mixes the pieces of longer lines.
_MAX_LINE = 1000
_MAX_DEVICES = 4096
# A number repeats the text before it, to that many in all.
_COLUMN = array({"type": ["string", "integer"], "minimum": 2, "maximum": _MAX_DEVICES})
_PROFILE = whole(product=TEXT, expect=mapping(COUNT), devices=mapping(mapping(_COLUMN)))


class Profile(NamedTuple):
    """All that a line says but its host's name. Most nodes share one."""

    product: str
    expect: dict[str, int]
    # By family and by fact: each function's value, in the order of the bus.
    devices: dict[str, dict[str, list[str]]]


def emit(inventory: Inventory, policy: Policy) -> str:
    host, devices, expect, product = inventory.host, Json(), dict[str, int](), ""
    scans = inventory.by_names(policy)
    for name, (terms, scan) in scans.items():
        if (family := family_named(name)).role == GUEST_DEVICE:
            continue
        likeness = Likeness(host, family, terms, scan)
        rows = {key: facts_of(host, family, likeness, device) for key, device in likeness.functions.items()}
        for device in every_device(scans, name):
            if device.faults and device.key not in rows and not terms.denies(device):
                with suppress(OSError):
                    rows[device.key] = what_it_is(host, device)
        for row in rows.values() if family.role == ACCELERATOR else ():
            row.pop("lanes", None)  # It is not known of one that is idle.
        ordered = [rows[key] for key in sorted(rows)]
        columns = sorted({fact for row in ordered for fact in row})
        if columns:
            devices[name] = {fact: _packed(row.get(fact, "") for row in ordered) for fact in columns}
        expect |= _expected(scan, likeness)
    with suppress(OSError):
        product = host.read("/sys/class/dmi/id/product_name")[:48]
    line = {"devhook": _FORMAT, "host": os.uname().nodename, "product": product, "expect": expect}
    return _fitted({**line, "devices": devices})


def _expected(scan: Scan, likeness: Likeness) -> dict[str, int]:
    expect = {key: found for key, _, found in scan.counts.values()}
    if scan.network:
        traits = [item for d in likeness.functions.values() for item in likeness.traits(d).items()]
        ports, rates = (
            [v for (trait, _), v in traits if trait == wanted and isinstance(v, int | float)]
            for wanted in (PORT_UP, RATE)
        )
        expect |= {scan.network.ports_key: int(sum(ports)), scan.network.gbps_key: int(min(rates, default=0))}
    return {key: count for key, count in expect.items() if count}


def _packed(values: Iterable[str]) -> list[str | int]:
    runs = ((value, len(list(run))) for value, run in groupby(values))
    return [each for value, count in runs for each in ((value, count) if count > 1 else (value,))]


def _fitted(line: Json) -> str:
    """Puts a checksum in place of each of the longest columns, until the line is short enough."""
    columns = [
        (len(str(column)), facts, fact)
        for facts in line["devices"].values()
        for fact, column in facts.items()
    ]
    longest = sorted((each for each in columns if each[2] != "model"), key=lambda each: each[0])
    while len(text := json.dumps(line, separators=(",", ":"))) > _MAX_LINE and longest:
        _, facts, fact = longest.pop()
        facts[fact] = [f"#{zlib.crc32(str(facts[fact]).encode(errors='replace')):08x}"]
    return text


class Reader:
    """Gathers lines, and keeps each distinct profile once."""

    def __init__(self) -> None:
        self.profiles: list[Profile] = []
        # For each profile, the hosts that have it.
        self.hosts: list[dict[str, None]] = []
        self._numbers: dict[str, int] = {}

    def read(self, text: str, name: str) -> Iterator[str]:
        """Yields a complaint about each line that is damaged."""
        lines = [line.strip() for line in text.split("\n")]
        # `clush -b` and dshbak put the nodes' names between two rules.
        rules = {number for number, line in enumerate(lines) if len(line) > 3 and not line.strip("-")}
        for number, line in enumerate(lines):
            if line and number not in rules and not ("{" not in line and {number - 1, number + 1} <= rules):
                try:
                    self._add(line)
                except BadInput as error:
                    yield f"{name}, line {number + 1}: {error}: {line[:60]!r}"

    def _add(self, line: str) -> None:
        try:
            said = json.loads(line[line.index("{") :])
            version, host = said.pop("devhook"), said.pop("host")
        except (ValueError, KeyError, RecursionError):
            raise BadInput("not a whole line of `devhook compare --emit`") from None
        if version != _FORMAT:
            raise BadInput("it is from another release of devhook")
        if (key := json.dumps(said)) not in self._numbers or not (host and isinstance(host, str)):
            if not (host and isinstance(host, str) and fits(said, _PROFILE)):
                raise BadInput("it is damaged")
            devices = {family: _unpacked(facts) for family, facts in said["devices"].items() if facts}
            self._numbers[key] = len(self.profiles)
            self.profiles.append(Profile(said["product"], said["expect"], devices))
            self.hosts.append({})
        self.hosts[self._numbers[key]][host] = None


def _unpacked(facts: Json) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {fact: [] for fact in facts}
    for fact, values in columns.items():
        for each in facts[fact]:
            values += [each] if isinstance(each, str) else values[-1:] * (each - 1)
            if len(values) > _MAX_DEVICES:
                raise BadInput("it is damaged")
    return columns
