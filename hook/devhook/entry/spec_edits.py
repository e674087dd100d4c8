"""The wrapper's work: put a plan into the spec at `create`, and keep its rules at `update`."""

from __future__ import annotations

import json
import os

from devhook.apply.spec import device_entry, hook_entry, rule_entry
from devhook.documents import load_json
from devhook.entry.bundle import Bundle, is_our_hook
from devhook.errors import BAD_INPUT, DONE, REFUSED, BadInput
from devhook.files import write_atomically
from devhook.flow import Attempt, settled_plan
from devhook.host import Host
from devhook.inventory import rdma
from devhook.linux import process, syscalls
from devhook.linux.child import callers_environment, run_program
from devhook.policy import load_policy
from devhook.request import NVIDIA
from devhook.runtime_argv import RuntimeCall, option
from devhook.schemas import array, mapping
from devhook.schemas.oci import RESOURCES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devhook.schemas import Json

    # The entries added, by the dotted path of their list in the config.
    Edits = dict[str, list[Json]]

# Kept in the bundle, which unlike an annotation no pod can write to.
EDITS_FILE = "devhook-edits.json"
_DEVICES, _RULES, _HOOKS = "linux.devices", "linux.resources.devices", "hooks.createRuntime"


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
    earlier = _saved_edits(directory)
    if bundle.request and os.path.basename(bundle.path) != "config.json":
        raise BadInput(f"{bundle.path}: the hook that verifies devices can read only a bundle's config.json")
    if bundle.request or earlier:
        _rewrite(bundle, earlier)
    elif _is_recorded(bundle):
        try:
            _rewrite(bundle, earlier)
        except (BadInput, OSError):
            pass  # It asks for nothing, so it starts without its record.


def _is_recorded(bundle: Bundle) -> bool:
    return bool(bundle.request) or "void" in bundle.request.words(NVIDIA)


def _rewrite(bundle: Bundle, earlier: Edits) -> None:
    bundle.validate()
    # A bundle can be started again, after its request or the host's numbers have changed.
    for path, entries in earlier.items():
        present = _list_at(bundle.config, path)
        present[:] = [entry for entry in present if entry not in entries]
    edits = _plan_edits(bundle) if bundle.request and not bundle.is_for_vm() else {}
    if _is_recorded(bundle) and not any(map(is_our_hook, bundle.hooks())):
        # The hook hides, mounts libraries, verifies and records.
        edits[_HOOKS] = [hook_entry()]
    for path, entries in edits.items():
        _list_at(bundle.config, path).extend(entries)
    saved, before = os.path.join(bundle.directory, EDITS_FILE), os.stat(bundle.path)
    write_atomically(saved, json.dumps(edits))
    write_atomically(bundle.path, json.dumps(bundle.config), before.st_mode & 0o7777)
    if process.is_host_root():
        os.chown(bundle.path, before.st_uid, before.st_gid)


def _plan_edits(bundle: Bundle) -> Edits:
    rootful = process.is_host_root()
    target = bundle.target(rootful, process.memlock_limit("self"))
    if target.own_network and rdma.is_exclusive(Host()):
        # Which adapters are the container's own shows only once its namespace exists.
        return {}
    if bundle.unshares("user") and not bundle.items("linux", "uidMappings"):
        target.user = None  # Its namespace is joined by path, so only the hook can tell who its user is.
    plan = settled_plan(bundle.request, load_policy(), target)
    if plan.problems:
        raise plan.refusal(plan.problems)
    nodes, grants = list(plan.nodes.values()), target.grants
    if rootful and nodes and os.path.isdir("/run/systemd/system"):
        from devhook.apply.systemd import link_by_number

        link_by_number(nodes)
    # The runtime would make a node in a volume, or in the host's own /dev, and leave it there.
    made = [node for node in nodes if not grants.presents(node) and bundle.is_on_tmpfs(node.path)]
    edits = {
        _DEVICES: list(map(device_entry, made)),
        _RULES: [rule_entry(n) for n in nodes if not grants.permits(n)],
    }
    return {path: entries for path, entries in edits.items() if entries}


def _keep_rules(call: RuntimeCall, runtime: str) -> None:
    """An update that lists device rules replaces them all, and the engine does not know of ours."""
    source = option(call.rest, "resources", "r")
    if not source:
        return
    status, state = run_program([runtime, *call.globals, "state", call.container], 30, callers_environment())
    # Warnings may stand before the state. If there is no such container, the runtime will say so.
    bundle = json.JSONDecoder().raw_decode(state, state.find("{\n"))[0]["bundle"] if status == 0 else ""
    rules = _saved_edits(bundle).get(_RULES) if bundle else None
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


def _saved_edits(directory: str) -> Edits:
    path = os.path.join(directory, EDITS_FILE)
    edits = load_json(path, mapping(array({"type": "object"}))) if os.path.exists(path) else {}
    if not edits.keys() <= {_DEVICES, _RULES, _HOOKS}:
        raise BadInput(f"{path}: not written by devhook-runtime")
    return edits


def _list_at(config: Json, path: str) -> list[Json]:
    *tables, last = path.split(".")
    for key in tables:
        config[key] = config.get(key) or {}
        config = config[key]
    entries: list[Json] = config.get(last) or []
    config[last] = entries
    return entries
