"""A plan as edits to an OCI spec, for the runtime wrapper, CDI and the agent alike."""

import sys
from collections.abc import Sequence

from devhook.families import node_prefixes
from devhook.linux.child import SYSTEM_DIRECTORIES, own_command
from devhook.model import Json
from devhook.model.device import Node
from devhook.oci.caller import is_for_guests
from devhook.oci.config import Config, probe_place
from devhook.policy import Policy
from devhook.request import Request

HOOK_TIMEOUT = 60
SHELL = "/bin/sh"


def device_entry(node: Node) -> Json:
    return {**node.as_json(), "type": "c", "fileMode": node.mode, "uid": node.uid, "gid": node.gid}


def rule_entry(node: Node) -> Json:
    return {"allow": True, "type": "c", "major": node.major, "minor": node.minor, "access": "rw"}


def hook_entry(*arguments: str) -> Json:
    return _hook([*own_command(), "prestart", *arguments])


def agents_hook(guard: str) -> Json:
    """A container may start after the agent was removed from its node, and is then simply not checked."""
    return _hook([SHELL, "-c", '[ ! -e "$1" ] || . "$1"', "devhook", guard, "prestart"])


def is_agents_hook(arguments: Sequence[str]) -> bool:
    return (*arguments[:2], *arguments[3:4]) == (SHELL, "-c", "devhook")


def relay_entries(config: Config, request: Request, policy: Policy, runtime: str) -> list[Json]:
    """Returns the hook that runs the test inside the container, if one is wanted and can run there."""
    if not (request.tests or (policy.test_at_start and _may_have_devices(config, request, policy))):
        return []
    from devhook.probe import GLIBC, IN_DEV, IN_PROC, LOADER, as_it_is

    is_guest = config.is_for_vm or is_for_guests(runtime)
    has_proc = any(path == "/proc" for path, *_ in config.mounts)
    if config.probe_place or is_guest or not (has_proc and getattr(sys, "frozen", False)):
        return []
    place = (
        IN_DEV if config.is_on_tmpfs(IN_DEV) and "ro" not in config.mount_options.get("/dev", ()) else IN_PROC
    )
    argv = [f"{place}/{LOADER}", f"{place}/devhook", "probe"]
    env = {"LD_LIBRARY_PATH": f"{place}/{GLIBC}", **as_it_is(argv[1])}
    # With a timeout, crun would leave SIGCHLD blocked in the job. callers/oci_probe.py keeps the time.
    return [{"path": argv[0], "args": argv, "env": [f"{name}={value}" for name, value in env.items()]}]


def _may_have_devices(config: Config, request: Request, policy: Policy) -> bool:
    paths = (*config.devices, *(path for path, *_ in config.mounts))
    asks = any(not each.none for each in (*request.selections.values(), *policy.defaults.values()))
    return asks or any(path.startswith(node_prefixes()) for path in paths)


def is_relay(hook: Json) -> bool:
    return bool(probe_place((hook["path"], *(hook.get("args") or ()))))


def _hook(argv: list[str]) -> Json:
    return {
        "path": argv[0],
        "args": argv,
        "env": [f"PATH={':'.join(SYSTEM_DIRECTORIES)}"],
        "timeout": HOOK_TIMEOUT,
    }
