"""What takes a node out of service: faults seen in a device, which no user and no policy file can cause."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from devhook.container.waiting import await_nodes
from devhook.errors import REFUSE, Finding
from devhook.families import FAMILIES, all_checks, family_named
from devhook.families.allocation import readings
from devhook.families.reports import reports_of
from devhook.host import Host
from devhook.inventory import Inventory
from devhook.model.checks import EXPECT, HOST, LINK_DEGRADED, UNREADABLE
from devhook.model.device import Device
from devhook.model.grant import ADAPTER, NIC, Grant
from devhook.plan.survey import Survey, host_findings, survey_host
from devhook.policy import Policy


class Health(NamedTuple):
    faults: list[Finding]
    # What could not be read, which is no reason to drain and none to resume.
    doubts: list[Finding]
    # The subjects that no doubt bears on, since all of them are about other families.
    beyond_doubt: set[str]


def examine(inventory: Inventory, policy: Policy, with_expect: bool, job: Mapping[str, str] | None) -> Health:
    """With a job's variables, only of the devices that it was allocated."""
    families = [
        f.name for f in FAMILIES if job is None or f.role in (ADAPTER, NIC) or job.get(f.job_variable)
    ]
    survey = survey_host(inventory, policy, only=families)
    if absent := [node for each in survey.verdicts if each.in_service for node in each.grant.absent]:
        # A job has no privilege to make the nodes that are made on demand, so it is done for it here.
        await_nodes(absent)
        survey = survey_host(inventory, policy, only=families, has_waited=True)
    found = [each for each in host_findings(inventory, survey, policy) if each.level == REFUSE]
    if job is not None:
        subjects = {HOST, *_jobs_subjects(inventory.host, survey, job)}
        found = [each for each in found if each.subject in subjects]
    draining = {check.id for check in all_checks() if check.drains}

    slow = _slower_than_siblings(survey)

    def drains(finding: Finding) -> bool:
        # A shortfall may be the policy's mistake, which one push would bring to every node.
        if finding.check in (EXPECT.id, LINK_DEGRADED.id) or finding.subject == HOST:
            is_asked = with_expect and finding.check in (*draining, EXPECT.id, LINK_DEGRADED.id)
            return is_asked or finding in slow
        return finding.check in draining

    doubts = [each for each in found if each.check == UNREADABLE.id]
    return Health(list(filter(drains, found)), doubts, _beyond_doubt(survey, doubts))


def _slower_than_siblings(survey: Survey) -> set[Finding]:
    """What refuses a start for a link's rate, where another of the node's links shows that it can be had."""
    proven = {
        verdict.grant.family
        for verdict in survey.verdicts
        if verdict.in_service
        and reports_of(family_named(verdict.grant.family)).has_expected_rate(
            verdict.details, verdict.grant.terms
        )
    }
    of_starts = (f for verdict in survey.verdicts if verdict.grant.family in proven for f in verdict.findings)
    return {finding for finding in of_starts if finding.check == LINK_DEGRADED.id}


def _beyond_doubt(survey: Survey, doubts: list[Finding]) -> set[str]:
    doubted = {doubt.subject for doubt in doubts}
    by_family = [_subjects(grant, grant.scan.devices) for grant in survey.grants]
    if doubted.difference(*by_family):
        return set()
    return {subject for subjects in by_family if subjects.isdisjoint(doubted) for subject in subjects}


def _jobs_subjects(host: Host, survey: Survey, job: Mapping[str, str]) -> set[str]:
    subjects = set()
    for grant in survey.grants:
        family = family_named(grant.family)
        # Without the family's lines in gres.conf, there is no telling which devices the ids mean.
        ids = job.get(family.job_variable, "") if family.gres else ""
        found = readings(host, grant.scan.devices, family.gres, ids, job)
        # Adapters that are no GRES are every job's. Once an allocated device has gone, ids tell nothing.
        subjects |= _subjects(grant, set().union(*found) or grant.held)
    return subjects


def _subjects(grant: Grant, devices: Iterable[Device]) -> set[str]:
    """What findings about these devices are said of."""
    every = family_named(grant.family).every_device
    return {name for d in devices for name in (every, d.label, *(fault.subject for fault in d.faults))}
