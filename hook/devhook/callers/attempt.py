"""One call of a hook: the flow's verdict, or whatever went wrong in it, delivered to those who must hear."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from devhook.container.access import Access
from devhook.container.live import LiveContainer
from devhook.errors import (
    BAD_INPUT,
    DONE,
    NOTE,
    REFUSE,
    REFUSED,
    WARN,
    BadInput,
    Problem,
    Refusal,
    printable,
    shorten,
)
from devhook.flow import judge_failure, run
from devhook.host import Host
from devhook.inventory import Inventory
from devhook.linux import process
from devhook.plan.result import Plan
from devhook.plan.target import Target
from devhook.policy import usable_policy
from devhook.records.grants import record_grant
from devhook.request import Request

if TYPE_CHECKING:
    from devhook.plan.testing import Test
    from devhook.probe import Result

    # A route's way to have a test run. It returns the plan with as much as is known of the outcome.
    Tester = Callable[[Test], Plan]

# Why a test cannot run, and the remedy.
NOT_PACKAGED = "only the packaged build can run inside an image", "install devhook's deb or rpm"
_MAX_WARNINGS = 32


class Attempt:
    def __init__(self, debug: bool = False) -> None:
        self.debug = debug
        self.name = ""
        # The pod or job that the container belongs to.
        self.labels: Mapping[str, str] = {}
        # The variables of the Slurm job that starts it, if one does.
        self.job_env: Mapping[str, str] = {}
        self.warnings: Sequence[Problem] = ()
        # Puts text where the container's user looks, and says whether they will see it there.
        self.tell: Callable[[str], bool] | None = _echo
        # A runtime's --log file, and whether it is JSON.
        self.log: tuple[str, bool] | None = None
        # As much as is known of the container, by which an error is judged.
        self.request: Request | None = None
        self.target = Target()

    @property
    def context(self) -> dict[str, str]:
        """Says who and where. The user is the kernel's word, and never a variable's."""
        import pwd

        user = ""
        with suppress(KeyError, OSError):
            user = str(process.real_uid())
            user = pwd.getpwuid(int(user)).pw_name
        return {"user": user, "node": os.uname().nodename, **self.labels, "container": self.name}

    def join_job(self, env: Mapping[str, str]) -> None:
        """Takes the variables of whoever starts the container."""
        if env.get("SLURM_JOB_ID"):
            from devhook.slurm import labels_of

            self.job_env, self.labels = env, {**self.labels, **labels_of(env)}

    def in_job(self, target: Target, is_shared: bool = False) -> Target:
        """Returns the target as its job has it. It `is_shared` if all of a step's tasks are to join it."""
        if not self.job_env:
            return target
        from devhook.slurm.step import in_step

        return in_step(target, self.job_env, is_shared)

    def run(self, work: Callable[["Attempt"], None], excuses_errors: bool = True) -> int:
        try:
            work(self)
        except Exception as error:
            from devhook.report.events import Events, summary

            may_start = excuses_errors and not isinstance(error, Refusal)
            problem = judge_failure(summary(error), self.request, self.target) if may_start else None
            if problem is None or problem.level == REFUSE:
                self.warn(started=False)
                Events(self.context, self.log).refusal(error, self.debug)
                if self.job_env:
                    from devhook.slurm.comments import keep_refusal

                    problems = error.problems if isinstance(error, Refusal) else []
                    keep_refusal(summary(error), problems, self.context, self.job_env)
                return BAD_INPUT if isinstance(error, BadInput) else REFUSED
            self.warnings = [*self.warnings, problem]
        self.warn(started=True)
        return DONE

    def start(
        self, request: Request, target: Target, access: Access, tester: "Tester", source: str = "env"
    ) -> None:
        """Takes a live container through the flow, and records what it holds."""
        policy, self.request, self.target = usable_policy(), request, target
        self.tell = access.tell if policy.show_warnings else None
        inventory, container = Inventory(Host()), LiveContainer(access, target.spec)
        plan = run(inventory, request, policy, target, container)
        if (request.tests or policy.test_at_start) and not plan.problems:
            from devhook.plan.testing import prepare_test

            plan = tester(prepare_test(plan, inventory, target, container.open_image))
        if self.debug:
            self._trace(plan)
        self.conclude(plan)
        held = [device for seen in plan.observations for device in seen.held]
        record_grant(access.name, access.leader, self.labels, held, source, access.pid)

    def again(self) -> "Attempt":
        """Returns one for the same start, in a process that outlives the hook. It prints all that it says."""
        later = Attempt(self.debug)
        later.name, later.labels, later.job_env = self.name, self.labels, self.job_env
        later.request, later.target = self.request, self.target
        later.tell, later.log = self.tell and _echo, (os.devnull, False)
        return later

    def tested(self, test: "Test", results: "Sequence[Result]") -> Plan:
        """A pass is told only to the journal."""
        from devhook.probe import PASSED
        from devhook.report import journal

        if passed := [
            item.device.name for item, result in test.outcomes(results) if result.outcome == PASSED
        ]:
            journal.send(
                "info", printable(f"devhook: info: passed the test: {', '.join(passed)}"), self.context
            )
        return test.judged(results)

    def conclude(self, plan: Plan, told: Plan | None = None) -> None:
        self.warnings = [each for each in plan.at_level(WARN) if not (told and each in told.findings)]
        if plan.problems:
            raise plan.refusal()

    def inform(self, text: str) -> None:
        from devhook.report import journal

        journal.send("info", line := f"devhook: info: {printable(text)}", self.context)
        journal.echo(line)

    def _trace(self, plan: Plan) -> None:
        from devhook.report.events import Events

        stances = (f"{grant.family}: {grant.terms.stance}" for grant in plan.grants)
        edits = f"nodes: {' '.join(plan.nodes)}", f"covers: {' '.join(plan.edits.covers)}"
        for line in (*stances, *(note.sentence() for note in plan.at_level(NOTE)), *edits):
            Events(self.context).debug(line)

    def warn(self, started: bool) -> None:
        if not self.warnings:
            return
        from devhook.records.messages import record_warnings
        from devhook.report import journal

        told, context = by_cause(self.warnings, self.target.caller.advice.regrant), self.context
        warnings = told[:_MAX_WARNINGS]
        lines = [f"devhook: warning: {printable(warning.sentence())}" for warning in warnings]
        for warning, line in zip(warnings, lines, strict=True):
            journal.send("warning", line, {**context, **journal.about([warning])})
        if more := len(told) - len(warnings):
            lines.append(f"devhook: warning: and {more} more, which `devhook plan` lists")
        if not started:
            journal.echo("\n".join(lines))
            return
        record_warnings(context, "\n".join(lines), self.warnings[:_MAX_WARNINGS])
        if self.tell and self.job_env:
            from devhook.slurm.job_output import tell_job

            tell_job(told, "\n".join(lines), self.tell, context, self.job_env)
        elif self.tell:
            self.tell("\n".join(lines))


def by_cause(warnings: Sequence[Problem], vague_remedy: str) -> list[Problem]:
    """Makes one warning of those about devices that a single change mends."""
    groups: dict[object, list[Problem]] = {}
    for each in warnings:
        is_shared = each.device and each.remedy not in ("", vague_remedy)
        groups.setdefault((each.check, each.remedy) if is_shared else each, []).append(each)
    told = []
    for first, *others in groups.values():
        subjects = dict.fromkeys(each.subject for each in others if each.subject != first.subject)
        texts = dict.fromkeys(each.text for each in (first, *others) if each.subject == first.subject)
        more = [f"the like holds for {shorten(', '.join(subjects), 200)}"] if subjects else []
        told.append(first._replace(text="; ".join((*texts, *more))))
    return told


def _echo(text: str) -> bool:
    """Stands in until there is a container to tell. Few engines show a hook's own stderr."""
    from devhook.report import journal

    journal.echo(text)
    return False
