"""From facts to grants: ask each family what the request means, and pass on what it asks of the others."""

from devhook.errors import NOTE, REFUSE, Finding
from devhook.families import family_named
from devhook.inventory.facts import Facts
from devhook.model.checks import UNREADABLE, in_flux
from devhook.model.device import Device
from devhook.model.grant import ACCELERATOR, DEFER, INJECT, OBSERVE, Choice, Grant, Peers, Scan, Terms
from devhook.model.selection import Selection
from devhook.plan.granting import make_grant


def plan_grants(facts: Facts) -> list[Grant]:
    peers, grants = peers_of(facts), []
    referred: list[Device] = []
    brought: set[str] = set()
    needed = {
        role for terms, scan in facts.values() if terms.selections or terms.needed for role in scan.needs
    }
    asked = {role for t, scan in facts.values() if t.selections and not t.by_default for role in scan.needs}
    for name, (terms, scan) in facts.items():
        family = family_named(name)
        if scan.failure:
            matters = terms.selections or terms.hides or terms.holding or family.role in needed
            failure = scan.failure if matters else scan.failure._replace(level=NOTE)
            is_asked = (terms.selections and not terms.by_default) or family.role in asked
            choice = Choice(DEFER if is_asked else OBSERVE)
            grants.append(Grant(name, terms, scan, choice, {}, (), (), (failure,), (), (), {}))
            continue
        own = tuple(device for device in referred if device.kind in family.kinds)
        peers = peers._replace(referred=own, all_brought=family.role in brought)
        choice = _as_pinned(name, family.steps().choose(scan, terms, peers), scan, terms)
        referred += choice.referred
        brought.update(filter(None, [choice.brings]))
        if family.role == ACCELERATOR:
            peers = peers._replace(
                anchors=peers.anchors + (choice.devices if choice.anchors is None else choice.anchors)
            )
        grants.append(_with_covers(make_grant(family, terms, scan, choice, peers)))
    return grants


def peers_of(facts: Facts) -> Peers:
    devices: dict[str, tuple[Device, ...]] = {}
    selections: dict[str, tuple[Selection, ...]] = {}
    for name, (terms, scan) in facts.items():
        role = family_named(name).role
        devices[role] = devices.get(role, ()) + scan.devices
        selections[role] = selections.get(role, ()) + terms.selections
    return Peers(devices, selections=selections)


def _as_pinned(family: str, choice: Choice, scan: Scan, terms: Terms) -> Choice:
    """Choosing again would let a device that has left since drop out of `all`, or shift the indices."""
    pinned = (terms.target.pinned or {}).get(family)
    if pinned is None:
        return choice
    present = {device.label: device for device in scan.devices}
    named, implied = (tuple(present[label] for label in labels if label in present) for labels in pinned)
    gone = [_why_gone(label, scan) for part in pinned for label in part if label not in present]
    if choice.mode != INJECT:  # Another family's variable may have named only what has gone.
        mode = DEFER if gone and choice.mode == OBSERVE else choice.mode
        return choice._replace(mode=mode, findings=(*choice.findings, *gone))
    findings = (*(finding for finding in choice.findings if finding.level != REFUSE), *gone)
    return choice._replace(named=named, implied=implied, findings=findings, unmatched=len(gone))


def _why_gone(label: str, scan: Scan) -> Finding:
    """A device that cannot be read may have lost its name, and still be there."""
    faults = (
        fault for device in scan.devices if device.bdf and device.bdf in label for fault in device.faults
    )
    unread = (fault for fault in faults if fault.check == UNREADABLE.id)
    return next(unread, in_flux(label, "it has gone during this start"))


def _with_covers(grant: Grant) -> Grant:
    plan_covers = family_named(grant.family).steps().covers
    if not plan_covers or not (grant.choice.mode == INJECT or grant.terms.hides) or grant.terms.target.by_cdi:
        return grant
    covers, hidden = plan_covers(grant)
    return grant._replace(covers=covers, hidden=hidden)
