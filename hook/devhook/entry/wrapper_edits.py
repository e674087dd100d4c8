"""The wrapper's work: put a plan's rules, and the hook, into the spec at `create`."""

import json
import os
from contextlib import suppress

from devhook.errors import REQUEST, BadInput, Finding, Refusal
from devhook.families import family_named
from devhook.flow import as_it_binds, is_of_concern, patient_plan, policy_for
from devhook.linux import process
from devhook.model.grant import DEFER, INJECT
from devhook.model.target import Pinned, Target
from devhook.oci.bundle import Bundle
from devhook.oci.caller import CHOICE_VARIABLE
from devhook.oci.config import Config
from devhook.oci.pods import pod_labels
from devhook.oci.restore import check_restorable
from devhook.oci.runtime_argv import RuntimeCall, option
from devhook.oci.saved_edits import (
    HOOKS,
    RULES,
    Edits,
    earlier_edits,
    entries_at,
    save,
    take_back,
)
from devhook.oci.spec_entries import hook_entry, is_agents_hook, rule_entry
from devhook.oci.target import is_our_hook, target_of
from devhook.plan.result import Plan
from devhook.report.attempt import Attempt

# The kernel's limit for one variable is 128 KiB.
_MAX_CHOICE = 120_000


def edit_for(call: RuntimeCall, runtime: str, env: dict[str, str]) -> int:
    """May add to the call's arguments, and to the environment that the runtime will have."""
    env.pop(CHOICE_VARIABLE, None)

    def work(attempt: Attempt) -> None:
        if (pinned := _edit_bundle(attempt, call, runtime)) and len(text := json.dumps(pinned)) < _MAX_CHOICE:
            env[CHOICE_VARIABLE] = text

    attempt = Attempt()
    attempt.name, attempt.log = call.container, call.log
    # An error here may leave an earlier start's rules in the spec, so enforce = false does not excuse it.
    attempt.always_enforces = True
    return attempt.run(work)


def _edit_bundle(attempt: Attempt, call: RuntimeCall, runtime: str) -> Pinned:
    directory = os.path.abspath(option(call.rest, "bundle", "b"))
    bundle = Bundle(directory, option(call.rest, "config", "f") or "config.json")
    earlier, restoring = earlier_edits(bundle), call.command == "restore"
    is_readable_by_hook = os.path.basename(bundle.path) == "config.json"
    if bundle.request and not is_readable_by_hook:
        raise BadInput(f"{bundle.path}: the hook that verifies devices can read only a bundle's config.json")
    # A bundle can be started again, after its request or the host's numbers have changed.
    if bundle.request or earlier.keys() - {HOOKS}:
        return _rewrite(attempt, bundle, earlier, restoring, runtime)
    with suppress(BadInput, OSError):  # It asks for nothing, so it starts without its checks.
        if earlier or (is_readable_by_hook and is_of_concern(bundle.request, _target(bundle.config()))):
            _rewrite(attempt, bundle, earlier, restoring, runtime)
    return {}


def _rewrite(attempt: Attempt, bundle: Bundle, earlier: Edits, restoring: bool, runtime: str) -> Pinned:
    attempt.labels = pod_labels(bundle.config())
    take_back(bundle, earlier)
    # The agent's hook may be another version, with another policy, than the one that plans here.
    take_back(bundle, {HOOKS: list(filter(is_agents_hook, entries_at(bundle, HOOKS)))})
    config = bundle.config()
    names = frozenset(map(os.path.basename, (runtime, os.path.realpath(runtime))))
    target = _target(config)._replace(later_runtime=names)
    edits: Edits = {}
    pinned: Pinned = {}
    request = as_it_binds(bundle.request, target)
    policy = policy_for(request, target)
    if (request or (policy.defaults and not restoring)) and not config.is_for_vm:
        try:
            edits, pinned = _planned_edits(patient_plan(request, policy, target), target, restoring)
        except (Refusal, BadInput):
            # The hook meets the same trouble, and reports it.
            if request and policy.enforce:
                raise
    needs_hook = not restoring and is_of_concern(bundle.request, target)
    if needs_hook and not any(map(is_our_hook, config.hooks)):
        # The hook makes the nodes too. The runtime would follow an image's link into a volume to make them.
        edits[HOOKS] = [hook_entry()]
    save(bundle, edits)
    return pinned


def _planned_edits(plan: Plan, target: Target, restoring: bool) -> tuple[Edits, Pinned]:
    if not restoring and _is_provisional(plan):
        return {}, {}
    if any(restoring or not _is_for_the_hook(problem, plan) for problem in plan.problems):
        raise plan.refusal()
    if restoring:
        check_restorable(plan, target.given)
        return {}, {}
    # A pinned choice leaves out what was wrong with the request, which enforce = false has yet to say.
    return _rule_edits(plan, target), _choice(plan) if plan.policy.enforce else {}


def _is_provisional(plan: Plan) -> bool:
    """What a later runtime will give matters here only if another family's choice follows it."""
    needed = {role for grant in plan.grants for role in grant.scan.needs}
    return any(
        grant.scan.provisional and (grant.choice.mode != DEFER or family_named(grant.family).role in needed)
        for grant in plan.grants
    )


def _is_for_the_hook(problem: Finding, plan: Plan) -> bool:
    """Such a check goes by the live container, whose addresses, for one, the spec does not tell."""
    return problem.fault == REQUEST and problem.check in plan.policy.levels


def _target(config: Config) -> Target:
    target = target_of(config, process.is_host_root(), process.memlock_limit("self"))._replace(
        image_is_complete=False
    )
    # Where its user namespace is joined by path, only the hook can tell who its user is.
    return target._replace(user=None) if "user" in config.namespaces and not config.uid_map else target


def _rule_edits(plan: Plan, target: Target) -> Edits:
    nodes = list(plan.nodes.values())
    if nodes and not target.rootless and os.path.isdir("/run/systemd/system"):
        from devhook.container.systemd import link_by_number

        link_by_number(nodes)
    rules = [rule_entry(node) for node in nodes if not target.given.permits(node)]
    return {RULES: rules} if rules else {}


def _choice(plan: Plan) -> Pinned:
    return {
        grant.family: [
            [device.label for device in part] for part in (grant.choice.named, grant.choice.implied)
        ]
        for grant in plan.grants
        if grant.choice.mode == INJECT and not grant.terms.by_default
    }
