"""Shares the starts among worker processes, one host at a time, and counts the verdicts."""

import itertools
import multiprocessing
import os
import time
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from dataclasses import dataclass

from .cases import STARTS_PER_HOST, Case, host_for
from .features import features_of
from .judge import judge
from .mishaps import compile_library
from .rig import rig_for

CGROUP_VERSIONS = (2,) if os.path.exists("/sys/fs/cgroup/cgroup.controllers") else (1, 2)
# More than the cores, because devhook sleeps while it waits for a missing node.
WORKERS = len(os.sched_getaffinity(0)) + 1


@dataclass
class Result:
    number: int
    route: str
    cgroup_version: int
    verdict: str
    departed: bool
    features: list
    story: str


def cgroup_version_for(number):
    return CGROUP_VERSIONS[number // STARTS_PER_HOST % len(CGROUP_VERSIONS)]


def case_for(seed, number, host):
    # crun needs more than a hybrid machine's v2 hierarchy offers.
    return Case(seed, number, host, crun_works=cgroup_version_for(number) == CGROUP_VERSIONS[0])


def story_of(seed, number, cgroup_version, case, outcome, verdict, reasons):
    lines = [*reasons, *case.describe()]
    if case.departure:
        lines.append(f"the device {'left' if outcome.departed else 'stayed: its moment never came'}")
    lines += [f"stderr: {line}" for line in outcome.stderr.splitlines()]
    lines += [f"log: {line}" for line in outcome.log.splitlines() if not outcome.stderr]
    lines.append(f"replay: make soak SEED={seed} ONLY={number}")
    return "\n    ".join([f"{verdict}: seed {seed}, start {number}, cgroup v{cgroup_version}", *lines])


def run_on_one_host(seed, numbers, library):
    host, waiting, results = host_for(seed, numbers[0]), list(numbers), []
    version = cgroup_version_for(numbers[0])
    while waiting:
        with rig_for(host, version, library) as rig:
            while waiting:
                number = waiting.pop(0)
                case = case_for(seed, number, host)
                outcome = rig.start(case)
                verdict, reasons = judge(case, outcome)
                story = story_of(seed, number, version, case, outcome, verdict, reasons)
                results.append(
                    Result(number, case.route, version, verdict, outcome.departed, features_of(case), story)
                )
                if outcome.host_changes:
                    break
    return results


def soak(seed, numbers, seconds=None, workers=WORKERS):
    """Yields each start's result. After `seconds`, it finishes the hosts that it has begun."""
    library, began, running = compile_library(), time.monotonic(), set()
    batches = (list(batch) for _, batch in itertools.groupby(numbers, lambda n: n // STARTS_PER_HOST))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        while True:
            if seconds is None or time.monotonic() - began < seconds:
                for batch in itertools.islice(batches, workers - len(running)):
                    running.add(pool.submit(run_on_one_host, seed, batch, library))
            if not running:
                return
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for future in done:
                yield from future.result()
