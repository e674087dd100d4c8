"""For a family whose variable is in containers that work without devhook.

They run on hosts with no such device, or beside a tool that gives the devices. There the variable is
advisory: devhook adds and hides nothing, and what it finds only warns.
"""

from collections.abc import Callable, Iterable

from devhook.errors import REFUSE, Finding
from devhook.families.defaults import Catalog, select
from devhook.families.interface import Family, Undecided
from devhook.model.checks import BAD_REQUEST, HOST, REQUEST_READING, UNREADABLE, unreadable
from devhook.model.device import Device
from devhook.model.grant import INJECT, VERIFY, Choice, Terms


def was_given(family: Family, terms: Terms, prefix: str) -> bool:
    """Whether the spec has such a node from another tool. Those tools serve privileged containers too."""
    target = terms.target
    return family.name not in target.cdi_families and any(p.startswith(prefix) for p in target.given.paths)


def stands_aside(
    family: Family,
    terms: Terms,
    is_served: bool,
    has_hardware: Callable[[], bool],
    means_others: Callable[[], bool] = lambda: False,
) -> bool:
    """The family has a `mode` setting, and its name is its key under [expect]."""
    target, mode = terms.target, terms.settings["mode"]
    if target.by_cdi or family.name in (target.pinned or ()):
        return False  # devhook has promised devices, even if the last of them has gone since.
    if mode == "verify" or not terms.may_inject or (is_served and mode == "auto"):
        return True
    try:
        return not (terms.expect[family.name] or has_hardware()) or (mode == "auto" and means_others())
    except OSError as error:
        raise Undecided(unreadable(HOST, error)) from error


def any_is_broken(devices: Iterable[Device]) -> bool:
    """A function that cannot be read may be none of the family's."""
    faults = [fault for device in devices for fault in device.faults]
    if faults and all(fault.check == UNREADABLE.id for fault in faults):
        raise Undecided(faults[0])
    return bool(faults)


def choose(family: Family, catalog: Catalog, terms: Terms) -> Choice:
    (selection,) = terms.selections
    if not terms.advisory:
        return select(selection, catalog, terms, INJECT)
    choice = select(selection, catalog, terms, VERIFY)
    findings = _passed_over(choice.findings)
    if choice.unmatched and not (catalog.devices or selection.all):
        text = f"this host has no {family.noun}, so it gives nothing"
        findings = (REQUEST_READING.finding(str(selection), text, "unset it, or use another host"),)
    return choice._replace(implied=(), findings=findings)


def _passed_over(findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
    """With only a warning for each entry that names nothing."""
    return tuple(
        each._replace(check=REQUEST_READING.id, level="")
        if (each.check, each.level) == (BAD_REQUEST.id, REFUSE)
        else each
        for each in findings
    )
