"""Apptainer calls no hook, so a script of the same name goes before it in users' PATH."""

import os
import shlex
import shutil
from collections.abc import Iterator

from devhook.errors import BadInput
from devhook.install.changes import Content
from devhook.install.guards import DEFAULT_PREFIX, asking_variables, shipped, signs
from devhook.linux.child import SYSTEM_DIRECTORIES, own_command
from devhook.linux.files import read_bytes

# Apptainer answers to both.
_NAMES = ("apptainer", "singularity")
_MARK = b"`devhook install apptainer`"
_OPTIONS = ("nv", "nvccli", "rocm")


def _in_path(name: str) -> list[str]:
    """Each program of this name, in the order in which a shell finds them."""
    own = os.environ.get("PATH", "").split(":")
    # Users have it, though RHEL's sudo leaves it out.
    usual = [] if f"{DEFAULT_PREFIX}/bin" in own else [f"{DEFAULT_PREFIX}/bin"]
    launchers = (
        each for each in usual if os.path.isfile(f"{each}/{name}") and _is_launcher(f"{each}/{name}")
    )
    directories = dict.fromkeys((*launchers, *own, *SYSTEM_DIRECTORIES))
    return list(filter(None, (shutil.which(name, path=each) for each in directories if each.startswith("/"))))


def _is_launcher(path: str) -> bool:
    with open(path, "rb") as file:
        return _MARK in file.read(256)


def _real(name: str) -> str:
    return next((path for path in _in_path(name) if not _is_launcher(path)), "")


def wanted_files(prefix: str | None, installed: list[str]) -> dict[str, Content]:
    """`installed` has the paths of an earlier install, which knew where Apptainer is if PATH does not."""
    earlier = (_written_for(path) for path in installed if os.path.basename(path) == _NAMES[0])
    if not (real := _real(_NAMES[0]) or next(filter(os.path.isfile, earlier), "")):
        raise BadInput("there is no apptainer in PATH; install it first, or load its module")
    files = {}
    for name in _NAMES:
        # SingularityCE is another program, and is left alone.
        if os.path.realpath(own := f"{os.path.dirname(real)}/{name}") != os.path.realpath(real):
            continue
        path = os.path.abspath(f"{prefix or DEFAULT_PREFIX}/bin/{name}")
        if os.path.exists(path) and not _is_launcher(path):
            advice = "choose a --prefix whose bin comes before it in users' PATH"
            raise BadInput(f"{path} is Apptainer itself, or another's script for it; {advice}")
        files[path] = Content(launcher_script(own, own_command()), 0o755)
    return files


def launcher_script(real: str, command: list[str]) -> str:
    names = asking_variables()
    variables = [f"{prefix}{name}" for prefix in ("", "APPTAINERENV_", "SINGULARITYENV_") for name in names]
    variables += [f"{prefix}_{each.upper()}" for prefix in ("APPTAINER", "SINGULARITY") for each in _OPTIONS]
    words = [
        *(f"{sign}=" for sign in signs(names)),
        *(f" --{each}{end}" for each in _OPTIONS for end in " ="),
    ]
    text = shipped("apptainer-launcher")
    for key, value in {
        "VARIABLES": "".join(f"${{{name}-}}" for name in variables),
        "PATTERNS": " | ".join(f'*"{word}"*' for word in words),
        "SIGNS": "|".join(signs(names)),
        "PROGRAM": shlex.quote(command[0]),
        "DEVHOOK": shlex.join(command),
        "REAL": shlex.quote(real),
    }.items():
        text = text.replace(f"@{key}@", value)
    return text


def _words_after(start: str, path: str) -> list[str]:
    text = os.fsdecode(read_bytes(path)) if os.path.isfile(path) else ""
    return shlex.split(text.partition(start)[2].partition("\n")[0])


def _written_for(path: str) -> str:
    return "".join(_words_after("devhook_real=", path)[:1])


def launcher_in_use() -> str:
    found = _in_path(_NAMES[0])
    if not found:
        raise BadInput("there is no apptainer in PATH")
    if not _is_launcher(found[0]):
        raise BadInput(f"PATH leads to {found[0]}, with no script of devhook's before it")
    return found[0]


def command_of(launcher: str) -> list[str]:
    return _words_after("    exec ", launcher)[:-2]


def outdated(launcher: str) -> Iterator[str]:
    if not (_real(_NAMES[0]) or os.path.isfile(_written_for(launcher))):
        yield f"{launcher} leads to {_written_for(launcher)}, which is missing"
    elif os.fsdecode(read_bytes(launcher)) != launcher_script(_written_for(launcher), command_of(launcher)):
        yield f"{launcher} is another version's or was edited, and may skip containers"
