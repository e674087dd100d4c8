"""From one variable's selectors to the devices that they mean."""

from collections.abc import Collection, Iterable, Sequence

from devhook.errors import shorten
from devhook.families.catalog import Catalog, doubts
from devhook.model.checks import (
    BAD_REQUEST,
    DEGRADED,
    REMARK,
    REQUEST_READING,
    TRY_AGAIN,
    UNREADABLE,
    Finding,
    in_flux,
)
from devhook.model.device import Device, device_label
from devhook.model.grant import Choice, Scan, Terms
from devhook.model.selection import Key, Selection


def select(selection: Selection, catalog: Catalog, terms: Terms) -> Choice:
    keys, gives = selection.keys, terms.stance.gives
    if not gives:
        # A path or a CDI name is addressed to someone else.
        keys = tuple(key for key in keys if not (str(key).startswith("/") or "=" in str(key)))
    gone = terms.remembered.difference(selection.named)
    unknown = [key for key in keys if key not in catalog.table and key not in gone]
    excluded, named = set(catalog.find(selection.excluded)), catalog.find(selection.named)
    findings = [_unknown(selection, unknown, catalog, gives)] if unknown else []
    reading = selection.reading
    if not reading and named and excluded.issuperset(named):
        both = shorten(", ".join(device.name for device in named))
        reading = f"it both names and excludes {both}, and the exclusion wins"
    if reading:
        findings.append(REQUEST_READING.finding(str(selection), reading, "write only what you mean to get"))
    return Choice(
        named=tuple(device for device in named if device not in excluded),
        implied=tuple(on_offer(catalog.members, excluded, terms)) if selection.all else (),
        excluded=tuple(excluded),
        # A default of `none` takes away nothing that the container can open.
        scope=() if selection.is_default and selection.none else tuple(catalog.members),
        findings=tuple(findings),
        unmatched=len(unknown),
    )


def on_offer(devices: Iterable[Device], excluded: Collection[Device], terms: Terms) -> list[Device]:
    """Returns those that `all` stands for, and among which `auto` chooses."""
    return [d for d in devices if not d.by_name_only and d not in excluded and terms.offers(d)]


def _unknown(selection: Selection, keys: list[Key], catalog: Catalog, gives: bool) -> Finding:
    listed = shorten(", ".join(repr(shorten(str(key), 60)) for key in keys), 400)
    subject, unread = f"{selection.variable} entry {listed}", doubts(catalog.devices)
    if not gives and unread and not selection.all:
        return UNREADABLE.finding(subject, f"it is not verified: {unread}", TRY_AGAIN)
    if not gives and (catalog.doubt or selection.all):
        reason = catalog.doubt or "it stands beside `all`"
        return BAD_REQUEST.meaning(REMARK).finding(subject, f"it is not verified: {reason}")
    text = f"cannot be resolved: {catalog.doubt}" if catalog.doubt else "no such device"
    return BAD_REQUEST.finding(subject, text, catalog.choices(), cause=f"{shorten(listed, 60)}: {text}")


def merged(choices: Sequence[Choice]) -> Choice:
    """Returns what several variables choose between them."""
    if len(choices) < 2:
        return choices[0] if choices else Choice()
    return Choice(
        named=tuple(dict.fromkeys(device for choice in choices for device in choice.named)),
        implied=tuple(dict.fromkeys(device for choice in choices for device in choice.implied)),
        excluded=tuple(device for choice in choices for device in choice.excluded),
        scope=tuple(dict.fromkeys(device for choice in choices for device in choice.scope)),
        findings=tuple(finding for choice in choices for finding in choice.findings),
        unmatched=sum(choice.unmatched for choice in choices),
        passed_on=tuple(each for choice in choices for each in choice.passed_on),
    )


def as_pinned(choice: Choice, pinned: list[list[str]], scan: Scan) -> Choice:
    """Returns the wrapper's choice. Choosing again would let a device that has left drop out of `all`."""
    present = {device.id: device for device in scan.devices}
    named, implied = (tuple(present[each] for each in ids if each in present) for ids in pinned)
    gone = [_why_gone(each, scan) for ids in pinned for each in ids if each not in present]
    findings = (*(each for each in choice.findings if each.check.effect in (DEGRADED, REMARK)), *gone)
    return choice._replace(named=named, implied=implied, findings=findings, unmatched=len(gone))


def _why_gone(device_id: str, scan: Scan) -> Finding:
    bdf, _, name = device_id.partition("/")
    # A device that cannot be read may have lost its name, and still be there.
    faults = (fault for device in scan.devices if bdf and device.bdf == bdf for fault in device.faults)
    unread = (fault for fault in faults if fault.check == UNREADABLE)
    return next(unread, in_flux(device_label(name, bdf), "it has gone during this start"))
