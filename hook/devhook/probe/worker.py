"""Runs the trials side by side, each in a process of its own."""

import fcntl
import json
import os
import resource
from collections.abc import Callable
from functools import partial

from devhook.errors import unexpected
from devhook.probe import CUDA, FABRIC, FAILED, HIP, MAX_LINE, PASSED, START, UNTRIED, VERBS, Result, Trial
from devhook.probe.launch import cannot_start, with_last_words
from devhook.probe.watching import REPORT_FD, Child, watch
from devhook.probe.ways import Failed, Steps, Untried


def work(seconds: str, *written: str) -> int:
    os.write(REPORT_FD, b"\n")
    # A crash is to leave no core file.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    trials = [_trial(*json.loads(each)) for each in written]
    try:
        children = [Child(partial(_report, _way_of(trial), trial), MAX_LINE) for trial in trials]
    except OSError as error:
        results = [cannot_start(error)] * len(trials)
    else:
        watch(children, int(seconds))
        results = list(map(_result, children))
    with open(REPORT_FD, "w", encoding="utf-8", errors="replace") as report:
        report.writelines(result.line() for result in results)
    return 0


def _trial(way: str, libraries: list[str], name: str, options: dict[str, str], peer: list[object]) -> Trial:
    return Trial(way, libraries, name, options, _trial(*peer) if peer else None)  # type: ignore[arg-type]


def _way_of(trial: Trial) -> Callable[[Trial], Steps]:
    if trial.way == VERBS:
        from devhook.probe.ways.verbs import write_to_itself

        return write_to_itself
    if trial.way == FABRIC:
        from devhook.probe.ways.fabric import send_to_itself

        return send_to_itself
    from devhook.probe.ways import gpus, plugin

    return {CUDA: gpus.run_kernel, HIP: gpus.copy_and_back}.get(trial.way, plugin.load_plugin)


def _report(way: Callable[[Trial], Steps], trial: Trial) -> None:
    """Names each step before it is taken, in case that never ends."""
    # os.set_inheritable calls ioctl, and a filter that denies it is for the trial to find.
    fcntl.fcntl(REPORT_FD, fcntl.F_SETFD, fcntl.FD_CLOEXEC)
    own = os.getpid()

    def say(line: str) -> None:
        if os.getpid() != own:  # A library has forked, and returned twice.
            os._exit(0)
        os.write(REPORT_FD, line.encode(errors="replace"))

    try:
        for step in way(trial):
            say(f"{step}\n")
        say(Result(PASSED, ()).line())
    except (Failed, Untried) as error:
        say(Result(FAILED if isinstance(error, Failed) else UNTRIED, (), str(error)).line())
    except Exception as error:
        say(Result(UNTRIED, (), unexpected(error)).line())


def _result(child: Child) -> Result:
    lines = child.report.decode(errors="replace").split("\n")[:-1]
    steps = tuple(line for line in lines if line.isalpha())
    # A way may take its steps again, for another port.
    steps = (*(step for step in dict.fromkeys(steps) if step != steps[-1]), *steps[-1:]) or (START,)
    outcome, _, text = [*"".join(lines[-1:]).split("\t"), "", ""][:3]
    if child.ending != 0 or outcome not in (PASSED, FAILED, UNTRIED):
        outcome, text = FAILED, child.how_it_ended
    return Result(outcome, steps, with_last_words(text, child) if outcome == FAILED else text)
