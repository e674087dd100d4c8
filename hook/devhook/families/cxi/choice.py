"""Which Slingshot NICs a request means."""

from collections.abc import Callable, Sequence

from devhook.errors import WARN, Finding, shorten
from devhook.families import lenient
from devhook.families.affinity import closeness, nearest, undecided
from devhook.families.cxi import CXI
from devhook.families.cxi.links import Link
from devhook.families.defaults import Catalog, shortfall
from devhook.model.checks import AFFINITY, BAD_REQUEST
from devhook.model.device import Device
from devhook.model.grant import OBSERVE, Choice, Peers, Scan, Terms
from devhook.model.selection import Selection

# libfabric uses only the NICs in the first. Slurm lists in the second those on which it made a service.
FILTER_VARIABLE, _SLURMS_VARIABLE = "FI_CXI_DEVICE_NAME", "SLINGSHOT_DEVICES"


def choose(scan: Scan, terms: Terms, peers: Peers) -> Choice:
    if not terms.selections:
        return Choice(OBSERVE)
    catalog, (selection,) = Catalog(scan.devices, scan.idle), terms.selections
    choice = _in_unknown_step(lenient.choose(CXI, catalog, terms), scan, terms)
    if terms.advisory or not (selection.all or selection.auto):
        return choice
    if selection.all:
        return choice._replace(findings=choice.findings + missing_nics(scan, terms))
    if selection.is_default and not peers.anchors:
        return choice
    excluded = catalog.find(selection.excluded)
    pool = [nic for nic in catalog.members if nic not in excluded and terms.offers(nic)]
    implied, findings = _nearest_nics(selection, pool, scan, terms, peers.anchors)
    # A card that has left the bus may have been the nearest, or may not.
    missing = missing_nics(scan, terms, WARN)
    return choice._replace(implied=tuple(implied), findings=(*choice.findings, *findings, *missing))


def _in_unknown_step(choice: Choice, scan: Scan, terms: Terms) -> Choice:
    if not scan.facts.about_step:
        return choice
    if terms.target.given.whole_dev:
        # Each task has its own NICs there, and one that the hook's task is denied may be a fellow's.
        if not any(nic.foreign for nic in choice.named):
            return choice
        choice = choice._replace(named=tuple(nic for nic in choice.named if not nic.foreign))
    return choice._replace(findings=choice.findings + scan.facts.about_step)


def missing_nics(scan: Scan, terms: Terms, level: str = "") -> tuple[Finding, ...]:
    return shortfall(terms, "cxi", sum(bool(nic.nodes) for nic in scan.devices), "Slingshot NICs", level)


def _nearest_nics(
    selection: Selection, pool: list[Device], scan: Scan, terms: Terms, anchors: Sequence[Device]
) -> tuple[list[Device], list[Finding]]:
    subject = str(selection)
    if not anchors:
        remedy = "request GPUs too, or name the NICs"
        return [], [BAD_REQUEST.finding(subject, "the container has no GPU to be near", remedy)]
    if not pool:
        return [], [BAD_REQUEST.finding(subject, "there is no Slingshot NIC to choose from", "devhook list")]
    if bound := [nic for nic in pool if nic.name in scan.facts.bound_to_tasks]:
        return bound, []  # Slurm has chosen for each task.
    # A broken function is chosen like any other, and refuses: a further one would be slow in silence.
    for variable in (FILTER_VARIABLE, _SLURMS_VARIABLE):
        names = terms.words(variable)
        pool = [nic for nic in pool if nic.name in names] or pool
    pool = _prefer(pool, lambda nic: not (nic.facts and nic.facts.virtual))
    working = _prefer(pool, lambda nic: scan.facts.links.get(nic.name, Link()).may_be_up)

    chosen: set[Device] = set()
    guesses = []
    for anchor in anchors:
        rank, found = nearest(anchor, working, {})
        chosen.update(found)
        if len(found) > 1 and not rank[0]:
            guesses.append(f"the PCI tree does not show which of {_names(found)} is nearest, so it gets each")
        for nic in (nic for nic in pool if closeness(anchor, nic, {}) > rank):
            why = scan.facts.links[nic.name].error or "its link is down"
            guesses.append(f"it gets {_names(found)} in place of the nearer {nic.name}: {why}")
    findings = [AFFINITY.finding(subject, text, "name the NICs") for text in dict.fromkeys(guesses)]
    findings = [finding for anchor in anchors for finding in undecided(anchor, working, {})] or findings
    return [nic for nic in working if nic in chosen], findings


def _prefer(nics: list[Device], wanted: Callable[[Device], bool]) -> list[Device]:
    return list(filter(wanted, nics)) or nics


def _names(nics: Sequence[Device]) -> str:
    return shorten(", ".join(nic.name for nic in nics))
