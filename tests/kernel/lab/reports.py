"""How results get from the guest's pytest to the host's: a JSON line for each phase of each test."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import pytest


@dataclass
class Result:
    failures: list[str] = field(default_factory=list)
    output: dict[str, str] = field(default_factory=dict)
    seconds: float = 0
    finished: bool = False


def append_report(file: Path, report: pytest.TestReport) -> None:
    failure = None
    if report.skipped:
        failure = f"skipped or xfailed in the guest, which counts as a failure: {report.longreprtext}"
    elif report.failed:
        failure = f"{report.when} failed in the guest:\n{report.longreprtext}"
    record = {
        "test": report.nodeid,
        "phase": report.when,
        "failure": failure,
        "output": dict(report.sections),
        "seconds": report.duration,
    }
    # Closed each time, so that a crash loses nothing that came before it.
    with file.open("a") as stream:
        stream.write(json.dumps(record) + "\n")


def read_results(file: Path) -> dict[str, Result]:
    results: dict[str, Result] = {}
    *lines, _cut_short = file.read_text().split("\n")
    for record in map(json.loads, lines):
        result = results.setdefault(record["test"], Result())
        if record["failure"]:
            result.failures.append(record["failure"])
        result.output |= record["output"]
        result.seconds += record["seconds"]
        result.finished = record["phase"] == "teardown"
    return results
