"""The wrapper's work: put a plan's rules into the spec at `create`, and keep them at `update`."""

from __future__ import annotations

import json
import os

from devhook.apply.spec import hook_entry, rule_entry
from devhook.documents import load_json
from devhook.entry.bundle import Bundle, is_our_hook
from devhook.entry.restore import check_restorable
from devhook.entry.saved_edits import HOOKS, RULES, Edits, earlier_edits, save, saved_rules, take_back
from devhook.errors import BAD_INPUT, DONE, REFUSED, BadInput
from devhook.flow import Attempt, settled_plan
from devhook.host import Host
from devhook.inventory import rdma
from devhook.linux import process, syscalls
from devhook.linux.child import callers_environment, run_program
from devhook.plan.model import Plan
from devhook.plan.target import Target
from devhook.policy import load_policy
from devhook.request import NVIDIA
from devhook.runtime_argv import RuntimeCall, option
from devhook.schemas.oci import RESOURCES


def edit_for(call: RuntimeCall, runtime: str) -> int:
    if call.command == "update":
        return _update(call, runtime)
    attempt = Attempt()
    attempt.name, attempt.log = call.container, call.log
    return attempt.run(lambda _: _edit_bundle(call))


def _update(call: RuntimeCall, runtime: str) -> int:
    try:
        _keep_rules(call, runtime)
    except Exception as error:
        from devhook.report import Report

        Report(call.container, call.log).failed_update(error)
        return BAD_INPUT if isinstance(error, BadInput) else REFUSED
    return DONE


def _edit_bundle(call: RuntimeCall) -> None:
    directory = os.path.abspath(option(call.rest, "bundle", "b"))
    bundle = Bundle(directory, option(call.rest, "config", "f") or "config.json")
    earlier, restoring = earlier_edits(bundle), call.command == "restore"
    if bundle.request and os.path.basename(bundle.path) != "config.json":
        raise BadInput(f"{bundle.path}: the hook that verifies devices can read only a bundle's config.json")
    # A bundle can be started again, after its request or the host's numbers have changed.
    if bundle.request or earlier.keys() - {HOOKS}:
        _rewrite(bundle, earlier, restoring)
    elif earlier or _is_recorded(bundle):
        try:
            _rewrite(bundle, earlier, restoring)
        except (BadInput, OSError):
            pass  # It asks for nothing, so it starts without its record.


def _is_recorded(bundle: Bundle) -> bool:
    return bool(bundle.request) or "void" in bundle.request.words(NVIDIA)


def _rewrite(bundle: Bundle, earlier: Edits, restoring: bool) -> None:
    bundle.validate()
    take_back(bundle, earlier)
    edits: Edits = {}
    if bundle.request and not bundle.is_for_vm():
        target = _target(bundle)
        if restoring:
            check_restorable(_plan(bundle, target), target.grants)
        else:
            edits = _rule_edits(bundle, target)
    if _is_recorded(bundle) and not restoring and not any(map(is_our_hook, bundle.hooks())):
        # The hook makes the nodes too. The runtime would follow an image's link into a volume to make them.
        edits[HOOKS] = [hook_entry()]
    save(bundle, edits)


def _target(bundle: Bundle) -> Target:
    target = bundle.target(process.is_host_root(), process.memlock_limit("self"))
    if bundle.unshares("user") and not bundle.items("linux", "uidMappings"):
        target.user = None  # Its namespace is joined by path, so only the hook can tell who its user is.
    return target


def _plan(bundle: Bundle, target: Target) -> Plan:
    plan = settled_plan(bundle.request, load_policy(), target)
    if plan.problems:
        raise plan.refusal(plan.problems)
    return plan


def _rule_edits(bundle: Bundle, target: Target) -> Edits:
    if target.own_network and rdma.is_exclusive(Host()):
        # Which adapters are the container's own shows only once its namespace exists.
        return {}
    nodes = list(_plan(bundle, target).nodes.values())
    if nodes and not target.rootless and os.path.isdir("/run/systemd/system"):
        from devhook.apply.systemd import link_by_number

        link_by_number(nodes)
    rules = [rule_entry(node) for node in nodes if not target.grants.permits(node)]
    return {RULES: rules} if rules else {}


def _keep_rules(call: RuntimeCall, runtime: str) -> None:
    """An update that lists device rules replaces them all, and the engine does not know of ours."""
    source = option(call.rest, "resources", "r")
    if not source:
        return
    status, state = run_program([runtime, *call.globals, "state", call.container], 30, callers_environment())
    # Warnings may stand before the state. If there is no such container, the runtime will say so.
    bundle = json.JSONDecoder().raw_decode(state, state.find("{\n"))[0]["bundle"] if status == 0 else ""
    rules = saved_rules(bundle) if bundle else []
    if not rules:
        return
    resources = load_json(source, RESOURCES)
    if resources.get("devices"):
        resources["devices"] += [rule for rule in rules if rule not in resources["devices"]]
    edited = syscalls.memfd_create("resources")
    os.write(edited, json.dumps(resources).encode())
    # The last one counts, but runc rejects a flag that is spelled in two ways.
    flag = "--resources" if option(call.rest, "resources") else "-r"
    call.rest[-1:] = [flag, f"/proc/self/fd/{edited}", call.container]
