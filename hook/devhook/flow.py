"""The one flow behind every route: plan, apply, inspect, judge, record."""

from collections.abc import Iterator
from contextlib import contextmanager

from devhook.checks.inside import others_nodes, verified
from devhook.container.access import Container
from devhook.container.inspection import look_at
from devhook.container.mounts import apply_mounts
from devhook.errors import IMAGE, WARN, BadInput, Finding, explain
from devhook.families import FAMILIES, node_prefixes
from devhook.host import Host
from devhook.host.nodes import existing_nodes
from devhook.inventory import Inventory
from devhook.inventory.changes import read_changes
from devhook.inventory.details import with_details, with_image
from devhook.inventory.facts import hides_adapters, terms_for, with_standing
from devhook.model.checks import CONTAINER, DRIVER_FILES, SET_UP
from devhook.model.grant import DEFER, START, Grant
from devhook.model.target import Given, Target
from devhook.plan import make_plan
from devhook.plan.result import Plan
from devhook.policy import Policy, load_policy, policy_or_default
from devhook.records.grants import record_grant
from devhook.report.attempt import Attempt
from devhook.request import Request

_OTHER_ROUTES = "start it through devhook-runtime or CDI, which put the rules in the spec"


def provide(
    attempt: Attempt, request: Request, target: Target, container: Container, source: str = "env"
) -> None:
    policy = policy_for(request, target)
    attempt.tell = container.tell if policy.show_warnings else None
    plan = patient_plan(request, policy, target)
    if not plan.problems:
        plan = Plan(request, policy, [_with_image(grant, container) for grant in plan.grants])
    for line in (*plan.notes, f"nodes: {' '.join(plan.nodes)}", f"covers: {' '.join(plan.covers)}"):
        attempt.trace(line)
    _conclude(attempt, plan)

    mishaps: list[Finding] = []
    if policy.error:
        text = f"it starts with no device, and unjudged by a policy that has an error: {policy.error}"
        mishaps.append(SET_UP.finding(CONTAINER, text, "devhook doctor", WARN))

    @contextmanager
    def step(aim: str, remedy: str) -> Iterator[None]:
        """Where a failure only warns, the later steps still give what can be given."""
        try:
            yield
        except OSError as error:
            mishaps.append(SET_UP.finding(CONTAINER, f"cannot {aim}: {explain(error)}", remedy))
            _conclude(attempt, Plan(request, policy, plan.grants, mishaps))

    if not target.by_cdi:
        with step("add its nodes and mounts", "check the volumes and image at that path"):
            mishaps += map(_about_a_file, apply_mounts(plan, container))
        with step("add its device rules", _OTHER_ROUTES):
            mishaps += _add_rules(plan, target, container)
    grants = list(plan.grants)
    with step("verify its devices", "devhook doctor"):
        grants = _inspected(plan, target, container)
    if policy.error and any(grant.held for grant in grants):
        raise policy.error  # Another tool's hook gave it a device after all.
    _conclude(attempt, Plan(request, policy, grants, mishaps))

    asked = (grant for grant in grants if not grant.terms.only_warns)
    if changes := [finding for grant in asked for finding in read_changes(Host(), grant)]:
        _conclude(attempt, Plan(request, policy, grants, mishaps + changes))
    held = [device for grant in grants for device in grant.held]
    record_grant(container.name, container.pid, attempt.labels, held, source)


def as_it_binds(request: Request, target: Target) -> Request:
    """False if it has only lenient variables that give nothing, which no broken policy or restore stops."""
    asked = [f for f in FAMILIES if f.lenient and not request.selections.keys().isdisjoint(f.variables)]
    if not asked:
        return request
    policy = policy_or_default()
    terms = {family.name: terms_for(family, request, policy, target, START, {}) for family in asked}
    aside = (
        family
        for family in asked
        if all(selection.none for selection in terms[family.name].selections)
        or with_standing(Host(), family, terms[family.name]).advisory
    )
    return Request(request.env, frozenset(variable for family in aside for variable in family.variables))


