"""The test of a container's devices: the order for the probe, and the plan in the light of its results."""

from collections.abc import Mapping, Sequence

from devhook.inventory import Inventory
from devhook.job import NOT_TESTED
from devhook.job.context import Job
from devhook.job.outcomes import finding_of
from devhook.job.trials import Item, items_of
from devhook.model.checks import CONTAINER, Finding
from devhook.plan.job import job_of
from devhook.plan.observing import ImageSource
from devhook.plan.result import Plan
from devhook.plan.target import Target
from devhook.probe import FAILED, GLIBC_PARTS, PASSED, START, UNTRIED, Order, Result, Trial


class Test:
    def __init__(self, plan: Plan, job: Job, items: Sequence[Item]) -> None:
        self.plan, self.job, self.items = plan, job, items
        self.trials: list[Trial] = [item.trial for item in items if item.trial]

    def order(self, env: Mapping[str, str], cwd: str) -> Order:
        """For a container, whose image may lack parts of glibc."""
        loader = self.job.software.loader if self.job.software else self.job.second_loader
        lacks = [part for part in GLIBC_PARTS if not loader.find(part)]
        return Order(self.trials, env, self.plan.policy.test_seconds, cwd, lacks)

    def outcomes(self, results: Sequence[Result]) -> list[tuple[Item, Result]]:
        """Takes a result for each trial, and returns one for each item."""
        each = iter(results)
        pairs = [
            (item, next(each) if item.trial else Result(UNTRIED, (), item.reason)) for item in self.items
        ]
        broken = [item.trial for item, result in pairs if result.outcome == FAILED]
        for index, (item, result) in enumerate(pairs):
            if (
                item.trial
                and item.trial.peer in broken
                and result[:1] + result.steps[-1:] == (FAILED, "gpudirect")
            ):
                pairs[index] = item, Result(UNTRIED, result.steps, "its adapter has failed its own test")
        return pairs

    def finding(self, item: Item, result: Result) -> Finding:
        return finding_of(item, result, self.plan.caller.advice)

    def judged(self, results: Sequence[Result]) -> Plan:
        if results and all(each[:2] == (UNTRIED, (START,)) for each in results):
            return self.impossible(results[0].text, "")
        lacking = [
            self.finding(item, result)
            for item, result in self.outcomes(results)
            if result.outcome == FAILED or (item.matters and result.outcome != PASSED)
        ]
        return self.plan.then(lacking) if lacking or self.trials else self.impossible("", "")

    def impossible(self, reason: str, remedy: str) -> Plan:
        """The policy asks for a test only of a container that has something to test."""
        if any(item.matters for item in self.items):
            return self.plan.then([NOT_TESTED.finding(CONTAINER, f"it was not tested: {reason}", remedy)])
        nothing = NOT_TESTED.finding(
            CONTAINER, "it was given no device to test", "ask for one, or unset DEVHOOK_TEST"
        )
        return self.plan.then([nothing] * self.plan.request.tests)


def prepare_test(plan: Plan, inventory: Inventory, target: Target, open_image: ImageSource) -> Test:
    held = [device for seen in plan.observations for device in seen.held]
    # Only its own variable has a privileged container tested on what it does not name.
    job, _ = job_of(plan, inventory, target, open_image, target.spec.privileged and plan.request.tests)
    return Test(plan, job, items_of(job, held))
