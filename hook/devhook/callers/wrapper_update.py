"""The wrapper's work at `update`. One that lists device rules replaces them all, ours included."""

import json
import os

from devhook.errors import BAD_INPUT, DONE, REFUSED, BadInput
from devhook.formats.documents import load_json
from devhook.linux import syscalls
from devhook.linux.child import run_program
from devhook.model import Json
from devhook.oci import notes
from devhook.oci.runtime_argv import RuntimeCall, option
from devhook.oci.saved_edits import saved_rules
from devhook.oci.schemas import RESOURCES


def edit_update(call: RuntimeCall, runtime: str, env: dict[str, str]) -> int:
    """May add to the call's arguments."""
    try:
        _keep_rules(call, runtime, env)
    except Exception as error:
        from devhook.report.events import Events

        Events({"container": call.container}, call.log).failed_update(error)
        return BAD_INPUT if isinstance(error, BadInput) else REFUSED
    return DONE


def _keep_rules(call: RuntimeCall, runtime: str, env: dict[str, str]) -> None:
    if not (source := option(call.rest, "resources", "r")):
        return
    # podman cannot change a container's devices, and its list lacks CDI's rules too.
    is_podmans = bool(notes.Note(notes.directory_for(env), call.container).pid)
    rules = [] if is_podmans else _wrappers_rules(call, runtime, env)
    if not (is_podmans or rules):
        return
    resources = load_json(source, RESOURCES)
    if resources.get("devices"):
        listed = resources.pop("devices")
        if rules:
            resources["devices"] = listed + [rule for rule in rules if rule not in listed]
    edited = syscalls.memfd_create("resources")
    os.write(edited, json.dumps(resources).encode())
    # The last one counts, but runc rejects a flag that is spelled in two ways.
    flag = "--resources" if option(call.rest, "resources") else "-r"
    call.rest[-1:] = [flag, f"/proc/self/fd/{edited}", call.container]


def _wrappers_rules(call: RuntimeCall, runtime: str, env: dict[str, str]) -> list[Json]:
    status, state = run_program([runtime, *call.globals, "state", call.container], 30, env)
    # Warnings may stand before the state. If there is no such container, the runtime will say so.
    bundle = json.JSONDecoder().raw_decode(state, state.find("{\n"))[0]["bundle"] if status == 0 else ""
    return saved_rules(bundle) if bundle else []
