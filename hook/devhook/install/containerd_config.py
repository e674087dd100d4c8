"""containerd's configuration: what containerd itself makes of it, and edits that keep its comments."""

import glob
import os
import shutil
import subprocess
from collections.abc import Callable, Mapping
from typing import Any

from devhook.errors import BadInput
from devhook.formats.documents import parse_toml
from devhook.linux.child import callers_environment, find_program
from devhook.linux.files import exists, read_document
from devhook.model import Json

CONFIG = "/etc/containerd/config.toml"
NEW_CONFIG = "version = 2\n"
_RUNC = "io.containerd.runc.v2"
# The table that has the runtimes, in the configuration's versions 1, 2, and later.
_TABLES = ("cri", "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime")


def effective_config() -> Json:
    """With its defaults and imports, which each version of containerd merges in its own way."""
    if not (program := shutil.which("containerd") or find_program("containerd")):
        raise BadInput("containerd is not installed; where a distribution embeds it, use the Helm chart")
    argv = [program, "--config", CONFIG if exists(CONFIG) else os.devnull, "config", "dump"]
    try:
        done = subprocess.run(argv, env=callers_environment(), capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BadInput(f"cannot run {program}: {error}") from None
    if done.returncode:
        said = done.stderr.strip().rpartition("\n")[2]
        raise BadInput(f"containerd cannot read its configuration: {said}")
    return parse_toml(done.stdout, "containerd config dump")


def binaries(config: Json) -> dict[str, str]:
    """The program behind each runtime that a hook can serve, by the runtime's name."""
    if not set(config.get("disabled_plugins", ())).isdisjoint(_TABLES):
        raise BadInput(
            "containerd's CRI plugin is disabled, so it runs no pods; for Docker, try: devhook install docker"
        )
    return {
        name: runtime.get("options", {}).get("BinaryName") or "runc"
        for name, runtime in _runtimes(config).items()
        if runtime.get("runtime_type") == _RUNC
    }


def documents(config: Json) -> dict[str, Json]:
    """Each file, in the order of reading. Before containerd 2, the dump lists the imports at random."""
    found: dict[str, Json] = {}
    # containerd may import more by default than the files say.
    for pending in ([CONFIG], sorted(_imports(CONFIG, config))):
        for path in pending:
            if path not in found and exists(path):
                found[path] = parse_toml(read_document(path), path)
                pending += _imports(path, found[path])
    return found


def file_for(runtime: str, config: Json) -> str:
    """The last file that defines it. Before containerd 2, one file's CRI table replaces another's."""
    files, are_merged = documents(config), config.get("version", 1) > 2
    defining = [path for path, each in files.items() if are_merged and runtime in _runtimes(each)]
    with_table = [path for path, each in files.items() if each.get("plugins", {}).keys() & _TABLES]
    return os.path.realpath((defining or with_table or [CONFIG])[-1])


def with_binaries(text: str, wanted: Mapping[str, str]) -> str:
    # An imported file need not say its version.
    main = parse_toml(read_document(CONFIG), CONFIG) if exists(CONFIG) else {"version": 2}

    def change(document: Any) -> None:
        version = document.get("version", main.get("version", 1))
        table = _TABLES[max(1, min(version, len(_TABLES))) - 1]
        for name, binary in wanted.items():
            path = ("plugins", table, "containerd", "runtimes", name)
            if name not in _runtimes(document, (table,)):
                _set(document, (*path, "runtime_type"), _RUNC)
            _set(document, (*path, "options", "BinaryName"), binary)

    return _edited(text, change)


def with_binaries_replaced(text: str, replacements: Mapping[str, str]) -> str:
    def change(document: Any) -> None:
        for runtime in _runtimes(document).values():
            if replacement := replacements.get(runtime.get("options", {}).get("BinaryName")):
                runtime["options"]["BinaryName"] = replacement

    return _edited(text, change)


def _imports(path: str, document: Json) -> list[str]:
    patterns = (os.path.join(os.path.dirname(path), each) for each in document.get("imports") or ())
    return [os.path.normpath(found) for pattern in patterns for found in sorted(glob.glob(pattern))]


def _runtimes(config: Any, names: tuple[str, ...] = _TABLES) -> Any:
    tables = (config.get("plugins", {}).get(name, {}).get("containerd", {}) for name in reversed(names))
    return next((table["runtimes"] for table in tables if "runtimes" in table), {})


def _set(table: Any, path: tuple[str, ...], value: str) -> None:
    while len(path) > 1 and path[0] in table:
        table, path = table[path[0]], path[1:]
    nested: Any = value
    for key in reversed(path[1:]):
        nested = {key: nested}
    table[path[0]] = nested


def _edited(text: str, change: Callable[[Any], None]) -> str:
    """The same change to plain data says what the edited text must mean."""
    import tomlkit

    expected = parse_toml(text.removeprefix("\ufeff"), "containerd's configuration")
    document = tomlkit.parse(text.removeprefix("\ufeff"))
    change(expected)
    change(document)
    edited = tomlkit.dumps(document)
    if parse_toml(edited, "containerd's configuration, as edited") != expected:
        raise BadInput("containerd's configuration cannot be edited safely; set BinaryName by hand")
    return edited
