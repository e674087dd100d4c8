"""From scans to grants: work out what each family's request means, and pass on what it asks of others."""

from collections.abc import Iterator

from devhook.families import family_named
from devhook.families.interface import Family
from devhook.inventory import every_device
from devhook.model.caller import NOBODY
from devhook.model.checks import Finding
from devhook.model.device import Device, Node
from devhook.model.grant import ACCELERATOR, Choice, Edits, Grant, Peers, Scan, Scans, Terms
from devhook.model.selection import Selection
from devhook.plan.granting import make_grant
from devhook.plan.selection import as_pinned, merged, select
from devhook.plan.target import Scheduler


def plan_grants(scans: Scans, scheduler: Scheduler) -> list[Grant]:
    peers, grants = peers_of(scans), []
    passed_on: list[tuple[str, Selection]] = []
    for name, (terms, scan) in scans.items():
        family = family_named(name)
        if terms.surveying and not scan.failure:
            alone = (Choice(named=(device,)) for device in every_device(scans, name))
            grants += [make_grant(family, terms, scan, choice, peers) for choice in alone]
            continue
        more = [selection for role, selection in passed_on if role == family.role]
        if more or (terms.selections and scan.selections is not None):
            terms = terms.asking((*(terms.selections if scan.selections is None else scan.selections), *more))
        if scan.failure:
            matters = terms.stance.asker or terms.hides or terms.holding
            grants.append(Grant(name, terms, scan, Choice(), Edits(findings=(scan.failure,) * bool(matters))))
            continue
        choice = _choose(family, terms, scan, peers)
        choice = choice._replace(findings=(*_from_scans(terms, scan, scans), *choice.findings))
        choice = scheduler.adjust(family, terms, scan, choice)
        passed_on += choice.passed_on
        if family.role == ACCELERATOR:
            own_gpus = _anchors(terms, scan, choice)
            peers = peers._replace(anchors=peers.anchors + own_gpus + choice.of_other_tasks * bool(own_gpus))
        grants.append(make_grant(family, terms, scan, choice, peers))
    return grants


def peers_of(scans: Scans) -> Peers:
    devices: dict[str, tuple[Device, ...]] = {}
    selections: dict[str, tuple[Selection, ...]] = {}
    for name, (terms, scan) in scans.items():
        role = family_named(name).role
        devices[role] = devices.get(role, ()) + scan.devices
        selections[role] = (*selections.get(role, ()), *(s for s in terms.selections if not s.is_default))
    return Peers(devices, selections)


def _choose(family: Family, terms: Terms, scan: Scan, peers: Peers) -> Choice:
    steps, choices = family.steps(), []
    for selection in terms.selections if terms.stance.giver != NOBODY else ():
        if selection.is_default and selection.auto and not peers.anchors:
            selection = selection._replace(auto=False, none=not selection.named)
        choice = select(selection, steps.catalog(scan, selection, peers), terms)
        if selection.auto and terms.stance.gives:
            from devhook.plan.auto import with_nearest

            choice = with_nearest(choice, str(selection), scan, terms, peers.anchors)
        if terms.stance.verifies and family.name in terms.caller.stock_hooks:
            # Unlike a device plugin, it was to give each device that `all` stands for.
            choice = choice._replace(named=choice.devices, implied=())
        choices.append(steps.refine(choice, selection, scan, terms, peers))
    pinned = (terms.caller.pinned or {}).get(family.name)
    return merged(choices) if pinned is None else as_pinned(merged(choices), pinned, scan)


def _from_scans(terms: Terms, scan: Scan, scans: Scans) -> Iterator[Finding]:
    """Yields what the family's own scan has to say, and why one that its answer depends on has failed."""
    yield from scan.findings
    for name, (_, other) in scans.items() if terms.stance.asker else ():
        if other.failure and family_named(name).role in scan.depends_on:
            yield other.failure


def _anchors(terms: Terms, scan: Scan, choice: Choice) -> tuple[Device, ...]:
    """Returns the accelerators that the container will compute on, whoever gives them."""
    stance, given = terms.stance, terms.spec.given
    # A job that names none has those that its scheduler lets it open.
    opens = given.reaches if ACCELERATOR in terms.caller.allocated and not stance.asker else given.holds

    def has(node: Node) -> bool:
        return opens(node) or given.has_own(node)

    wholes = (d for d in scan.devices if d.nodes and not d.part_of and all(map(has, scan.shared)))
    held = tuple(device for device in wholes if has(device.nodes[0]))
    if stance.gives:
        return choice.devices or held
    # An image's `all` stands for every device only where something will act on it.
    return choice.named or held or (choice.implied if stance.beside_tool or given.whole_dev else ())
