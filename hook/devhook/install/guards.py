"""How the engines come to call the hook. The hook files here are links to those at the top of the tree."""

import json
import shlex
from importlib.resources import files

from devhook.linux.child import own_command

HOOK_JSON, OCI_GUARD, ENROOT_HOOK = "zz-devhook.json", "oci-hook", "99-devhook.sh"
_PACKAGED_PROGRAM, _PACKAGED_GUARD = "/usr/lib/devhook/devhook", "/usr/libexec/devhook/oci-hook"


def points_at_package(text: str) -> bool:
    return _PACKAGED_PROGRAM in text or _PACKAGED_GUARD in text


def guard_script(name: str) -> str:
    """A shipped shell guard, made to run this very devhook."""
    return files(__name__).joinpath(name).read_text().replace(_PACKAGED_PROGRAM, shlex.join(own_command()))


def hook_json(guard: str) -> str:
    document = json.loads(files(__name__).joinpath(HOOK_JSON).read_text())
    document["hook"]["path"] = guard
    return json.dumps(document, indent=2) + "\n"


def command_of(script: str) -> list[str]:
    """How a guard runs devhook, or nothing if this is not one."""
    lines = [line for line in script.splitlines() if line.startswith("exec ")]
    try:
        return shlex.split(lines[-1])[1:-1]
    except (IndexError, ValueError):
        return []