def is_of_concern(request: Request, target: Target) -> bool:
    if request.selections or target.holds_under(node_prefixes()):
        return True
    policy = policy_or_default()
    return bool(policy.defaults) or hides_adapters(policy, target)


def policy_for(request: Request, target: Target) -> Policy:
    """An error in it stops only what could get a device. A CPU pod on a GPU image asks, and gets none."""
    if not request:
        return policy_or_default()
    try:
        return load_policy()
    except BadInput as error:
        if not target.in_pod or _could_get_a_device(request, target):
            raise
        defaults = Policy({})
        defaults.error = error
        return defaults


def _could_get_a_device(request: Request, target: Target) -> bool:
    # The policy that cannot be read may allow the pod's namespace.
    plan = make_plan(request, Inventory(Host()), Policy({"allow_namespaces": ["*"]}), target)
    return bool(plan.problems) or any(grant.held or grant.choice.mode == DEFER for grant in plan.grants)


def patient_plan(request: Request, policy: Policy, target: Target) -> Plan:
    """The plan for this machine, once nodes that were about to appear have had their chance."""
    plan = make_plan(request, Inventory(Host()), policy, target)
    if not plan.absent:
        return plan
    from devhook.container.waiting import await_nodes

    await_nodes(plan.absent)
    return make_plan(request, Inventory(Host()), policy, target._replace(has_waited=True))


def _about_a_file(lack: str) -> Finding:
    finding = DRIVER_FILES.finding("the image", lack, "correct the image or the volume at that path")
    return finding._replace(fault=IMAGE)


def _conclude(attempt: Attempt, plan: Plan) -> None:
    attempt.warnings = plan.at_level(WARN)
    if plan.problems:
        raise plan.refusal()


def _add_rules(plan: Plan, target: Target, container: Container) -> list[Finding]:
    nodes = [node for node in plan.nodes.values() if not target.given.permits(node)]
    if not nodes:
        return []
    from devhook.checks.inside import obstacle
    from devhook.container.rules import allow_nodes

    # Their hooks can serve a container that sets no variable, so the plan may not have these families.
    served = (family for family in FAMILIES if not target.earlier_hooks.isdisjoint(family.oci_hooks))
    existing = (node for family in served for node in existing_nodes(Host(), family.node_prefixes))
    found = [node for node in existing if not target.given.permits(node)]
    sights = look_at(container, found, as_user=False)
    theirs = [node for node in found if not obstacle("", node, sights[node.path], as_user=False)]
    if not (reason := allow_nodes(nodes, container, theirs)):
        return []
    text = f"its devices would be lost at the next systemctl daemon-reload: {reason}"
    if plan.policy.require_lasting:
        remedy = f"{_OTHER_ROUTES}, or set require_lasting = false"
        return [SET_UP.finding(CONTAINER, text, remedy, cause="its grant would not last")]
    return [SET_UP.finding(CONTAINER, text, _OTHER_ROUTES, WARN)]


def _inspected(plan: Plan, target: Target, container: Container) -> list[Grant]:
    added = look_at(container, plan.nodes.values(), as_user=not target.any_user)
    others = look_at(
        container, [node for grant in plan.grants for node in others_nodes(grant)], as_user=False
    )
    for node in (node for grant in plan.grants for node in others_nodes(grant)):
        if not others[node.path].file_mode and Given(target.given.pending).presents(node):
            others[node.path] = node.sight()  # It is yet to be bound, and will then be as the host has it.
    grants = []
    for planned in plan.grants:
        grant = verified(planned, added, others)
        # Another tool's hook may have given devices that the spec does not list.
        has_more = not set(grant.held).issubset(planned.held)
        grants.append(
            _with_image(with_details(Host(), grant), container)._replace(files=grant.files)
            if has_more
            else grant
        )
    return grants


def _with_image(grant: Grant, container: Container) -> Grant:
    return with_image(grant, container.open_root(), container.env, container.cwd)
