"""The one flow, behind every route and every command that judges a device."""

from devhook.checks.inside import Views, verified
from devhook.checks.verdict import strongest, verdict
from devhook.container.base import Container
from devhook.errors import Problem, explain
from devhook.families import node_prefixes
from devhook.inventory import Inventory
from devhook.job import NAMING_VARIABLES
from devhook.model.caller import SERVING, START
from devhook.model.checks import CONTAINER, SET_UP
from devhook.model.grant import Observation
from devhook.plan import plan_devices
from devhook.plan.job import with_job
from devhook.plan.observing import observe, read_changes
from devhook.plan.result import Plan
from devhook.plan.stance import hides_adapters, terms_by_family
from devhook.plan.target import Target
from devhook.policy import Policy, usable_policy
from devhook.request import Request


def run(inventory: Inventory, request: Request, policy: Policy, target: Target, container: Container) -> Plan:
    """Plans, applies, looks and judges. It changes nothing after the first verdict that refuses."""
    plan = _serve(inventory, request, policy, target, container)
    if container.has_job:
        plan = with_job(plan, inventory, target, container.open_image)
    if plan.problems or not container.is_starting:
        return plan
    return plan.then([change for seen in plan.observations for change in read_changes(inventory.host, seen)])


def _serve(
    inventory: Inventory, request: Request, policy: Policy, target: Target, container: Container
) -> Plan:
    plan = plan_devices(request, inventory, policy, target, container.open_image)
    if (absent := [node for grant in plan.grants for node in grant.absent]) and container.awaits(absent):
        plan = plan_devices(request, inventory, policy, target.told(has_waited=True), container.open_image)
    gives = any(g.terms.stance.serves and (g.edits.nodes or g.edits.files) for g in plan.grants)
    if policy.error and gives and target.caller.purpose == START:
        raise policy.error  # What is lost of the policy may be a limit.
    if plan.problems:
        return plan

    for mishap in container.apply(plan):
        if (plan := plan.then([mishap])).problems:
            return plan

    try:
        views = container.look_at(plan)
    except OSError as error:
        return plan.then(
            [SET_UP.finding(CONTAINER, f"cannot verify its devices: {explain(error)}", "devhook doctor")]
        )
    if views:
        plan = plan.then((), [_observe_again(plan, seen, views, container) for seen in plan.observations])
    return plan


def _observe_again(plan: Plan, seen: Observation, views: Views, container: Container) -> Observation:
    held, findings = verified(seen.grant, views)
    if set(held) == set(seen.held):
        return seen._replace(findings=findings)
    # Another tool's hook may have given devices that the spec does not list.
    return observe(plan.condition, seen.grant, held, container.open_image, findings)


def is_of_concern(request: Request, target: Target) -> bool:
    """Says whether the container asks for a device, is due, holds or names one, or policy has a say in it."""
    names_one = request.tests or any(map(request.env.get, NAMING_VARIABLES))
    if request or names_one or target.caller.allocation.promised or target.spec.holds_under(node_prefixes()):
        return True
    policy = usable_policy()
    return bool(policy.defaults) or hides_adapters(policy, target)


def judge_failure(cause: str, request: Request | None, target: Target) -> Problem:
    """Says what follows for a start in which devhook itself could not go on. Its request may be unknown."""
    policy, stance = usable_policy(), SERVING
    if request is not None:
        stance = strongest(terms.stance for terms in terms_by_family(request, policy, target).values())
    if stance.serves and policy.error:
        policy = Policy({})  # It enforces.
    finding = SET_UP.finding(CONTAINER, f"its devices were not checked: {cause}")
    return verdict([finding], stance, policy, target.caller)[0]
