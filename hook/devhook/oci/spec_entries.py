"""A plan as edits to an OCI spec, for the runtime wrapper, CDI and the agent alike."""

from devhook.linux.child import SYSTEM_DIRECTORIES, own_command
from devhook.model import Json
from devhook.model.device import Node

HOOK_TIMEOUT = 60
_IF_INSTALLED = ["/bin/sh", "-c", '[ ! -e "$1" ] || exec "$@"', "devhook"]


def device_entry(node: Node) -> Json:
    return {**node.as_json(), "type": "c", "fileMode": node.mode, "uid": node.uid, "gid": node.gid}


def rule_entry(node: Node) -> Json:
    return {"allow": True, "type": "c", "major": node.major, "minor": node.minor, "access": "rw"}


def hook_entry(*arguments: str) -> Json:
    return _hook([*own_command(), "prestart", *arguments])


def agents_hook(command: list[str]) -> Json:
    """A container may start after the agent was removed from its node, and is then simply not checked."""
    return _hook([*_IF_INSTALLED, *command, "prestart"])


def is_agents_hook(hook: Json) -> bool:
    return (hook.get("args") or [])[: len(_IF_INSTALLED)] == _IF_INSTALLED


def _hook(argv: list[str]) -> Json:
    return {
        "path": argv[0],
        "args": argv,
        "env": [f"PATH={':'.join(SYSTEM_DIRECTORIES)}"],
        "timeout": HOOK_TIMEOUT,
    }
