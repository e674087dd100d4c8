"""The checks that every route and command runs. They read nothing but their arguments."""

from devhook.checks import links, shared
from devhook.families import family_named
from devhook.model.checks import Finding
from devhook.model.grant import Observation


def run_checks(seen: Observation) -> list[Finding]:
    """Returns all that there is to say of one family, from choosing its devices onwards."""
    findings = [*seen.grant.edits.findings, *seen.findings]
    if not seen.scan.failure:
        own = family_named(seen.grant.family).steps().checks
        checks = (*(links.CHECKS if seen.scan.network else ()), *own, *shared.CHECKS)
        findings += [finding for check in checks for finding in check(seen)]
    return [*findings, *links.unsaid(seen.condition, findings), *seen.image.findings]
