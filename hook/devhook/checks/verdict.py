"""The one rule. Nothing else says whether a finding refuses a container, warns it, or is only a note."""

from collections.abc import Iterable

from devhook.errors import IGNORE, NODE, NOTE, REFUSE, WARN, Problem
from devhook.model.caller import (
    BY_ALLOCATION,
    BY_DEFAULT,
    BY_OPTION,
    BY_VARIABLE,
    BY_VOLUME,
    NOBODY,
    START,
    Caller,
    Stance,
)
from devhook.model.checks import BROKEN, DEGRADED, GRANTED_BY_OTHERS, PARTIAL, REMARK, UNKNOWN, Finding
from devhook.policy import Policy

_COLUMNS = {BY_VARIABLE: 0, BY_ALLOCATION: 0, BY_OPTION: 1, BY_VOLUME: 2, BY_DEFAULT: 2}
_RULE = {
    BROKEN: (REFUSE, REFUSE, WARN),
    PARTIAL: (REFUSE, WARN, WARN),
    DEGRADED: (WARN, WARN, WARN),
    REMARK: (NOTE, NOTE, NOTE),
}


def verdict(
    findings: Iterable[Finding],
    stance: Stance,
    policy: Policy,
    caller: Caller,
    strict: bool = False,
    unused: frozenset[str] = frozenset(),
) -> list[Problem]:
    """Returns each finding that is not ignored, with its level and a remedy that suits its reader."""
    problems = []
    for finding in dict.fromkeys(findings):
        check, text, remedy = finding.check, finding.text, finding.remedy
        origin = finding.origin or stance.asker or BY_VOLUME
        if check.effect == UNKNOWN:
            level = REFUSE if stance.serves and origin == BY_VARIABLE else WARN
        else:
            level = _RULE[check.effect][_COLUMNS[origin]]
        if check.effect in (BROKEN, PARTIAL) and origin in (BY_ALLOCATION, BY_OPTION, BY_VOLUME):
            check = GRANTED_BY_OTHERS.blaming(check.fault)
        if check.adjustable:
            level = policy.checks.get(check.id, level)
        if strict and level == WARN:
            level = REFUSE
        # That a device is degraded is nothing to a job whose own settings leave it out.
        if (
            level == WARN
            and finding.check.effect == DEGRADED
            and unused.issuperset(finding.device.split(" "))
        ):
            level = NOTE
        if level == REFUSE and caller.purpose == START and not policy.enforce:
            level, text = WARN, f"{text}, which would refuse the start but for enforce = false"
        if remedy and check.fault == NODE:
            remedy = caller.advice.for_admin + remedy
        if level != IGNORE:
            more = finding.cause, finding.device, check.drains
            problems.append(Problem(finding.subject, text, remedy, check.id, check.fault, level, *more))
    return problems


def strongest(stances: Iterable[Stance]) -> Stance:
    """Returns the stance by which the start as a whole is judged."""
    ranked = sorted(
        stances, key=lambda stance: (stance.serves, stance.asker == BY_VARIABLE, bool(stance.asker))
    )
    return ranked[-1] if ranked else Stance(NOBODY, "")
