"""The last stage: tell `job/` what the container has, and add what it makes of that."""

from collections.abc import Callable, Sequence
from functools import cache

from devhook.errors import explain, unexpected
from devhook.families import FAMILIES, family_named
from devhook.families.covers import is_covered
from devhook.inventory import Inventory
from devhook.job import Unit
from devhook.job.context import GIVEN, ON_HOST, USABLE, Container, Job
from devhook.job.judging import judge
from devhook.model.caller import CHECK, LATER, START
from devhook.model.checks import CONTAINER, SET_UP_ADVICE
from devhook.model.device import Device
from devhook.model.grant import ACCELERATOR, Choice, Edits, Grant, Observation
from devhook.plan.observing import ImageSource
from devhook.plan.result import Plan
from devhook.plan.stance import terms_by_family
from devhook.plan.target import Target


def with_job(plan: Plan, inventory: Inventory, target: Target, open_image: ImageSource) -> Plan:
    """A job's checks only warn, and so does their failure."""
    if target.caller.purpose not in (START, CHECK) or not target.caller.judges_job:
        return plan
    try:
        job, observation = job_of(plan, inventory, target, open_image)
        families = (family for family in FAMILIES if job.container.units(family.name, GIVEN))
        own = [
            (check, observation(family.name)) for family in families for check in family.steps().job_checks
        ]
        return plan.then(judge(job, own), unused=job.unused)
    except Exception as error:
        cause = explain(error) if isinstance(error, OSError) else unexpected(error)
        return plan.then(
            [SET_UP_ADVICE.finding(CONTAINER, f"its settings and image were not checked: {cause}")]
        )


def job_of(
    plan: Plan, inventory: Inventory, target: Target, open_image: ImageSource, takes_all: bool = False
) -> tuple[Job, Callable[[str], Observation]]:
    """Returns with it the way to what is seen of any family.

    If it `takes_all`, it counts as given every device that opens, of a family that it does not ask for.
    """
    spec, caller, _ = target
    observed = {seen.grant.family: seen for seen in plan.observations}
    roles = {family_named(name).role for name in observed}
    has_only_allocated_gpus = ACCELERATOR in caller.allocated - roles

    @cache
    def observation(name: str) -> Observation:
        """A family that the plan has left unread is read only if a setting or a check depends on it."""
        if name in observed:
            return observed[name]
        terms = terms_by_family(plan.request, plan.policy, target)[name]
        scan = inventory.scan_for_others(family_named(name), terms)
        return Observation(Grant(name, terms, scan, Choice(), Edits()), (), {})

    @cache
    def units(name: str, which: str) -> Sequence[Unit]:
        if which == GIVEN and takes_all and not (name in observed and observed[name].terms.selections):
            return units(name, USABLE)
        if name not in observed and which != ON_HOST:
            prefixes = family_named(name).node_prefixes
            may_open = spec.given.whole_dev or any(path.startswith(prefixes) for path in spec.given.paths)
            # A job that asks for no GPU has those that its scheduler lets it open.
            if which == GIVEN and has_only_allocated_gpus and family_named(name).role == ACCELERATOR:
                return units(name, USABLE)
            if not (spec.holds_under(prefixes) if which == GIVEN else may_open):
                return ()
        devices = _devices(seen := observation(name), which, name in observed)
        return family_named(name).steps().units(inventory.host, seen, devices) if devices else ()

    asked = (name for name, seen in observed.items() if not all(each.none for each in seen.terms.selections))
    failed = (name for name, seen in observed.items() if seen.scan.failure)
    hooks = caller.earlier_hooks | caller.later_hooks
    served = (family.name for family in FAMILIES if not hooks.isdisjoint(family.tool.hooks))
    container = Container(
        dict(plan.request.env),
        spec,
        caller,
        open_image,
        units,
        frozenset((*asked, *failed, *served)),
        lambda name: (
            caller.advice.request if caller.in_pod else f"set {family_named(name).variables[-1]}=all"
        ),
        plan.condition.redirecting,
        plan.findings,
    )
    return Job(inventory.host, container), observation


def _devices(seen: Observation, which: str, is_planned: bool) -> list[Device]:
    terms, devices, covers = seen.terms, seen.scan.devices, seen.grant.edits.covers
    given, caller = terms.spec.given, terms.caller
    if which == ON_HOST:
        return [device for device in devices if terms.offers(device) and not device.by_name_only]
    held = set(seen.grant.choice.devices if terms.stance.giver == LATER else seen.held)
    opens: Callable[..., bool] | None = given.reaches
    if which == GIVEN:
        # Such a pod may be the device plugin itself.
        if terms.spec.has_every_device and caller.in_pod and not terms.stance.gives:
            held.intersection_update(seen.grant.choice.named)
        # What another of devhook's hooks checks is in no plan of this one.
        is_anothers = not is_planned or seen.grant.family in caller.cdi_families
        opens = given.holds if is_anothers and not terms.spec.has_every_device else None
    return [
        device
        for device in devices
        if device in held
        or (
            opens
            and device.nodes
            and not (device.unavailable or device.nodes[0].denial or is_covered(device.nodes[0].path, covers))
            and opens(device.nodes[0])
        )
    ]
