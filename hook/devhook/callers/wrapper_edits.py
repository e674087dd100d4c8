"""The wrapper's work: put a plan's rules, and the hook, into the spec at `create`."""

import json
import os
from contextlib import suppress

from devhook.callers.attempt import Attempt
from devhook.callers.oci_target import image_in, target_of
from devhook.callers.restore import NO_RESTORE, needs_the_hook
from devhook.container.base import Container
from devhook.container.preview import Preview
from devhook.errors import REFUSE, REQUEST, BadInput
from devhook.families import all_checks, family_named
from devhook.flow import is_of_concern, judge_failure, run
from devhook.host import Host
from devhook.inventory import Inventory
from devhook.linux import process
from devhook.model.caller import LATER, Pinned
from devhook.model.spec import Spec
from devhook.oci.bundle import Bundle
from devhook.oci.caller import CHOICE_VARIABLE, job_variables
from devhook.oci.config import Config, is_our_hook
from devhook.oci.pods import labels_for
from devhook.oci.runtime_argv import RuntimeCall, option
from devhook.oci.saved_edits import (
    HOOKS,
    RULES,
    START_HOOKS,
    SpecEdits,
    earlier_edits,
    entries_at,
    save,
    take_back,
)
from devhook.oci.spec_entries import hook_entry, is_agents_hook, is_relay, relay_entries, rule_entry
from devhook.plan.result import Plan
from devhook.plan.target import Target
from devhook.policy import usable_policy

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
    return attempt.run(work, excuses_errors=False)


def _edit_bundle(attempt: Attempt, call: RuntimeCall, runtime: str) -> Pinned:
    directory = os.path.abspath(option(call.rest, "bundle", "b"))
    bundle = Bundle(directory, option(call.rest, "config", "f") or "config.json")
    earlier, restoring = earlier_edits(bundle), call.command == "restore"
    is_readable_by_hook = os.path.basename(bundle.path) == "config.json"
    if bundle.request and not is_readable_by_hook:
        raise BadInput(f"{bundle.path}: the hook that verifies devices can read only a bundle's config.json")
    # A bundle can be started again, after its request or the host's numbers have changed.
    if bundle.request or earlier.keys() - {HOOKS, START_HOOKS}:
        return _rewrite(attempt, bundle, earlier, restoring, runtime)
    with suppress(BadInput, OSError):  # It asks for nothing, so it starts without its checks.
        if earlier or (is_readable_by_hook and is_of_concern(bundle.request, _target(bundle.config()))):
            _rewrite(attempt, bundle, earlier, restoring, runtime)
    return {}


def _rewrite(attempt: Attempt, bundle: Bundle, earlier: SpecEdits, restoring: bool, runtime: str) -> Pinned:
    attempt.labels = labels_for(bundle.config(), attempt.name)
    attempt.join_job(job_variables(bundle.request.env))
    take_back(bundle, earlier)
    # The agent's hook may be another version, with another policy, than the one that plans here.
    take_back(bundle, {HOOKS: [h for h in entries_at(bundle, HOOKS) if is_agents_hook(h.get("args") or ())]})
    take_back(bundle, {START_HOOKS: list(filter(is_relay, entries_at(bundle, START_HOOKS)))})
    config = bundle.config()
    names = frozenset(map(os.path.basename, (runtime, os.path.realpath(runtime))))
    request, policy = bundle.request, usable_policy()
    target = attempt.in_job(_target(config).told(later_runtime=names))
    edits: SpecEdits = {}
    pinned: Pinned = {}
    if (request or (policy.defaults and not restoring)) and not config.is_for_vm:
        try:
            plan = run(Inventory(Host()), request, policy, target, Container(waits=True))
            if plan.problems and (image := image_in(bundle, config)):
                # A refusal is to have the image's problems too.
                whole = target.spec._replace(image_is_complete=True)
                again = target._replace(spec=whole).told(has_waited=True)
                plan = run(Inventory(Host()), request, policy, again, Preview(None, image))
            edits, pinned = _planned_edits(plan, target.spec, restoring)
        except BadInput as error:
            # Otherwise the hook meets the same trouble, and reports it.
            if judge_failure(str(error), request, target).level == REFUSE:
                raise
    needs_hook = not restoring and is_of_concern(bundle.request, target)
    if needs_hook and not any(map(is_our_hook, config.hooks)):
        # The hook makes the nodes too. The runtime would follow an image's link into a volume to make them.
        edits[HOOKS] = [hook_entry()]
    if needs_hook and (relay := relay_entries(config, request, policy, " ".join(names))):
        edits[START_HOOKS] = relay
    save(bundle, edits)
    return pinned


def _planned_edits(plan: Plan, spec: Spec, restoring: bool) -> tuple[SpecEdits, Pinned]:
    if restoring:
        if (plan := plan.then([NO_RESTORE] if needs_the_hook(plan, spec.given) else [])).problems:
            raise plan.refusal()
        return {}, {}
    if _is_provisional(plan):
        return {}, {}
    # Such a check goes by the live container, whose addresses, for one, the spec does not tell.
    for_the_hook = {check.id for check in all_checks() if check.adjustable}
    if plan.request and any(p.fault != REQUEST or p.check not in for_the_hook for p in plan.problems):
        raise plan.refusal()
    # A pinned choice leaves out what was wrong with the request, which enforce = false has yet to say.
    return _rule_edits(plan, spec), _choice(plan) if plan.policy.enforce else {}


def _is_provisional(plan: Plan) -> bool:
    """What a later runtime will give matters here only if another family's choice follows it."""
    needed = {role for grant in plan.grants for role in grant.scan.depends_on}
    return any(
        grant.scan.provisional
        and (grant.terms.stance.giver != LATER or family_named(grant.family).role in needed)
        for grant in plan.grants
    )


def _target(config: Config) -> Target:
    target = target_of(config, process.is_host_root(), process.memlock_limit("self"))
    # Where its user namespace is joined by path, only the hook can tell who its user is.
    user = None if "user" in config.namespaces and not config.uid_map else target.spec.user
    return Target(target.spec._replace(image_is_complete=False, user=user), target.caller)


def _rule_edits(plan: Plan, spec: Spec) -> SpecEdits:
    nodes = list(plan.nodes.values())
    if nodes and not spec.rootless and os.path.isdir("/run/systemd/system"):
        from devhook.container.systemd import link_by_number

        link_by_number(nodes)
    rules = [rule_entry(node) for node in nodes if not spec.given.permits(node)]
    return {RULES: rules} if rules else {}


def _choice(plan: Plan) -> Pinned:
    served = (grant for grant in plan.grants if grant.terms.stance.serves)
    return {
        g.family: [[device.id for device in part] for part in (g.choice.named, g.choice.implied)]
        for g in served
    }
