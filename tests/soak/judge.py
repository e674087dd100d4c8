"""Holds what a start came to against what the model expects."""

from dataclasses import dataclass

from tests.support.crashes import crashes

from .model import Expectation
from .probe import read_sight

WHOLE, REFUSED = "whole", "rightly refused"
PARTIAL, FALSE_REFUSAL, CRASH, HOST_CHANGED = "partial", "false refusal", "crash", "host changed"
FAILURES = (PARTIAL, FALSE_REFUSAL, CRASH, HOST_CHANGED)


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


def judge(case, outcome):
    """The verdict and the reasons for it. Any start that runs with other than its due is partial."""
    expected, sight = Expectation(case, outcome.departed), read_sight(outcome.stdout)
    if signs := crashes("\n".join((outcome.stdout, outcome.stderr, outcome.log))):
        return CRASH, signs
    if outcome.host_changes:
        return HOST_CHANGED, list(outcome.host_changes)
    if sight.started:
        flaws = [f"it started, though {cause.why}" for cause in expected.must_refuse]
        flaws = flaws or [*node_flaws(case, expected, sight), *sysfs_flaws(case, expected, sight)]
        return PARTIAL if flaws else WHOLE, flaws
    if outcome.status == 0 or "devhook: refusing" not in outcome.stderr:
        return FALSE_REFUSAL, [f"it ended with status {outcome.status}, and no refusal"]
    causes = expected.must_refuse + expected.may_refuse
    if named := [cause.why for cause in causes if all(word in outcome.stderr for word in cause.words)]:
        return REFUSED, named
    return FALSE_REFUSAL, [f"it does not say that {cause.why}" for cause in causes] or ["it had no cause"]


def node_flaws(case, expected, sight):
    for path in sorted(expected.nodes):
        sound = case.host.tree[path]
        if path not in sight.nodes:
            yield f"{path} is missing"
        elif sight.numbers.get(path) != (sound.major, sound.minor):
            yield f"{path} is not {sound.major}:{sound.minor}"
        elif sight.nodes[path]:
            yield f"{path} does not open: {sight.nodes[path]}"
    for path in sorted(sight.nodes.keys() - expected.nodes):
        if not expected.tolerates(path):
            yield f"{path} is there, and was not granted"


def sysfs_flaws(case, expected, sight):
    for device in case.host.devices:
        if device.family in expected.families and device.family.class_directory:
            shows = f"{device.family.class_directory}/{device.name}" in sight.shown
            if device in expected.granted and not shows:
                yield f"sysfs hides {device}"
            elif shows and device not in (*expected.granted, *expected.bystanders()):
                yield f"sysfs shows {device}, which was not granted"
