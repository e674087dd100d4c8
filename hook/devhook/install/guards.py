"""The shipped hook files, made to run this very devhook for every family that it has."""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterable

from devhook.families import node_prefixes, variables
from devhook.job import NAMING_VARIABLES
from devhook.linux.child import own_command
from devhook.linux.files import read_bytes
from devhook.request import TEST_VARIABLE

HOOK_JSON, OCI_GUARD, ENROOT_HOOK = "zz-devhook.json", "oci-hook", "99-devhook.sh"
_PACKAGED_PROGRAM, _PACKAGED_GUARD = "/usr/lib/devhook/devhook", "/usr/libexec/devhook/oci-hook"


DEFAULT_PREFIX, SCRIPTS = "/usr/local", "/libexec/devhook/"


def script_path(prefix: str | None, name: str) -> str:
    return os.path.abspath(f"{prefix or DEFAULT_PREFIX}{SCRIPTS}{name}")


def in_file_name(name: str) -> str:
    from urllib.parse import quote

    return quote(name, safe="")


def wrapper_command() -> list[str]:
    if getattr(sys, "frozen", False):
        return [f"{os.path.dirname(sys.executable)}/devhook-runtime"]
    return [sys.executable, "-I", "-c", "from devhook.main import runtime_main; runtime_main()"]


def points_at_package(text: str) -> bool:
    return _PACKAGED_PROGRAM in text or _PACKAGED_GUARD in text


def shipped(name: str) -> str:
    return read_bytes(os.path.join(os.path.dirname(__file__), name)).decode()


def asking_variables() -> tuple[str, ...]:
    """Returns those that ask for a device or name one."""
    return (*variables(), *NAMING_VARIABLES, TEST_VARIABLE)


def signs(names: Iterable[str]) -> list[str]:
    """Returns the fewest strings by which to find these variables in a text."""
    suffix = "_VISIBLE_DEVICES"
    return list(dict.fromkeys(suffix if name.endswith(suffix) else name for name in names))


def for_registry(script: str) -> str:
    """A guard, made to look for every family's variables and nodes."""
    names = asking_variables()
    script = re.sub(r"(?<=signs=')[^']*", "|".join((*signs(names), *dict.fromkeys(node_prefixes()))), script)
    return re.sub(r'(?<=if \[ -z ")[^"]*', "".join(f"${{{name}-}}" for name in names), script)


def guard_script(name: str, command: list[str] | None = None) -> str:
    return for_registry(shipped(name)).replace(_PACKAGED_PROGRAM, shlex.join(command or own_command()))


def agents_guard(command: list[str], policy: str = "") -> str:
    """`policy` is one more file that may have a say in a container with no device."""
    script = guard_script(OCI_GUARD, command)
    return script.replace("for file in ", f"for file in {shlex.quote(policy)} ", bool(policy))


def is_current(name: str, script: str) -> bool:
    """Whether this version would write the same guard, for the devhook that it runs."""
    return script.strip() == guard_script(name, command_of(script)).strip()


def hook_json(guard: str) -> str:
    document = json.loads(shipped(HOOK_JSON))
    document["hook"]["path"] = guard
    return json.dumps(document, indent=2) + "\n"


def command_of(script: str) -> list[str]:
    """How a guard runs devhook, or nothing if this is not one."""
    lines = [line for line in script.splitlines() if line.startswith("exec ")]
    try:
        return shlex.split(lines[-1])[1:-1]
    except (IndexError, ValueError):
        return []
