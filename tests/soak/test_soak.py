"""The short soak, and proof that its judge can fail a start."""

import itertools

import pytest

from tests.support.tools import need, need_root

from .cases import STARTS_PER_HOST, Case, host_for
from .judge import CRASH, FAILURES, FALSE_REFUSAL, HOST_CHANGED, PARTIAL, REFUSED, WHOLE, Outcome, judge
from .model import Expectation
from .run import Tally, soak

SEED = 1
REFUSAL = "devhook: refusing to start job"


def test_short_soak_finds_nothing():
    need_root()
    for program in ("runc", "crun", "busybox"):
        need(program)
    # A part of each host's starts, for the sake of more hosts.
    numbers = [host * STARTS_PER_HOST + start for host in range(9) for start in range(12)]
    tally, failures = Tally(), []
    for result in soak(SEED, numbers):
        tally.add(result)
        failures += [result.story] * (result.verdict in FAILURES)

    assert not failures, "\n".join([*failures, str(tally)])
    assert tally.total["starts"] == len(numbers)
    assert all(tally.total[count] for count in (WHOLE, REFUSED, "departures")), str(tally)


def first_case(wanted):
    for number in itertools.count():
        case = Case(SEED, number, host_for(SEED, number), crun_works=True)
        expected = Expectation(case, departed=False)
        if expected.granted and not case.shares_dev and wanted(expected):
            return case, expected


def probe_output(case, expected):
    lines = ["started", *(f"shows {d.family.class_directory}/{d.name}" for d in expected.granted)]
    for path in sorted(expected.nodes):
        node = case.host.tree[path]
        lines += [f"open {path} ", f"stat {path} {node.major:x} {node.minor:x} character special file"]
    return "".join(f"{line}\n" for line in lines)


@pytest.mark.parametrize(
    ("outcome", "verdict"),
    [
        (lambda whole: Outcome(0, whole, "devhook: warning: new"), WHOLE),
        (lambda whole: Outcome(0, whole.replace("open ", "lost ", 1), ""), PARTIAL),
        (lambda whole: Outcome(0, whole.replace(" \n", " Operation not permitted\n", 1), ""), PARTIAL),
        (lambda whole: Outcome(0, whole.replace("character special", "regular", 1), ""), PARTIAL),
        (lambda whole: Outcome(0, whole + "open /dev/infiniband/uverbs77 \n", ""), PARTIAL),
        (lambda whole: Outcome(1, "", REFUSAL), FALSE_REFUSAL),
        (lambda whole: Outcome(0, whole, "Traceback (most recent call last):"), CRASH),
        (lambda whole: Outcome(0, whole, "", host_changes=("gained /dev/x",)), HOST_CHANGED),
    ],
    ids=["whole", "missing", "denied", "a-file", "extra", "refused", "traceback", "host-changed"],
)
def test_judge_of_a_start_that_should_run(outcome, verdict):
    case, expected = first_case(lambda expected: not expected.must_refuse + expected.may_refuse)

    assert judge(case, outcome(probe_output(case, expected)))[0] == verdict


def test_judge_wants_a_refusal_that_names_its_cause():
    case, expected = first_case(
        lambda e: e.must_refuse and all(c.words for c in e.must_refuse + e.may_refuse)
    )
    words = " ".join(expected.must_refuse[0].words)

    assert judge(case, Outcome(1, "", f"{REFUSAL}: {words}"))[0] == REFUSED
    assert judge(case, Outcome(1, "", REFUSAL))[0] == FALSE_REFUSAL
    assert judge(case, Outcome(0, probe_output(case, expected), ""))[0] == PARTIAL
