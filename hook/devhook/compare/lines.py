"""The one line in which a node describes itself."""

import json
import os
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from devhook.errors import BadInput
from devhook.families import family_named
from devhook.formats.schema import COUNT, TEXT, fits, mapping, whole
from devhook.health.facts import facts_of, what_it_is
from devhook.health.likeness import Likeness
from devhook.inventory import Inventory, every_device
from devhook.model import Json
from devhook.model.grant import GUEST_DEVICE, Scan
from devhook.model.health import PORT_UP, RATE
from devhook.policy import Policy

_FORMAT = 1
# srun passes output on in pieces of 1,024 bytes, and mixes the pieces of longer lines.
_MAX_LINE = 1000
_MAX_DEVICES, _MAX_UNPACKED = 4096, 1 << 20
# The one fact that may differ. It names a function, and pairs it with another node's.
ADDRESS = "address"
# Each column is a list of texts, in which a number repeats the text before it, to that many in all.
_PROFILE = whole(product=TEXT, expect=mapping(COUNT), devices=mapping({"type": "object"}))


class Profile(NamedTuple):
    """All that a line says but its host's name. Most nodes share one."""

    product: str
    expect: dict[str, int]
    # By family and by fact: each function's value, in the order of the bus.
    devices: dict[str, dict[str, tuple[str, ...]]]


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
        ordered = [{**rows[key], ADDRESS: key.removeprefix("0000:")} for key in sorted(rows)]
        columns = sorted({fact for row in ordered for fact in row})
        if columns:
            devices[name] = {fact: _runs(row.get(fact, "") for row in ordered) for fact in columns}
        expect |= _expected(scan, likeness)
    with suppress(OSError):
        product = host.read("/sys/class/dmi/id/product_name")[:48]
    head = {"devhook": _FORMAT, "host": os.uname().nodename}
    profile = {"product": product, "expect": expect, "devices": devices}
    if len(line := _compact(head | profile)) <= _MAX_LINE:
        return line
    return _compact({**head, "packed": b64encode(zlib.compress(_compact(profile).encode(), 9)).decode()})


def _compact(document: Json) -> str:
    return json.dumps(document, separators=(",", ":"))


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


def _runs(values: Iterable[str]) -> list[str | int]:
    runs = ((value, len(list(run))) for value, run in groupby(values))
    return [each for value, count in runs for each in ((value, count) if count > 1 else (value,))]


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
        try:
            if not (host and isinstance(host, str)):
                raise ValueError
            if (key := repr(said)) not in self._numbers:
                self.profiles.append(self._profile(said))
                self._numbers[key] = len(self.hosts)
                self.hosts.append({})
        except (ValueError, TypeError, RecursionError, zlib.error):
            raise BadInput("it is damaged") from None
        self.hosts[self._numbers[key]][host] = None

    def _profile(self, said: Json) -> Profile:
        if "packed" in said:
            inflater = zlib.decompressobj()
            said = json.loads(inflater.decompress(b64decode(said["packed"]), _MAX_UNPACKED))
            said = said if inflater.eof else {}
        if not fits(said, _PROFILE):
            raise ValueError
        devices = {
            family: {fact: _column(*runs) for fact, runs in facts.items()}
            for family, facts in said["devices"].items()
            if facts
        }
        if any(len(set(map(len, facts.values()))) > 1 for facts in devices.values()):
            raise ValueError
        return Profile(said["product"], said["expect"], devices)


@lru_cache(1024)
def _column(*runs: object) -> tuple[str, ...]:
    values: list[str] = []
    for each in runs:
        if isinstance(each, str):
            values.append(each)
        elif isinstance(each, int) and values and 1 < each <= _MAX_DEVICES - len(values):
            values += values[-1:] * (each - 1)
        else:
            raise ValueError
    return tuple(values)
