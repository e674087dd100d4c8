"""Proof that the judge can fail a start, of each kind."""

from dataclasses import replace

import pytest

from .cases import STARTS_PER_HOST, Case, host_for
from .causes import Cause
from .judge import CRASH, FALSE_REFUSAL, HOST_CHANGED, PARTIAL, REFUSED, WARNED, WHOLE, Outcome, judge
from .model import Expectation
from .standing import INJECTS, VERIFIES, VOUCHES

SEED = 1
REFUSAL = "devhook: refusing to start job"
CRASHED = "devhook: unexpected error: TypeError"


def first_case(wanted):
    for first in range(0, 5000, STARTS_PER_HOST):
        host = host_for(SEED, first)
        for number in range(first, first + STARTS_PER_HOST):
            case = Case(SEED, number, host, crun_works=True)
            expected = Expectation(case, departed=False)
            if not case.shares_dev and wanted(case, expected):
                return case, expected
    raise AssertionError("the soak makes no such case")


def has_no_cause(expected):
    return not any(share.must or share.may for share in expected.shares)


def sound_case(wanted=lambda case, share: share.standing == INJECTS):
    """One that should start whole, and its share that is as wanted and has a device."""
    case, expected = first_case(
        lambda case, expected: (
            has_no_cause(expected)
            and not (case.faults or expected.is_planned_for_one_task())
            and any(share.granted and wanted(case, share) for share in expected.shares)
        )
    )
    return case, next(share for share in expected.shares if share.granted and wanted(case, share))


def probe_output(case, task, lacking=(), extra=()):
    lines = ["started"]
    denied = case.step.denied_nodes(case.step.tasks[task]) if case.step else ()
    dues = Expectation(case, departed=False).dues("")
    for due in dues:
        share = due.share
        shown = [*due.devices, *share.bystanders()] if share.hides_in_sysfs else case.host.of(due.family)
        lines += [f"shows {due.family.class_directory}/{device.name}" for device in shown]
    for path in sorted(set(extra).union(*(due.nodes for due in dues)) - set(lacking)):
        node = case.host.tree[path]
        lines.append(f"open {path} {'Operation not permitted' * (path in denied)}")
        lines.append(f"stat {path} {node.major:x} {node.minor:x} character special file")
    return "".join(f"{line}\n" for line in lines)


def started(case, log="", **changes):
    tasks = range(len(case.step.tasks) if case.step else 1)
    first, *later = (probe_output(case, task, **changes) for task in tasks)
    return Outcome(0, first, "", log=log, later_tasks=tuple(later))


def verdict(case, outcome):
    return judge(case, outcome)[0]


def would_refuse(text):
    return f"devhook: warning: {text}, which would refuse the start but for enforce = false [device-node]"


@pytest.mark.parametrize(
    ("outcome", "wanted"),
    [
        (lambda whole: Outcome(0, whole, "", log="devhook: warning: new"), WHOLE),
        (lambda whole: Outcome(0, whole.replace("open ", "lost ", 1), ""), PARTIAL),
        (lambda whole: Outcome(0, whole.replace(" \n", " Operation not permitted\n", 1), ""), PARTIAL),
        (lambda whole: Outcome(0, whole.replace("character special", "regular", 1), ""), PARTIAL),
        (lambda whole: Outcome(0, whole + "open /dev/infiniband/uverbs77 \n", ""), PARTIAL),
        (lambda whole: Outcome(1, "", REFUSAL), FALSE_REFUSAL),
        (lambda whole: Outcome(0, whole, "Traceback (most recent call last):"), CRASH),
        (lambda whole: Outcome(1, "", f"{REFUSAL}: {CRASHED}"), CRASH),
        (lambda whole: Outcome(0, whole, "", log=CRASHED), CRASH),
        (lambda whole: Outcome(0, whole, "", host_changes=("gained /dev/x",)), HOST_CHANGED),
    ],
    ids=["whole", "missing", "denied", "a-file", "extra", "refused", "traceback", "crash", "logged", "host"],
)
def test_start_that_should_run(outcome, wanted):
    case, _ = sound_case(lambda case, share: share.standing == INJECTS and not (case.step or case.pod))

    assert verdict(case, outcome(started(case).stdout)) == wanted


