"""`doctor`."""

import json
import re
from argparse import Namespace
from collections.abc import Iterator

from devhook.cli.options import open_host, open_policy
from devhook.cli.printing import paint, print_json
from devhook.errors import DONE, REFUSE, REFUSED, WARN, BadInput, Finding, printable, shorten
from devhook.families import family_named
from devhook.families.reports import reports_of
from devhook.install.diagnosis import wiring_findings
from devhook.inventory import Inventory
from devhook.model import Json
from devhook.model.checks import SET_UP
from devhook.plan.survey import Survey, host_findings, survey_host
from devhook.policy import Policy, dotted

_MAX_REASON = 200
_LEVELS = {REFUSE: "error", WARN: "warning"}


def run(options: Namespace) -> int:
    rows = _examine(options)
    errors = [row for row in rows if row["level"] == "error"]
    if options.json:
        print_json({"healthy": not errors, "findings": rows})
    elif not options.quiet:
        for row in rows:
            print(paint(f"{row['level']:8}", row["level"]) + printable(f"{row['subject']}: {row['finding']}"))
            if row["remedy"]:
                print(printable(f"{'':10}try: {row['remedy']}"))
    elif errors:
        more = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
        print(
            shorten(printable(f"devhook: {errors[0]['subject']}: {errors[0]['finding']}"), _MAX_REASON) + more
        )
    return REFUSED if errors else DONE


def _examine(options: Namespace) -> list[Json]:
    host, policy = open_host(options), Policy({})
    try:
        policy = open_policy(options, host)
        rows = [_ok("policy", f"{policy.name} is valid" if policy.settings else "the defaults apply")]
        values = dotted(policy.settings)
        rows += [
            _ok("policy", f"{key} = {json.dumps(values[key])}, from {name}")
            for key, name in policy.origins.items()
        ]
    except BadInput as error:
        rows = _rows([_bad_policy(error)])
    inventory = Inventory(host)
    survey = survey_host(inventory, policy)
    findings = [*_settings_findings(inventory, survey), *host_findings(inventory, survey, policy)]
    if all(finding.level != REFUSE for finding in findings):
        rows.append(
            _ok("devices", f"{sum(verdict.in_service for verdict in survey.verdicts)} found, with no faults")
        )
    known = {key for verdict in survey.verdicts for key in verdict.device.deny_keys}
    for selector in sorted(policy.deny - known):
        findings.append(
            SET_UP.finding("policy", f"deny names {selector}, which is not here", "devhook list", WARN)
        )
    rows += _rows([*findings, *_shifting_names(survey, policy)])
    # A snapshot holds no engine's configuration.
    if options.host is None and options.engine != ["none"]:
        wired, findings = wiring_findings(options.engine)
        rows += [_ok(engine, "it calls the hook") for engine in wired] + _rows(findings)
    return rows


def _shifting_names(survey: Survey, policy: Policy) -> Iterator[Finding]:
    """Drivers number their devices in the order in which they come up, which differs between boots."""
    for device in (verdict.device for verdict in survey.verdicts):
        is_counted = re.fullmatch(r"\w+_\d+", device.name) or any(n.name == device.name for n in device.nodes)
        if (
            is_counted
            and device.bdf in device.keys
            and policy.deny.intersection(device.deny_keys) == {device.name}
        ):
            text = f"deny names {device.name}, which can be another card after a boot or on another node"
            yield SET_UP.finding("policy", text, f"deny it by its BDF, {device.bdf}, or by its netdev", WARN)


def _settings_findings(inventory: Inventory, survey: Survey) -> list[Finding]:
    findings = []
    for grant in survey.grants:
        try:
            reports_of(family_named(grant.family)).check_settings(inventory.host, grant.terms)
        except (BadInput, OSError) as error:
            findings.append(_bad_policy(error))
    return findings


def _bad_policy(error: Exception) -> Finding:
    return SET_UP.finding("policy", str(error), "correct it; until then requests for devices fail")


def _ok(subject: str, text: str) -> Json:
    return {"level": "ok", "subject": subject, "finding": text, "remedy": "", "check": None, "fault": None}


def _rows(findings: list[Finding]) -> list[Json]:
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
