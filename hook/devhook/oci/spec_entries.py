"""A plan as edits to an OCI spec, for the runtime wrapper and for CDI alike."""

from devhook.linux.child import SYSTEM_DIRECTORIES, own_command
from devhook.model import Json
from devhook.model.device import Node

HOOK_TIMEOUT = 60


def device_entry(node: Node) -> Json:
    return {**node.as_json(), "type": "c", "fileMode": node.mode, "uid": node.uid, "gid": node.gid}


def rule_entry(node: Node) -> Json:
    return {"allow": True, "type": "c", "major": node.major, "minor": node.minor, "access": "rw"}


def hook_entry(*arguments: str) -> Json:
    argv = [*own_command(), "prestart", *arguments]
    return {
        "path": argv[0],
        "args": argv,
        "env": [f"PATH={':'.join(SYSTEM_DIRECTORIES)}"],
        "timeout": HOOK_TIMEOUT,
    }
