"""Who gives a family's devices, and who asked. This is decided here, once, before the host is read."""

from devhook.families import FAMILIES
from devhook.families.interface import Family
from devhook.model.caller import (
    BY_DEFAULT,
    BY_VARIABLE,
    CHECK,
    DEVHOOK,
    EARLIER,
    LATER,
    NOBODY,
    SERVING,
    START,
    Stance,
)
from devhook.model.grant import ACCELERATOR, ADAPTER, GUEST_DEVICE, Terms
from devhook.model.selection import Selection
from devhook.plan.target import Target
from devhook.policy import Policy
from devhook.request import Request


def terms_by_family(request: Request, policy: Policy, target: Target) -> dict[str, Terms]:
    return {family.name: _terms(family, request, policy, target) for family in FAMILIES}


def may_take_devices(policy: Policy, target: Target) -> bool:
    """Says whether whoever sets a variable may have the device anyway. Any pod's author can set one."""
    caller = target.caller
    return not caller.in_pod or caller.by_cdi or target.spec.privileged or policy.allows(caller.namespace)


def hides_adapters(policy: Policy, target: Target) -> bool:
    """Says whether a pod is to see only its own adapters. A privileged one may be the device plugin."""
    caller = target.caller
    return policy.hides_in_pods and caller.in_pod and not (target.spec.has_every_device or caller.by_cdi)


def _terms(family: Family, request: Request, policy: Policy, target: Target) -> Terms:
    caller, spec, settings = target.caller, target.spec, policy.tables[family.name]
    is_surveyed = caller.purpose not in (START, CHECK) and family.name in (caller.families or [family.name])
    # Each device from one of our CDI specs is checked by a hook of its own.
    is_others = not caller.by_cdi and family.name not in caller.cdi_families
    selections = tuple(request.selections[name] for name in family.variables if name in request.selections)
    # An empty value counts as set, and so does one for the family's other variable.
    is_unset = request.env.keys().isdisjoint(family.variables)
    if caller.purpose == START and is_unset and is_others and may_take_devices(policy, target):
        defaults = (policy.defaults[name] for name in family.variables if name in policy.defaults)
        # `none` only hides, and so is nothing to a family that has no directory to hide devices in.
        selections = tuple(each for each in defaults if family.node_directory or not each.none)
    is_checked = caller.purpose == CHECK and family.name in caller.families
    holding = is_checked or (is_others and spec.holds_under(family.node_prefixes))
    if is_surveyed:
        stance = SERVING._replace(giver=NOBODY) if settings.get("mode") == "off" else SERVING
    else:
        stance = _stance(family, selections, holding, policy, target)
    return Terms(
        stance,
        settings,
        policy.expect,
        policy.deny,
        policy.name,
        caller.purpose if is_surveyed else START,
        caller,
        spec,
        request.env,
        selections,
        holding,
        hides=family.role == ADAPTER and hides_adapters(policy, target),
        owners_change=family.role == GUEST_DEVICE and caller.in_pod,
        needed=family.role == ACCELERATOR and bool(caller.allocation.promised),
    )


def _stance(
    family: Family, selections: tuple[Selection, ...], holding: bool, policy: Policy, target: Target
) -> Stance:
    caller, tool, mode = target.caller, family.tool, policy.tables[family.name].get("mode", "auto")
    asker = "" if not selections else BY_DEFAULT if selections[0].is_default else BY_VARIABLE
    is_pinned = family.name in (caller.pinned or ())
    asker = BY_VARIABLE if is_pinned else asker
    # A vendor's runtime and the route's own hook act only on the variable, and know nothing of [defaults].
    is_set = asker != BY_DEFAULT
    runtime_follows = is_set and any(name.startswith(tool.runtimes) for name in caller.later_runtime)
    follows = runtime_follows or not caller.later_hooks.isdisjoint(tool.hooks)
    has_marks = bool(tool.marks) and family.name not in caller.cdi_families
    has_run = (
        (is_set and family.name in caller.stock_hooks)
        or not caller.earlier_hooks.isdisjoint((*tool.hooks, *tool.cdi_hooks))
        or (
            has_marks and all(any(path.startswith(m) for path in target.spec.given.paths) for m in tool.marks)
        )
    )
    # A CDI spec may have no hook to know it by.
    names_cdi_devices = holding and any(selection.has_cdi_names for selection in selections)
    other = LATER if follows and asker else EARLIER

    if mode == "off":
        giver, reason = NOBODY, f"{family.name}.mode is off"
    elif caller.by_cdi or is_pinned:
        giver, reason = DEVHOOK, "its CDI spec or its wrapper has promised them"
    elif mode == "verify":
        giver, reason = other, f"{family.name}.mode is verify"
    elif not may_take_devices(policy, target):
        giver, reason = other, "the pod is not privileged, nor in allow_namespaces"
    elif mode == "inject":
        giver, reason = DEVHOOK, f"{family.name}.mode is inject"
    elif caller.in_pod and family.role == ACCELERATOR:
        giver, reason = other, "a pod has its GPUs from a device plugin"
    elif has_run and not follows and family.role in caller.per_task and family.name in caller.stock_hooks:
        giver, reason = DEVHOOK, "the route's own hook has served only one of the container's tasks"
    elif follows or has_run or names_cdi_devices:
        giver, reason = other, "another tool serves the container"
    else:
        giver, reason = DEVHOOK, "no other tool does"
    return Stance(giver, asker, reason, beside_tool=follows or has_run)
