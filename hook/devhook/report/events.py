"""Refusals and debug logs, as structured events."""

import traceback
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import structlog

from devhook.errors import NODE, BadInput, Problem, Refusal, explain, printable, shorten, unexpected
from devhook.model.checks import MEMLOCK
from devhook.records.messages import record_refusal
from devhook.report import journal
from devhook.report.runtime_log import tell_engine

_MAX_PROBLEMS = 200
Event = MutableMapping[str, Any]


class Events:
    def __init__(self, context: Mapping[str, str], runtime_log: tuple[str, bool] | None = None) -> None:
        """`context` has the container's id, and its job or pod."""
        self._name = _short_name(context["container"])
        processors = [_describe, _render, _to_journal, _to_records, _to_engine]
        self._log = structlog.wrap_logger(structlog.ReturnLogger(), processors).bind(
            **context, runtime_log=runtime_log
        )

    def debug(self, text: str) -> None:
        self._log.debug(text)

    def refusal(self, error: Exception, debug: bool) -> None:
        if debug:
            traceback.print_exception(error)
        findings = error.problems if isinstance(error, Refusal) else []
        headline = f"refusing to start {self._name}: {summary(error)}" if self._name else summary(error)
        self._log.error(headline, findings=findings, is_refusal=bool(self._name))

    def failed_update(self, error: Exception) -> None:
        """The container runs on as it was, so there is no refusal to record."""
        self._log.error(f"cannot update {self._name}: {summary(error)}")


def summary(error: Exception) -> str:
    if isinstance(error, Refusal | BadInput):
        return str(error)
    return f"cannot go on: {explain(error)}" if isinstance(error, OSError) else unexpected(error)


def _short_name(name: str) -> str:
    # Engines show the first 12 of a generated id's 64 digits.
    return name[:12] if len(name) == 64 else shorten(name, 64)


def _describe(_logger: object, _level: str, event: Event) -> Event:
    return {"findings": [], **event, **journal.about(event.get("findings", []))}


def _render(_logger: object, level: str, event: Event) -> Event:
    findings: Sequence[Problem] = event["findings"]
    lines = [f"devhook: {'' if level == 'error' else f'{level}: '}{printable(event['event'])}"]
    lines += [line for finding in findings[:_MAX_PROBLEMS] for line in finding.lines()]
    if len(findings) > _MAX_PROBLEMS:
        lines.append(f"  and {len(findings) - _MAX_PROBLEMS} more, which `devhook plan --json` lists")
    if event.get("is_refusal") and (job := event.get("slurm_job")):
        step = ".".join(filter(None, (job, event.get("slurm_step"))))
        facts = (
            f"job {step} of {event['user']} on {event['node']}, where `devhook why {job}` shows this again"
        )
        # Every node has the same limits.
        is_nodes = any(finding.fault == NODE and finding.check != MEMLOCK.id for finding in findings)
        advice = (
            f"submit again with --exclude={event['node']}, and tell the admin"
            if is_nodes
            else "for the admin"
        )
        lines.append(printable(shorten(f"  {advice}: {facts}", 400)))
    return {**event, "message": "\n".join(lines)}


def _to_journal(_logger: object, level: str, event: Event) -> Event:
    journal.send(level, event["message"], event)
    journal.echo(event["message"])
    return event


def _to_records(_logger: object, _level: str, event: Event) -> Event:
    if event.get("is_refusal"):
        record_refusal(event, event["message"], event["findings"][:_MAX_PROBLEMS])
    return event


def _to_engine(_logger: object, level: str, event: Event) -> Event:
    if level == "error":
        tell_engine(event["message"], event["runtime_log"])
    return event
