"""What the agent adds to a container that is being created: the hook, its allocation, and any tuning."""

import json
from typing import Any

from devhook.agent.log import log
from devhook.agent.messages import NRI
from devhook.callers.oci_target import target_of
from devhook.errors import explain
from devhook.families import FAMILIES, family_named, variables
from devhook.flow import is_of_concern
from devhook.host import Host
from devhook.inventory import Inventory
from devhook.linux import process
from devhook.linux.child import run_in_child
from devhook.model import Json
from devhook.model.allocation import ALLOCATION, Allocation
from devhook.model.grant import ADAPTER
from devhook.model.users import IDENTITY
from devhook.oci.config import Config, is_our_hook, read_config
from devhook.oci.spec_entries import agents_hook, relay_entries
from devhook.plan import make_plan
from devhook.plan.target import Target
from devhook.policy import Policy, usable_policy
from devhook.request import Request, parse_env

_MEMLOCK, _UNLIMITED = "RLIMIT_MEMLOCK", 2**64 - 1
_CAP_SYS_RESOURCE = 1 << 24
# The runtime drops a plugin that takes 2 seconds to answer.
_TIME_LIMIT = 1
_ADAPTER_NODES = tuple(each for family in FAMILIES if family.role == ADAPTER for each in family.node_prefixes)


def adjustment(pod: Any, container: Any, guard: str, allocation: Allocation, runtime_pid: int) -> Any:
    """Every container gets the hook, since other plugins and vendors' runtimes add what NRI does not show."""
    config, env = _as_config(container), parse_env(container.env)
    has_hook = any(map(is_our_hook, config.hooks))
    adjust = NRI.Adjustment() if has_hook else hook_only(guard)
    # The runtime fails a creation in which two agents set it, as in an upgrade. A pod's own is replaced.
    is_set, is_pods = (any(note.key == ALLOCATION for note in each.annotations) for each in (container, pod))
    if any(allocation) and (is_pods or not is_set):
        adjust.annotations.add(key=ALLOCATION, value=json.dumps(allocation._asdict()))
    if not _shows_a_device(env, target := _target(pod, config)):
        return adjust
    policy, spec = usable_policy(), target.spec
    # Another install's hook may not know how to put the probe in.
    if not has_hook:
        for relay in relay_entries(config, Request(env), policy, pod.runtime_handler):
            adjust.hooks.startContainer.add(**relay)
    if policy.tunes_pods:
        try:
            holds_adapter, tuning = run_in_child(lambda: _tuning(Request(env), policy, target), _TIME_LIMIT)
        except OSError as error:
            log.warning("cannot tune", pod=f"{pod.namespace}/{pod.name}", error=explain(error))
            holds_adapter, tuning = False, {}
        # One that has moved to the pod's network namespace is no longer in the host's sysfs.
        holds_adapter |= spec.holds_under(_ADAPTER_NODES)
        adjust.env.extend(NRI.Variable(key=key, value=tuning[key]) for key in tuning if key not in env)
        if holds_adapter and runtime_pid and all(limit.type != _MEMLOCK for limit in container.rlimits):
            highest = highest_memlock(runtime_pid)
            adjust.rlimits.add(type=_MEMLOCK, hard=highest, soft=highest)
    return adjust


def shows_a_device(pod: Any, container: Any) -> bool:
    return _shows_a_device(parse_env(container.env), _target(pod, _as_config(container)))


def _shows_a_device(env: dict[str, str], target: Target) -> bool:
    return not env.keys().isdisjoint(variables()) or is_of_concern(Request(env), target)


def _target(pod: Any, config: Config) -> Target:
    spec, caller, _ = target_of(config, rootful=True)
    # NRI shows no capabilities, but only a privileged container has a rule for every device.
    return Target(spec._replace(sys_admin=spec.privileged), caller).told(namespace=pod.namespace)


def hook_only(guard: str) -> Any:
    """These hooks run after all prestart hooks, so devhook sees what a vendor's has given."""
    hook = agents_hook(guard)
    return NRI.Adjustment(hooks={"createRuntime": [{**hook, "timeout": {"value": hook["timeout"]}}]})


def highest_memlock(runtime_pid: int) -> int:
    """Asking for more than the runtime may set would fail the start."""
    capabilities = int(process.status(runtime_pid)["CapEff"][0], 16)
    if capabilities & _CAP_SYS_RESOURCE and process.id_map(runtime_pid, "uid") == IDENTITY:
        return _UNLIMITED
    hard = process.memlock_limit(runtime_pid, hard=True)
    return _UNLIMITED if hard is None else hard


def _tuning(request: Request, policy: Policy, target: Target) -> tuple[bool, dict[str, str]]:
    """Says whether the container will hold an adapter, and returns the variables that name those."""
    plan = make_plan(request, Inventory(Host()), policy, target)
    held = [grant for grant in plan.grants if grant.held and family_named(grant.family).role == ADAPTER]
    tunings = (family_named(grant.family).reports().tuning(grant.held) for grant in held)
    return bool(held), {k: v for each in tunings for k, v in each.items()}


def _as_config(container: Any) -> Config:
    """As much of its OCI config as NRI shows."""
    linux = container.linux
    return read_config(
        {
            "root": {"path": ""},
            "process": {"capabilities": {"bounding": ["CAP_SYS_ADMIN"]}},
            "mounts": [
                {"destination": mount.destination, "source": mount.source, "type": mount.type}
                for mount in container.mounts
            ],
            "hooks": {
                stage.name: [{"path": hook.path, "args": list(hook.args)} for hook in hooks]
                for stage, hooks in container.hooks.ListFields()
            },
            "linux": {
                "namespaces": [{"type": namespace.type} for namespace in linux.namespaces],
                "devices": [{"path": device.path} for device in linux.devices],
                "resources": {"devices": list(map(_as_rule, linux.resources.devices))},
            },
        }
    )


def _as_rule(rule: Any) -> Json:
    numbers = {name: getattr(rule, name).value for name in ("major", "minor") if rule.HasField(name)}
    return {"allow": rule.allow, "type": rule.type, "access": rule.access, **numbers}
