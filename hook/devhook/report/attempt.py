"""One call of a hook. Whatever goes wrong in it stops the container, and is explained."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from devhook.checks import lowered
from devhook.errors import BAD_INPUT, DONE, REFUSED, BadInput, Finding, Refusal, printable
from devhook.linux import process
from devhook.model.checks import CONTAINER, SET_UP
from devhook.policy import policy_or_default

_MAX_WARNINGS = 32


class Attempt:
    def __init__(self, debug: bool = False) -> None:
        self.debug = debug
        self.name = ""
        # The pod or job that the container belongs to.
        self.labels: Mapping[str, str] = {}
        self.warnings: Sequence[Finding] = ()
        # Puts text on the container's own stderr, and says whether its user will see it there.
        self.tell: Callable[[str], bool] | None = None
        # A runtime's --log file, and whether it is JSON.
        self.log: tuple[str, bool] | None = None
        # A container that asks for nothing is stopped by a verdict, and never by an error.
        self.asks_for_nothing = False
        self.always_enforces = False

    @property
    def context(self) -> dict[str, str]:
        """Who and where. The user is the kernel's word, and never a variable's."""
        import pwd

        user = ""
        with suppress(KeyError, OSError):
            user = str(process.real_uid())
            user = pwd.getpwuid(int(user)).pw_name
        return {"user": user, "node": os.uname().nodename, **self.labels, "container": self.name}

    def run(self, work: Callable[["Attempt"], None]) -> int:
        try:
            work(self)
        except Exception as error:
            from devhook.report.events import Events, summary

            if self.asks_for_nothing and not isinstance(error, Refusal):
                self.inform(f"its devices were not checked: {summary(error)}")
                return DONE
            if not self.always_enforces and not policy_or_default().enforce:
                found = (
                    error.problems
                    if isinstance(error, Refusal)
                    else [SET_UP.finding(CONTAINER, summary(error))]
                )
                self.warnings = [*self.warnings, *map(lowered, found)]
                self._warn(started=True)
                return DONE
            self._warn(started=False)
            Events(self.context, self.log).refusal(error, self.debug)
            return BAD_INPUT if isinstance(error, BadInput) else REFUSED
        self._warn(started=True)
        return DONE

    def inform(self, text: str) -> None:
        from devhook.report import journal

        journal.send("info", line := f"devhook: info: {printable(text)}", self.context)
        journal.echo(line)

    def trace(self, text: str) -> None:
        if self.debug:
            from devhook.report.events import Events

            Events(self.context).debug(text)

    def _warn(self, started: bool) -> None:
        if not self.warnings:
            return
        from devhook.records.messages import record_warnings
        from devhook.report import journal

        warnings, context = self.warnings[:_MAX_WARNINGS], self.context
        lines = [f"devhook: warning: {printable(warning.sentence())}" for warning in warnings]
        for warning, line in zip(warnings, lines, strict=True):
            journal.send("warning", line, {**context, **journal.about([warning])})
        if more := len(self.warnings) - len(warnings):
            lines.append(f"devhook: warning: and {more} more, which `devhook plan` lists")
        if not started:
            journal.echo("\n".join(lines))
            return
        record_warnings(context, "\n".join(lines), warnings)
        if self.tell and not self.tell("\n".join(lines)) and context.get("slurm_job"):
            from devhook.report.slurm_job import tell_job

            tell_job(self.warnings, context, os.environ)
