"""Holds what a start came to against what the model expects."""

from dataclasses import dataclass

from tests.support.crashes import crashes

from .faults import Unreadable
from .model import Expectation
from .probe import read_sight
from .standing import VERIFIES

WHOLE, WARNED, REFUSED = "whole", "rightly warned", "rightly refused"
PARTIAL, FALSE_REFUSAL, CRASH, HOST_CHANGED = "partial", "false refusal", "crash", "host changed"
FAILURES = (PARTIAL, FALSE_REFUSAL, CRASH, HOST_CHANGED)
# By docs/checks.md.
REFUSING_CHECKS = (
    *("[device-node]", "[broken-device]", "[in-flux]", "[unreadable]", "[expect]"),
    *("[set-up]", "[bad-request]", "[unavailable]", "[withheld]", "[no-access]"),
)


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    # Whether the case's departing device did leave while devhook was at work.
    departed: bool = False
    host_changes: tuple = ()
    # What reached the host's logger, which hears what a runtime discards.
    log: str = ""
    # What the probe printed in each of a step's tasks after the first.
    later_tasks: tuple = ()
    # The families whose CDI spec lacks a device that was asked for, so that no engine would start it.
    unresolved: tuple = ()

    def warnings(self, *marks):
        """Those that have one of the marks."""
        lines = (line for line in self.log.splitlines() if "devhook: warning" in line)
        return "\n".join(line for line in lines if any(mark in line for mark in marks))


def judge(case, outcome):
    """The verdict and the reasons for it. Any start that runs with other than its due is partial."""
    if signs := crashes("\n".join((outcome.stdout, outcome.stderr, outcome.log))):
        return CRASH, signs
    if outcome.host_changes:
        return HOST_CHANGED, list(outcome.host_changes)
    expected = Expectation(case, outcome.departed, outcome.warnings("[unreadable]"))
    if outcome.unresolved:
        return judge_specs(case, expected, outcome)
    if read_sight(outcome.stdout).started:
        return judge_start(case, expected, outcome)
    if outcome.status == 0 or "devhook: refusing" not in outcome.stderr:
        return FALSE_REFUSAL, [f"it ended with status {outcome.status}, and no refusal"]
    if not case.enforce:
        return FALSE_REFUSAL, ["policy has enforce = false"]
    return judge_refusal(expected, outcome.stderr)


def judge_specs(case, expected, outcome):
    if not case.has_fresh_specs:
        return FALSE_REFUSAL, ["the specs of a sound host leave out a device"]
    unreadable = (fault for fault in case.faults if isinstance(fault, Unreadable))
    if said := [fault for fault in unreadable if all(word in outcome.stderr for word in fault.words)]:
        return REFUSED, [f"`devhook cdi` cannot read {fault.path}" for fault in said]
    shares = [share for share in expected.shares if share.family in outcome.unresolved]
    if sound := [share.family.name for share in shares if share.granted and not (share.must or share.may)]:
        return FALSE_REFUSAL, [f"the spec for {name} leaves out a sound device" for name in sound]
    return REFUSED, [cause.why for share in shares for cause in share.must + share.may]


def judge_refusal(expected, refusal):
    causes = expected.must_refuse + expected.may_refuse
    if named := [cause.why for cause in causes if cause.is_named_in(refusal)]:
        return REFUSED, named
    return FALSE_REFUSAL, [f"it does not say that {cause.why}" for cause in causes] or ["it had no cause"]


def judge_start(case, expected, outcome):
    # The refusal that `enforce = false` spared it is held to the same standard as a real one.
    spared, warnings = outcome.warnings("enforce = false"), outcome.warnings(*REFUSING_CHECKS)
    if expected.must_refuse and (case.enforce or not spared):
        return PARTIAL, [f"it started, though {cause.why}" for cause in expected.must_refuse]
    if spared and (found := judge_refusal(expected, spared))[0] != REFUSED:
        return found
    dues, flaws = expected.dues(warnings), list(missing_warnings(case, expected, outcome))
    denials = map(case.step.denied_nodes, case.step.tasks) if case.step else [set()]
    outputs = (outcome.stdout, *outcome.later_tasks)
    for task, (output, denied) in enumerate(zip(outputs, denials, strict=True)):
        sight = read_sight(output)
        found = [*node_flaws(case, dues, sight, denied), *sysfs_flaws(case, dues, sight)]
        flaws += [f"task {task}: {flaw}" if case.step else flaw for flaw in found]
    if flaws:
        return PARTIAL, flaws
    reasons = [cause.why for share in expected.shares for cause in share.must]
    return WARNED if reasons or spared else WHOLE, reasons


def missing_warnings(case, expected, outcome):
    # A default of `none` speaks for no device, so a pod's own are then another tool's.
    warnings = outcome.warnings(*REFUSING_CHECKS, "[granted-by-others]")
    for share in expected.shares:
        if share.must and not any(cause.is_named_in(warnings) for cause in share.must + share.may):
            yield from (f"no warning says that {cause.why}" for cause in share.must)
    if expected.is_planned_for_one_task() and not (case.faults or outcome.warnings("[step-allocation]")):
        yield "no warning says that it is planned for one task"


def node_flaws(case, dues, sight, denied):
    for due in dues:
        implied = (needed for first, needed in due.whole_if_there() if first in sight.nodes)
        for path in sorted(due.nodes.union(*implied)):
            sound = case.host.tree[path]
            if path not in sight.nodes:
                yield f"{path} is missing"
            elif sight.numbers.get(path) != (sound.major, sound.minor):
                yield f"{path} is not {sound.major}:{sound.minor}"
            elif path in denied:
                yield from [f"{path} opens, and is another task's"] * (not sight.nodes[path])
            elif sight.nodes[path] and (case.can_open(path) or due.share.standing != VERIFIES):
                yield f"{path} does not open: {sight.nodes[path]}"
    if case.shares_dev:
        extra = sight.nodes.keys() & set().union(*(due.takes_from_shared_dev() for due in dues))
    else:
        extra = sight.nodes.keys() - set().union(*(due.tolerated for due in dues))
    yield from (f"{path} is there, and was not granted" for path in sorted(extra))


def sysfs_flaws(case, dues, sight):
    for due in (due for due in dues if due.family.class_directory and not due.is_blind):
        for device in case.host.of(due.family):
            shows = f"{due.family.class_directory}/{device.name}" in sight.shown
            stays = device in due.share.bystanders() or not due.share.hides_in_sysfs
            has_it = device in due.devices and device.nodes[0] in due.nodes
            if not shows and (has_it or (stays and not case.faults)):
                yield f"sysfs hides {device}"
            elif shows and not (stays or device in due.possible):
                yield f"sysfs shows {device}, which was not granted"
