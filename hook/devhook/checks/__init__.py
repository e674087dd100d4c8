"""The one verdict. Every route and command runs these checks, which read nothing but their arguments."""

from collections.abc import Iterable

from devhook.checks.inside import by_others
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
    is_unasked = grant.choice.mode == OBSERVE or grant.terms.only_warns
    findings = (*grant.findings, *run_checks(grant))
    found = with_levels(
        map(by_others, findings) if grant.terms.advisory else findings, policy, strict, is_unasked
    )
    return [for_reader(finding, grant.terms.target) for finding in found]


def with_levels(
    findings: Iterable[Finding], policy: Policy, strict: bool = False, unasked: bool = False
) -> list[Finding]:
    leveled = []
    for finding in dict.fromkeys(findings):
        level = finding.level or policy.levels[finding.check]
        if unasked and level == REFUSE and (finding.level or finding.check not in policy.checks):
            level = WARN  # Only [checks] speaks of devices that no variable of the container's asks for.
        if level != IGNORE:
            leveled.append(finding._replace(level=REFUSE if strict and level == WARN else level))
    return leveled


def for_reader(finding: Finding, target: Target) -> Finding:
    """On a cluster, whoever starts a container cannot mend its node."""
    if finding.fault != NODE or not finding.remedy or not (target.under_slurm or target.in_pod):
        return finding
    return finding._replace(remedy=f"send this to the cluster's admin, who can try: {finding.remedy}")


def lowered(finding: Finding) -> Finding:
    """As it is under `enforce = false`."""
    if finding.level != REFUSE:
        return finding
    return finding._replace(
        level=WARN, text=f"{finding.text}, which would refuse the start but for enforce = false"
    )
