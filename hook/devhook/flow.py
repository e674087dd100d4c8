"""The one flow behind every door: plan, apply, verify, record."""

from __future__ import annotations

from devhook import journal
from devhook.apply.mounts import apply_mounts
from devhook.confirm import confirm
from devhook.container import Container, OtherContainer
from devhook.errors import BAD_INPUT, DONE, REFUSED, BadInput, Problem, Refusal, explain
from devhook.host import Host
from devhook.inventory import Inventory
from devhook.plan import make_plan
from devhook.policy import Policy, load_policy
from devhook.records import record_grant
from devhook.verify import opening, verify

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from devhook.plan.model import Plan
    from devhook.plan.target import Target
    from devhook.request import Request

_OTHER_ROUTES = "start it through devhook-runtime or CDI, which put the rules in the spec"


class Attempt:
    """One call of a hook. Whatever goes wrong in it stops the container, and is explained."""

    def __init__(self, debug: bool = False) -> None:
        self.debug = debug
        self.name = ""
        self.warnings: list[str] = []
        # A runtime's --log file, and whether it is JSON.
        self.log: tuple[str, bool] | None = None

    def run(self, work: Callable[[Attempt], None]) -> int:
        failure: Exception | None = None
        try:
            work(self)
        except Exception as error:
            failure = error
        for warning in self.warnings:
            journal.say("warning", warning, self.name)
        if failure is None:
            return DONE
        from devhook.report import Report

        Report(self.name, self.log).failure(failure, self.debug)
        return BAD_INPUT if isinstance(failure, BadInput) else REFUSED

    def trace(self, text: str) -> None:
        if self.debug:
            from devhook.report import Report

            Report(self.name).debug(text)


def settled_plan(request: Request, policy: Policy, target: Target) -> Plan:
    """The plan for this machine, once nodes that were about to appear have had their chance."""

    def attempt() -> Plan:
        return make_plan(request, Inventory(Host(), policy.driver_root, target.rdma_view), policy, target)

    plan = attempt()
    if plan.absent:
        from devhook.settle import settle

        settle(list(plan.absent.values()), policy.driver_root)
        plan = attempt()
    return plan


def provide(
    attempt: Attempt, request: Request, target: Target, container: Container, source: str = "env"
) -> None:
    policy = load_policy()
    plan = settled_plan(request, policy, target)
    attempt.warnings += plan.warnings
    for line in (*plan.notes, f"nodes: {' '.join(plan.nodes)}", f"covers: {' '.join(plan.covers)}"):
        attempt.trace(line)
    if plan.problems:
        raise plan.refusal(plan.problems)
    step, remedy = "add its nodes and mounts", "check the volumes and image at that path"
    try:
        if not target.by_cdi:
            apply_mounts(plan, container)
            step, remedy = "add its device rules", _OTHER_ROUTES
            _apply_rules(attempt, plan, policy, target, container)
        step, remedy = "verify its devices", "devhook doctor"
        held = verify(plan, container, as_user=not target.owners_may_change)
    except OSError as error:
        raise plan.refusal([Problem("the container", f"cannot {step}: {explain(error)}", remedy)]) from None
    confirm(Host(), plan, held)
    record_grant(container, held, source)


def _apply_rules(attempt: Attempt, plan: Plan, policy: Policy, target: Target, container: Container) -> None:
    nodes = [node for node in plan.nodes.values() if not target.grants.permits(node)]
    if nodes and isinstance(container, OtherContainer):
        from devhook.apply.rules import allow_nodes

        theirs = []
        if target.toolkit == "before":
            from devhook.inventory.nvidia import existing_nodes

            theirs = opening(container, [n for n in existing_nodes(Host()) if not target.grants.permits(n)])
        if reason := allow_nodes(nodes, container, theirs):
            text = f"its devices would be lost at the next systemctl daemon-reload: {reason}"
            if policy.require_lasting:
                remedy = f"{_OTHER_ROUTES}, or set require_lasting = false"
                raise Refusal("its grant would not last", [Problem("the container", text, remedy)])
            attempt.warnings.append(text)
