"""Who hears that a device has broken: the journal, and each running job that holds it."""

import os
import threading
import time
from collections.abc import Iterator

from devhook.errors import REFUSE, WARN, Problem, explain, printable, shorten
from devhook.families import family_named
from devhook.health.condition import about_every_device
from devhook.linux import process
from devhook.model.checks import BROKEN_DEVICE, UNREADABLE, Finding
from devhook.model.device import device_label
from devhook.model.health import RECENT_SECONDS
from devhook.model.holder import Holder
from devhook.records.holders import current_holders
from devhook.records.messages import count_seen, record_notice
from devhook.report import journal
from devhook.slurm import control
from devhook.survey import Survey

_MAX_LINES, _MAX_LINE = 8, 480
_MESSENGER, _CONTROLLER_SECONDS = "messenger", 60
# A function's key, or for what holds of every device of a family, one of its kinds.
Faults = list[tuple[str, Problem]]


def tell_holders(survey: Survey) -> None:
    """Each holder hears of each fault that its start did not tell it, unless it had that one just before."""
    remembered, now = survey.look.memory, survey.look.now
    faults, before = _faults(survey), remembered.get("since", {})
    problems = {_name(problem): problem for _, problem in faults}
    since = remembered["since"] = {name: before.get(name, now) for name in problems}
    _log_changes([problems[name] for name in since if name not in before], before.keys() - since.keys())

    devices, told = [judged.device for judged in survey.devices], dict[str, dict[str, float]]()
    present = {(device.kind, device.key) for _, scan in survey.scans.values() for device in scan.devices}
    # Whether a device of a family that cannot be read has gone is not known.
    kinds = {kind for family in survey.look.found for kind in family_named(family).kinds}
    for holder in current_holders(lambda: devices, on_trust=True):
        ticks = process.start_time(holder.pid)
        keys = {key for kind, name, bdf in holder.devices for key in (kind, bdf or name)}
        found = [
            p for key, p in faults if key in keys and since[_name(p)] >= ticks / os.sysconf("SC_CLK_TCK") - 1
        ]
        explained = {key for key, _ in faults}
        gone = (d for d in holder.devices if (d[0], d[2] or d[1]) not in present and d[2] not in explained)
        found += survey.judge(_gone(name, bdf) for kind, name, bdf in gone if kind in kinds)
        heard = remembered.get("told", {}).get(who := f"{holder.uid} {holder.pid} {ticks}", {})
        has = {_name(problem): problem for problem in found}
        if news := [problem for name, problem in has.items() if name not in heard]:
            _tell(holder, news)
        # 0 stands for now, so that the memory does not change at every look.
        ended = {name: when or now for name, when in heard.items() if not when or when > now - RECENT_SECONDS}
        if ended or has:
            told[who] = ended | dict.fromkeys(has, 0)
    remembered["told"] = told


def _name(problem: Problem) -> str:
    return f"{problem.subject}: {problem.text}"


def _gone(name: str, bdf: str) -> Finding:
    return BROKEN_DEVICE.finding(shorten(device_label(name, bdf)), "the host no longer has it", "dmesg")


def _faults(survey: Survey) -> Faults:
    pairs = (pair for family in survey.look.found for pair in _findings(survey, family))
    return [(key, p) for key, finding in pairs for p in survey.judge([finding]) if p.level in (WARN, REFUSE)]


def _findings(survey: Survey, family: str) -> Iterator[tuple[str, Finding]]:
    (terms, scan), notes = survey.scans[family], survey.look.notes(family)
    lost = {was["keys"][0]: finding for was, finding in survey.look.missing(family, terms, scan)}
    yield from lost.items()
    firsts = {device.key: device for device in reversed((*scan.devices, *scan.idle))}
    for key, device in reversed(firsts.items()):
        if not (terms.denies(device) or key in lost):
            # How the host is set up is no news to a job that is running.
            own = (n for n in notes if n.key == key and not n.peers)
            found = [fault for fault in device.faults if fault.check != UNREADABLE]
            found += [device.finding(*n[1:4]) for n in own if all(f.check != n.check for f in found)]
            yield from ((key, finding) for finding in found)
    for finding in about_every_device(family, notes):
        yield from ((kind, finding) for kind in family_named(family).kinds)


def _log_changes(new: list[Problem], ended: set[str]) -> None:
    for problem in new:
        level = "error" if problem.level == REFUSE else "warning"
        journal.log(level, printable(f"devhook: {level}: {problem.sentence()}"), journal.about([problem]))
    for name in sorted(ended):
        journal.log("info", printable(f"devhook: info: no longer so: {name}"), {})
    if new:
        count_seen(new)


def _tell(holder: Holder, problems: list[Problem]) -> None:
    node, shown = os.uname().nodename, problems[:_MAX_LINES]
    context = {**holder.labels, "node": node, "container": holder.id}
    lines = [
        shorten(printable(f"devhook: warning: on {node}, during this job, {problem.sentence()}"), _MAX_LINE)
        for problem in shown
    ]
    lines += [f"devhook: warning: and {len(problems) - len(shown)} more"] * (problems != shown)
    message = "\n".join(lines)
    journal.log("warning", f"{message}\n  held by {printable(holder.id)}", context | journal.about(shown))
    # The agent makes an Event of it.
    record_notice(context, message, shown)
    if (job := holder.labels.get("slurm_job", "")).isdecimal():
        threading.Thread(target=_tell_job, args=(job, message), name=_MESSENGER, daemon=True).start()


def _tell_job(job: str, message: str) -> None:
    try:
        control.tell_job(job, message, _CONTROLLER_SECONDS)
    except OSError as error:
        journal.log("warning", printable(f"devhook: warning: cannot tell job {job}: {explain(error)}"), {})


def await_messengers(seconds: float) -> None:
    """A slow controller holds up no look. What has been started goes on after this process."""
    deadline = time.monotonic() + seconds
    for thread in (each for each in threading.enumerate() if each.name == _MESSENGER):
        thread.join(max(deadline - time.monotonic(), 0))
