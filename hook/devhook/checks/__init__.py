"""The one verdict. Every route and command runs these checks, which read nothing but their arguments."""

from collections.abc import Iterable

from devhook.checks.shared import SHARED
from devhook.errors import IGNORE, NODE, REFUSE, WARN, Finding
from devhook.families import family_named
from devhook.model.grant import OBSERVE, Grant
from devhook.model.target import Target
from devhook.policy import Policy


def run_checks(grant: Grant) -> list[Finding]:
    if grant.scan.failure:
        return []
    checks = (*family_named(grant.family).steps().checks, *SHARED)
    return [finding for check in checks for finding in check(grant)]


def judge(grant: Grant, policy: Policy, strict: bool = False) -> list[Finding]:
    """All that there is to say of a grant, each finding with its level and a remedy that suits its reader."""
    found = with_levels((*grant.findings, *run_checks(grant)), policy, strict, grant.choice.mode == OBSERVE)
    return [for_reader(finding, grant.terms.target) for finding in found]


def with_levels(
    findings: Iterable[Finding], policy: Policy, strict: bool = False, unasked: bool = False
) -> list[Finding]:
    leveled = []
    for finding in dict.fromkeys(findings):
        level = finding.level or policy.levels[finding.check]
        if unasked and level == REFUSE and not finding.level and finding.check not in policy.checks:
            level = WARN  # A family's own key for the level never spoke of containers that ask for nothing.
        if level != IGNORE:
            leveled.append(finding._replace(level=REFUSE if strict and level == WARN else level))
    return leveled


def for_reader(finding: Finding, target: Target) -> Finding:
    """On a cluster, whoever starts a container cannot mend its node."""
    if finding.fault != NODE or not finding.remedy or not (target.under_slurm or target.in_pod):
        return finding
    return finding._replace(remedy=f"send this to the cluster's admin, who can try: {finding.remedy}")
