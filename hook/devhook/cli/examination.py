"""What `doctor` finds, as rows."""

import json
import os
import re
from argparse import Namespace
from collections.abc import Callable, Iterator

from devhook.cli.options import open_host, open_policy
from devhook.errors import REFUSE, WARN, BadInput, Problem
from devhook.health.record import RECORD, STALE, WATCHED, read_record
from devhook.inventory import Inventory
from devhook.linux.process import has_systemd
from devhook.model import Json
from devhook.model.checks import POLICY, SET_UP_ADVICE, Finding
from devhook.policy import Policy, dotted, usable_policy
from devhook.survey import Survey, bad_policy

_WIRED = {"slurm": "it is set up as the manual asks"}
_LEVELS = {REFUSE: "error", WARN: "warning"}


def examine(options: Namespace, wiring: Callable[[], tuple[list[str], list[Finding]]]) -> list[Json]:
    host, policy = open_host(options), Policy({})
    try:
        policy = open_policy(options, host, usable_policy)
    except BadInput as error:
        policy.error = error
    survey, values = Survey(Inventory(host), policy), dotted(policy.settings)
    if policy.error:
        rows = _rows(survey.judge([bad_policy(policy.error)]))
    else:
        rows = [_ok(POLICY, f"{policy.name} is valid" if policy.settings else "the defaults apply")]
    rows += [
        _ok(POLICY, f"{key} = {json.dumps(values[key])}, from {name}") for key, name in policy.origins.items()
    ]
    problems = survey.problems()
    if all(problem.level != REFUSE for problem in problems):
        rows.append(
            _ok("devices", f"{sum(judged.in_service for judged in survey.devices)} found, with no faults")
        )
    known = {key for judged in survey.devices for key in judged.device.deny_keys}
    advice = [
        SET_UP_ADVICE.finding(POLICY, f"deny names {selector}, which is not here", "devhook list")
        for selector in sorted(policy.deny - known)
    ]
    rows += _rows([*problems, *survey.judge([*advice, *_shifting_names(survey, policy)])])
    if options.host is None and survey.devices:
        rows += _about_monitor(survey)
    wired, findings = wiring()
    rows += [_ok(engine, _WIRED.get(engine, "it calls the hook")) for engine in wired] + _rows(
        survey.judge(findings)
    )
    return rows


def _about_monitor(survey: Survey) -> list[Json]:
    standing = read_record(survey.host).get("standing")
    if standing == WATCHED:
        return [_ok("monitor", "it is running")]
    # Without systemd, nothing was to turn it on.
    if not (standing == STALE or (not standing and (os.path.exists(RECORD) or has_systemd()))):
        return []
    text = "it is not running, so a start learns of no fault that only a driver or root can see"
    remedy = (
        "devhook install; journalctl -u devhook-monitor" if has_systemd() else "run `devhook monitor` as root"
    )
    return _rows(survey.judge([SET_UP_ADVICE.finding("monitor", text, remedy)]))


def _shifting_names(survey: Survey, policy: Policy) -> Iterator[Finding]:
    """Drivers number their devices in the order in which they come up, which differs between boots."""
    for device in (judged.device for judged in survey.devices):
        is_counted = re.fullmatch(r"\w+_\d+", device.name) or any(n.name == device.name for n in device.nodes)
        if (
            is_counted
            and device.bdf in device.keys
            and policy.deny.intersection(device.deny_keys) == {device.name}
        ):
            text = f"deny names {device.name}, which can be another card after a boot or on another node"
            yield SET_UP_ADVICE.finding(POLICY, text, f"deny it by its BDF, {device.bdf}, or by its netdev")


def _ok(subject: str, text: str) -> Json:
    return {"level": "ok", "subject": subject, "finding": text, "remedy": "", "check": None, "fault": None}


def _rows(findings: list[Problem]) -> list[Json]:
    return [
        {
            **_ok(f.subject, f.text),
            "level": _LEVELS[f.level],
            "remedy": f.remedy,
            "check": f.check,
            "fault": f.fault,
        }
        for f in findings
        if f.level in _LEVELS
    ]