def case_with_one_cause(wanted):
    """And what a message about that cause has."""

    def causes(expected):
        return [(share, cause) for share in expected.shares for cause in share.must + share.may]

    case, expected = first_case(
        lambda case, expected: (
            not case.step
            and len(causes(expected)) == 1
            and all(
                share.must and cause.lost_node and wanted(case, share) for share, cause in causes(expected)
            )
        )
    )
    return case, " ".join(causes(expected)[0][1].words)


def test_refusal_must_name_its_cause():
    case, words = case_with_one_cause(lambda case, share: share.refuses)

    assert verdict(case, Outcome(1, "", f"{REFUSAL}: {words}")) == REFUSED
    assert verdict(case, Outcome(1, "", REFUSAL)) == FALSE_REFUSAL
    assert verdict(case, started(case)) == PARTIAL


def test_policy_that_only_reports_must_start_it_and_say_why():
    case, words = case_with_one_cause(lambda case, share: share.is_asked_for and not case.enforce)

    assert verdict(case, started(case, would_refuse(words))) == WARNED
    assert verdict(case, started(case)) == PARTIAL
    assert verdict(case, started(case, would_refuse("something else"))) == FALSE_REFUSAL
    assert verdict(case, Outcome(1, "", f"{REFUSAL}: {words}")) == FALSE_REFUSAL


def test_default_must_only_warn():
    case, words = case_with_one_cause(lambda case, share: share.by_default and case.enforce)

    assert verdict(case, started(case, f"devhook: warning: {words} [device-node]")) == WARNED
    assert verdict(case, started(case)) == PARTIAL
    assert verdict(case, Outcome(1, "", f"{REFUSAL}: {words}")) == FALSE_REFUSAL


def test_read_error_that_shares_anothers_warning_must_be_named_there():
    cause = Cause("it cannot be read", ("70/dev", "Input/output error"), subject="0000:49:00.0")
    warning = "0000:2a:00.0: cannot read a/b; the like holds for {}; try: start it again [{}]"

    assert cause.is_named_in(warning.format("0000:49:00.0 (mlx5_0)", "unreadable"))
    assert not cause.is_named_in(warning.format("0000:50:00.0 (mlx5_1)", "unreadable"))
    assert not cause.is_named_in(warning.format("0000:49:00.0 (mlx5_0)", "port-down"))


def others(case, share):
    return [device for device in case.host.of(share.family) if device not in (*share.granted, *share.held)]


def other_instances(share):
    return [each for device in share.granted for each in device.card.instances if each not in share.granted]


@pytest.mark.parametrize(
    ("wanted", "not_its"),
    [
        (lambda case, share: share.uses_auto, others),
        (lambda case, share: share.standing == INJECTS, lambda case, share: other_instances(share)),
        (lambda case, share: share.standing == VERIFIES, others),
        (lambda case, share: share.standing == VOUCHES, others),
        (lambda case, share: share.by_default, others),
        (lambda case, share: not case.enforce, others),
        (lambda case, share: case.step and share.family.resource == "gpu", others),
    ],
    ids=["auto", "MIG", "pod", "CDI", "default", "only-reporting", "step"],
)
def test_container_has_its_own_devices_and_no_other(wanted, not_its):
    case, share = sound_case(lambda case, share: wanted(case, share) and not_its(case, share))

    assert verdict(case, started(case)) == WHOLE
    assert verdict(case, started(case, lacking=share.granted[0].nodes[:1])) == PARTIAL
    assert verdict(case, started(case, extra=not_its(case, share)[0].nodes[:1])) == PARTIAL


def test_each_task_of_a_step_must_open_its_own_gpu():
    case, _ = sound_case(lambda case, share: case.step and case.step.tasks[1][0] in share.granted)
    whole = started(case)

    assert verdict(case, whole) == WHOLE
    assert verdict(case, replace(whole, later_tasks=(whole.stdout, *whole.later_tasks[1:]))) == PARTIAL


def test_fresh_cdi_spec_may_not_leave_out_a_sound_device():
    case, share = sound_case(lambda case, share: case.has_fresh_specs and share.standing == VOUCHES)

    assert verdict(case, Outcome(1, "", "", unresolved=(share.family,))) == FALSE_REFUSAL
