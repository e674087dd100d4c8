"""The short soak, and proof that it fails on a hook that crashes."""

import itertools
import sys

import pytest

from tests.support.machine import SimulatedMachine
from tests.support.tools import need, need_root

from .__main__ import main
from .cases import STARTS_PER_HOST, host_for
from .features import FEATURES, features_of
from .judge import CRASH, FAILURES, REFUSED, WARNED, WHOLE
from .run import case_for, soak
from .tally import Tally

SEED = 2
# A part of each host's starts, for the sake of more hosts.
SHORT = [host * STARTS_PER_HOST + start for host in range(8) for start in range(12)]
# Python runs this as it starts, and so in the hook, the wrapper and CDI's hook alike.
PLANTED = "import devhook.callers.attempt; devhook.callers.attempt.run = None\n"


@pytest.fixture
def programs():
    need_root()
    for program in ("runc", "crun", "busybox"):
        need(program)


def test_short_soak_finds_nothing(programs):
    tally, failures = Tally(), []
    for result in soak(SEED, SHORT):
        tally.add(result)
        failures += [result.story] * (result.verdict in FAILURES)

    assert not failures, "\n".join([*failures, str(tally)])
    assert tally.total["starts"] == len(SHORT)
    assert all(tally.total[count] for count in (WHOLE, WARNED, REFUSED, "departures")), str(tally)
    assert all(counts[WHOLE] + counts[WARNED] for counts in tally.features.values()), str(tally)


def cases():
    for first in itertools.count(step=STARTS_PER_HOST):
        host = host_for(SEED, first)
        for number in range(first, first + STARTS_PER_HOST):
            yield number, case_for(SEED, number, host)


def test_each_feature_is_in_one_start_of_twenty_and_not_in_all():
    used = [name for _, case in itertools.islice(cases(), 400) for name in features_of(case)]

    assert {name: used.count(name) for name in FEATURES if not 20 <= used.count(name) < 200} == {}


@pytest.fixture
def planted(programs, monkeypatch):
    """The soak's workers are forked, and so plant it too."""
    install = SimulatedMachine.install

    def install_planted(machine):
        install(machine)
        (paths,) = machine.path(machine.python).parents[1].rglob("*.pth")
        paths.write_text(paths.read_text() + PLANTED)

    monkeypatch.setattr(SimulatedMachine, "install", install_planted)


def first_number(wanted):
    return next(number for number, case in cases() if not case.faults and wanted(case))


def asks(case):
    return any(not selection.void for selection in case.selections)


@pytest.mark.source_only
def test_planted_exception_is_a_crash_however_the_start_ends(planted):
    starts = {
        "crun discards stderr": lambda c: c.route == "crun" and asks(c) and c.enforce,
        "policy only reports": lambda c: c.route == "runc" and asks(c) and not c.enforce,
        "a pod asks for nothing": lambda c: c.pod and c.pod.nodes and not c.selections,
        "only CDI's hook runs": lambda c: not c.has_hook and asks(c),
        "pyxis hides stderr": lambda c: c.step and asks(c) and not c.enforce,
    }
    numbers = {name: first_number(wanted) for name, wanted in starts.items()}

    results = {result.number: result for result in soak(SEED, sorted(set(numbers.values())))}

    for name, number in numbers.items():
        assert results[number].verdict == CRASH, f"{name}: {results[number].story}"
        assert "unexpected error: TypeError" in results[number].story


@pytest.mark.source_only
def test_planted_exception_fails_the_run(planted, monkeypatch, capsys):
    number = first_number(lambda case: case.route == "runc" and asks(case))
    monkeypatch.setattr(sys, "argv", ["soak", f"--seed={SEED}", f"--only={number}"])

    with pytest.raises(SystemExit) as ending:
        main()

    assert ending.value.code
    assert f"crash: seed {SEED}, start {number}," in capsys.readouterr().out
