"""Write down refusals and warnings for `devhook why`, and count the refusals."""

import fcntl
import json
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from devhook.errors import Problem
from devhook.linux.files import exists, read_attribute, write_atomically
from devhook.records import stores

REFUSALS, WARNINGS = "refusals", "warnings"
RUNNING = "while_running"
LABELS = (
    RUNNING,
    "slurm_job",
    "slurm_step",
    "slurm_array_job",
    "slurm_array_task",
    "user",
    "node",
    "namespace",
    "pod",
    "name",
)
# Of each kind, for each user.
KEPT = 256
# Beside an agent, more are kept for as long as it may yet make Events of them.
EVENT_SECONDS = 3600


def record_refusal(context: Mapping[str, str], message: str, findings: Sequence[Problem]) -> None:
    with suppress(OSError):
        _record(REFUSALS, context, message, findings)
        _count("refused", findings)


def record_warnings(context: Mapping[str, str], message: str, findings: Sequence[Problem]) -> None:
    with suppress(OSError):
        _record(WARNINGS, context, message, findings)
        _count("warned", findings)


def record_notice(context: Mapping[str, str], message: str, findings: Sequence[Problem]) -> None:
    """For what has gone wrong while the container runs."""
    with suppress(OSError):
        _record(WARNINGS, {**context, RUNNING: "yes"}, message, findings)


def count_seen(findings: Sequence[Problem]) -> None:
    """For faults that the monitor has seen begin."""
    with suppress(OSError):
        _count("seen", findings)


def now() -> str:
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{nanoseconds // 1000:06}+00:00"


def _record(kind: str, context: Mapping[str, str], message: str, findings: Sequence[Problem]) -> None:
    problems = [finding.as_json() for finding in findings]
    record = {
        "format": stores.FORMAT,
        "id": context["container"][:256],
        "time": now(),
        "message": message,
        "problems": problems,
        "labels": {key: context[key][:256] for key in LABELS if context.get(key)},
    }
    directory = stores.own_directory(kind)
    # The container's id is its author's text, and so no part of a file's name.
    write_atomically(f"{directory}/{name_at(time.time_ns())}-{os.getpid()}.json", json.dumps(record), 0o600)
    names = sorted(name for name in os.listdir(directory) if name.endswith(".json"))
    has_agent = len(names) > KEPT and exists(f"{os.path.dirname(directory)}/{stores.AGENTS}")
    oldest = name_at(time.time_ns() - EVENT_SECONDS * 10**9)
    for number, name in enumerate(names[:-KEPT]):
        if name < oldest or not has_agent or len(names) - number > stores.MAX_FILES:
            with suppress(FileNotFoundError):
                os.unlink(f"{directory}/{name}")


def name_at(nanoseconds: int) -> str:
    """How the names start of the records that are written then."""
    return f"{nanoseconds:020}"


def _count(outcome: str, findings: Sequence[Problem]) -> None:
    directory = stores.own_directory("counts")
    lock = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        total, by_check = 0, dict[str, int]()
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            before = json.loads(read_attribute(f"{directory}/refusals.json"))
            total = int(before["total"])
            by_check = {name: int(count) for name, count in before.get("findings", {}).items()}
        for name in (f"{finding.check} {outcome}" for finding in findings):
            by_check[name] = by_check.get(name, 0) + 1
        tally = {"format": stores.FORMAT, "total": total + (outcome == "refused"), "findings": by_check}
        write_atomically(f"{directory}/refusals.json", json.dumps(tally), 0o600)
    finally:
        os.close(lock)
