"""What a node is drained for: faults seen in a device, which no user and no policy file can cause."""

from collections.abc import Mapping
from typing import NamedTuple

from devhook.errors import REFUSE, Finding
from devhook.families import FAMILIES, all_checks, family_named
from devhook.families.allocation import allocated
from devhook.inventory import Inventory
from devhook.model.checks import EXPECT, HOST, LINK_DEGRADED, UNREADABLE
from devhook.model.grant import ADAPTER
from devhook.plan.survey import Survey, host_findings, survey_host
from devhook.policy import Policy


class Health(NamedTuple):
    faults: list[Finding]
    # What could not be read, which is no reason to drain and none to resume.
    doubts: list[Finding]


def examine(inventory: Inventory, policy: Policy, with_expect: bool, job: Mapping[str, str] | None) -> Health:
    """With a job's variables, only of the devices that it was allocated."""
    families = [f.name for f in FAMILIES if job is None or f.role == ADAPTER or job.get(f.job_variable)]
    survey = survey_host(inventory, policy, only=families)
    found = [each for each in host_findings(inventory, survey, policy) if each.level == REFUSE]
    if job is not None:
        subjects = {HOST, *_jobs_subjects(survey, job)}
        found = [each for each in found if each.subject in subjects]
    draining = {check.id for check in all_checks() if check.drains}

    def drains(finding: Finding) -> bool:
        if finding.check in (EXPECT.id, LINK_DEGRADED.id) or finding.subject == HOST:
            return with_expect and finding.check in (*draining, EXPECT.id, LINK_DEGRADED.id)
        return finding.check in draining

    return Health(list(filter(drains, found)), [each for each in found if each.check == UNREADABLE.id])


def _jobs_subjects(survey: Survey, job: Mapping[str, str]) -> set[str]:
    subjects = set()
    for grant in survey.grants:
        family = family_named(grant.family)
        # Adapters that are no GRES are every job's.
        ids = job.get(family.job_variable, "")
        devices = allocated(grant.scan.devices, ids) if ids else grant.held
        if devices is None:
            devices = (
                grant.held
            )  # One that it was allocated has gone altogether, so the rest cannot be told apart.
        for device in devices:
            subjects |= {family.every_device, device.label, *(fault.subject for fault in device.faults)}
    return subjects
