"""A helper's time limit holds for its whole life."""

import os
import time

import pytest

from devhook.linux.child import run_in_child, run_program
from devhook.linux.process import start_time

HANGS = {
    "silent": "sleep 30",
    "after one line": "echo one; sleep 30",
    "trickling": "while echo more; do sleep 0.05; done",
    "flooding": "yes",
    "with its output closed": "exec >&- 2>&-; sleep 30",
    "in a child that keeps its output": "exit",
}


@pytest.mark.parametrize("how", HANGS)
def test_program_that_hangs_is_killed_on_time_with_what_it_started(tmp_path, how):
    script = f"sleep 30 {'' if 'child' in how else '>&- 2>&-'} & echo $$ $! >{tmp_path}/pids; {HANGS[how]}"
    started = time.monotonic()

    with pytest.raises(OSError, match=r"no answer within 0\.5 s"):
        run_program(["/bin/sh", "-c", script], 0.5)

    while any(map(start_time, (tmp_path / "pids").read_text().split())) and time.monotonic() < started + 5:
        time.sleep(0.01)
    assert time.monotonic() < started + 5


def test_program_that_is_slow_but_in_time_is_heard_out():
    script = "echo one; sleep 0.1; echo two; exec >&- 2>&-; sleep 0.1; exit 3"

    assert run_program(["/bin/sh", "-c", script], 20) == (3, "one\ntwo")


def test_forked_child_that_closes_its_pipe_and_hangs_is_killed_on_time():
    def work():
        os.closerange(3, 4096)
        time.sleep(30)

    with pytest.raises(OSError, match=r"no answer within 0\.2 s"):
        run_in_child(work, 0.2)
