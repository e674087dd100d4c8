"""A plan: every family's grant, and the verdict on them."""

from collections.abc import Sequence

from devhook.checks import for_reader, judge, lowered, with_levels
from devhook.errors import NOTE, REFUSE, WARN, Finding, Refusal, shorten
from devhook.families import family_named
from devhook.model.grant import VERIFY, Grant
from devhook.policy import Policy
from devhook.request import Request


class Plan:
    def __init__(
        self, request: Request, policy: Policy, grants: Sequence[Grant] = (), more: Sequence[Finding] = ()
    ) -> None:
        self.request, self.policy, self.grants = request, policy, tuple(grants)
        self._by_grant = [judge(grant, policy, request.strict) for grant in grants]
        of_grants = dict.fromkeys(finding for found in self._by_grant for finding in found)
        self.findings = [
            *of_grants,
            *self._for_reader(with_levels(more, policy, request.strict, not request)),
        ]
        if not policy.enforce:
            self.findings = [lowered(finding) for finding in self.findings]
        self.problems = self.at_level(REFUSE)
        self.warnings = [finding.sentence() for finding in self.at_level(WARN)]
        self.notes = [finding.sentence() for finding in self.at_level(NOTE)]

        self.devices = [
            d for g in grants for d in (g.choice.named if g.choice.mode == VERIFY else g.choice.devices)
        ]
        self.nodes = {path: node for grant in grants for path, (_, node) in grant.nodes.items()}
        self.files = [file for grant in grants for file in grant.files]
        self.covers = {directory: kept for grant in grants for directory, kept in grant.covers.items()}
        self.audits = [audit for grant in grants for audit in grant.audits]
        self.absent = [node for grant in grants for node in grant.absent]

    def _for_reader(self, findings: Sequence[Finding]) -> list[Finding]:
        return [for_reader(f, self.grants[0].terms.target) if self.grants else f for f in findings]

    def at_level(self, level: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == level]

    def refusal(self) -> Refusal:
        """Its summary ends with the cause, since Kubernetes shows no more than the first line."""
        problems = self.problems
        shares = [
            _share(grant, [finding for finding in found if finding.level == REFUSE])
            for grant, found in zip(self.grants, self._by_grant, strict=True)
            if any(finding.level == REFUSE for finding in found)
        ]
        of_grants = {finding for found in self._by_grant for finding in found}
        if shares and all(shares) and of_grants.issuperset(problems):
            outcome = " and ".join(shares)
        else:
            outcome = (
                f"not get all that it needs for {self.request}" if self.request else "not have usable devices"
            )
        cause = shorten(problems[0].cause or f"{shorten(problems[0].subject, 60)}: {problems[0].text}", 200)
        others = f", and {len(problems) - 1} more" if len(problems) > 1 else ""
        return Refusal(f"it would {outcome} ({cause}{others})", problems)


def _share(grant: Grant, problems: list[Finding]) -> str:
    """How many of a family's devices are whole, or "" if the trouble is not with single devices."""
    choice, labels = grant.choice, {device.label for device in (*grant.held, *grant.choice.devices)}
    subjects = {problem.subject for problem in problems}
    if not choice.selections or len(subjects - labels) > choice.unmatched:
        return ""
    noun, asked = family_named(grant.family).noun, " ".join(map(str, choice.selections))
    whole, wanted = len(labels - subjects), len(labels) + choice.unmatched
    return (
        f"get {whole} of the {wanted} {noun}s in {asked}"
        if wanted > 1
        else f"not get the whole {noun} in {asked}"
    )
