"""The steps of a family that has nothing special about it, and the parts that others build theirs from."""

from collections.abc import Iterable, Sequence

from devhook.errors import NOTE, WARN, Finding, shorten
from devhook.model.checks import BAD_REQUEST, EXPECT, HOST, REQUEST_READING, UNREADABLE
from devhook.model.device import Device
from devhook.model.grant import INJECT, OBSERVE, VERIFY, Choice, Edits, Peers, Scan, Terms
from devhook.model.selection import Key, Selection

_MAX_LISTED, _MAX_DOUBTS = 32, 4


class Catalog:
    """What one variable can select."""

    def __init__(
        self, devices: Sequence[Device], idle: Sequence[Device] = (), indices: dict[int, Device] | None = None
    ) -> None:
        self.devices = list(devices)
        if indices is None:
            indices = {device.index: device for device in devices if device.index is not None}
        self.indices = indices
        # What `all` stands for.
        self.members = [*devices, *idle]
        # Why a selector that matches nothing may still be right.
        self.doubt = _doubts(devices)
        self.table: dict[Key, list[Device]] = {index: [device] for index, device in indices.items()}
        self.add(devices)
        self.add([device for device in idle if device.bdf not in self.table])

    def add(self, devices: Iterable[Device]) -> None:
        for device in devices:
            for key in device.keys:
                self.table.setdefault(key, []).append(device)

    def find(self, keys: Iterable[Key]) -> list[Device]:
        return list(dict.fromkeys(device for key in keys for device in self.table.get(key, ())))

    def choices(self) -> str:
        numbers = {device: f"{index} = " for index, device in self.indices.items()}
        usable = [device for device in self.devices if not device.foreign]
        valid = [numbers.get(device, "") + device.label for device in usable[:_MAX_LISTED]]
        if len(usable) > _MAX_LISTED:
            valid.append(f"and {len(usable) - _MAX_LISTED} more in `devhook list`")
        return ", ".join(valid) or "`devhook list`; this host offers none"


def _doubts(devices: Sequence[Device]) -> str:
    return "; ".join(list(dict.fromkeys(device.doubt for device in devices if device.doubt))[:_MAX_DOUBTS])


def choose(scan: Scan, terms: Terms, peers: Peers) -> Choice:
    catalog, mode = Catalog(scan.devices, scan.idle), INJECT if terms.may_inject else VERIFY
    return merged([select(selection, catalog, terms, mode) for selection in terms.selections])


def withholds(device: Device, terms: Terms, peers: Peers) -> Finding | None:
    return terms.withheld(device, "policy denies it") if terms.denies(device) else None


def needs(device: Device, scan: Scan, terms: Terms) -> Edits:
    label = device.label
    return Edits(tuple([(label, node) for node in device.nodes]))


def select(selection: Selection, catalog: Catalog, terms: Terms, mode: str) -> Choice:
    keys = selection.keys
    if mode != INJECT:
        # A path or a CDI name is addressed to someone else.
        keys = tuple(key for key in keys if not (str(key).startswith("/") or "=" in str(key)))
    unknown = [key for key in keys if key not in catalog.table]
    excluded, named = set(catalog.find(selection.excluded)), catalog.find(selection.named)
    findings = [_unknown(selection, unknown, catalog, mode)] if unknown else []
    if selection.flaw:
        findings.append(BAD_REQUEST.finding(str(selection), selection.flaw, "write `all`, or fewer entries"))
    reading = selection.reading
    if not reading and named and excluded.issuperset(named):
        both = shorten(", ".join(device.name for device in named))
        reading = f"it both names and excludes {both}, and the exclusion wins"
    if reading:
        findings.append(REQUEST_READING.finding(str(selection), reading, "write only what you mean to get"))
    members = catalog.members if selection.all else ()
    return Choice(
        mode,
        named=tuple(device for device in named if device not in excluded),
        implied=tuple([device for device in members if device not in excluded and terms.offers(device)]),
        # A default of `none` takes away nothing that the container can open.
        scope=() if selection.is_default and selection.none else tuple(catalog.members),
        findings=tuple(findings),
        unmatched=len(unknown),
        selections=(selection,),
    )


def _unknown(selection: Selection, keys: list[Key], catalog: Catalog, mode: str) -> Finding:
    listed = shorten(", ".join(repr(shorten(str(key), 60)) for key in keys), 400)
    subject = f"{selection.variable} entry {listed}"
    unread = _doubts(catalog.devices)
    if mode != INJECT and unread and not selection.all:
        return UNREADABLE.finding(subject, f"it is not verified: {unread}", "start it again; dmesg", WARN)
    if mode != INJECT and (catalog.doubt or selection.all):
        reason = catalog.doubt or "it stands beside `all`"
        return BAD_REQUEST.finding(subject, f"it is not verified: {reason}", level=NOTE)
    text = f"cannot be resolved: {catalog.doubt}" if catalog.doubt else "no such device"
    return BAD_REQUEST.finding(subject, text, catalog.choices(), cause=f"{shorten(listed, 60)}: {text}")


def merged(choices: Sequence[Choice]) -> Choice:
    """What several variables choose between them."""
    if len(choices) < 2:
        return choices[0] if choices else Choice(OBSERVE)
    return Choice(
        choices[0].mode,
        named=tuple(dict.fromkeys(device for choice in choices for device in choice.named)),
        implied=tuple(dict.fromkeys(device for choice in choices for device in choice.implied)),
        scope=tuple(dict.fromkeys(device for choice in choices for device in choice.scope)),
        findings=tuple(finding for choice in choices for finding in choice.findings),
        unmatched=sum(choice.unmatched for choice in choices),
        selections=tuple(selection for choice in choices for selection in choice.selections),
    )


def has_unknown_keys(selection: Selection, devices: Sequence[Device]) -> bool:
    """Whether it names something that only a scan of the whole bus could explain."""
    names = {key for key in selection.keys if isinstance(key, str)}
    return bool(names and names.difference(key for device in devices for key in device.keys))


def shortfall(terms: Terms, key: str, found: int, things: str, level: str = "") -> tuple[Finding, ...]:
    """`found` counts what the host has, whoever holds it."""
    if found >= terms.expect[key]:
        return ()
    text = f"it has {found} of the {terms.expect[key]} expected {things}"
    remedy = f"compare `devhook list` with lspci, or change expect.{key} in {terms.policy_name}"
    return (EXPECT.finding(HOST, text, remedy, level, cause=f"the host has{text[6:]}"),)
