"""No hook runs at `update`, `start` or crun's `restore`, so a script goes in front of podman's runtimes.

podman knows a runtime by name, and takes the first of that name's paths that exists. So containers that
already run get the script too, and none depends on it.
"""

import json
import os
import shlex
import shutil
import tomllib
from collections.abc import Iterator
from contextlib import suppress

from devhook.install.changes import Content, Ledger
from devhook.install.engines import OCI_ENGINES
from devhook.install.guards import in_file_name, script_path, shipped, wrapper_command
from devhook.oci import notes
from devhook.oci.caller import VM_RUNTIMES
from devhook.records.holders import current_holders

_PODMAN = OCI_ENGINES["podman"]
DROP_IN = f"{os.path.dirname(_PODMAN.drop_in)}/zz-devhook-runtimes.conf"

# What podman tries by default, in its order.
_DIRECTORIES = ("/usr/bin", "/usr/sbin", "/usr/local/bin", "/usr/local/sbin", "/sbin", "/bin")
_DEFAULTS = {
    name: [f"{directory}/{name}" for directory in (*_DIRECTORIES, *more, "/run/current-system/sw/bin")]
    for name, more in (("crun", ()), ("runc", ("/usr/lib/cri-o-runc/sbin",)))
}


def wanted_files(prefix: str | None) -> dict[str, Content]:
    """The scripts come first, so that podman never chooses a runtime by one that is about to change."""
    runtimes, default = _runtimes(without=DROP_IN)
    files, lines = {}, ["# Written by `devhook install podman`."]
    if (name := os.path.basename(default)) != default and name in runtimes:
        lines += ["[engine]", f"runtime = {json.dumps(name)}"]
    lines.append("[engine.runtimes]")
    for name, paths in runtimes.items():
        script = script_path(prefix, f"podman-{in_file_name(name)}")
        # With the script there, podman no longer falls back on runc if crun is removed, so the script does.
        falls_back = name in _DEFAULTS and not default
        files[script] = _script(
            [*paths, *(p for each in _DEFAULTS if falls_back for p in runtimes.get(each, ()))]
        )
        lines.append(f"{json.dumps(name)} = {json.dumps([script, *paths])}")
    return files | {DROP_IN: Content("\n".join([*lines, ""]))}


def what_must_stay(ledger: Ledger) -> Content | None:
    """A runtime that the admin chose by its path got a name from us, which its containers remember."""
    if not ledger.owns(DROP_IN):
        return None
    written = tomllib.loads(ledger.files[DROP_IN]["after"]["text"])["engine"]
    if not (name := written.get("runtime")):
        return None
    remark = "# Left by `devhook uninstall podman`. Remove it once the containers made before that are gone."
    return Content(
        f"{remark}\n[engine.runtimes]\n{json.dumps(name)} = {json.dumps(written['runtimes'][name][1:])}\n"
    )


def note_running_containers() -> None:
    """Those that were started without the script have no note yet."""
    for holder in current_holders(list):
        if holder.uid == 0:
            with suppress(OSError):
                notes.Note(notes.directory_for({}), holder.id).write(holder.pid)


def runtime_faults() -> Iterator[str]:
    (effective, default), (own, admins) = _runtimes(), _runtimes(without=DROP_IN)
    if os.path.basename(default) != os.path.basename(admins):
        yield f"{DROP_IN} is out of date, and overrides the choice of a runtime"
    for name, paths in own.items():
        first, *rest = [*filter(os.path.isfile, effective.get(name, ())), ""]
        if not os.path.basename(first).startswith("podman-") or os.path.basename(default) == name != default:
            yield f"it calls {name} directly, so `podman update` can take a container's devices"
        elif rest[0] != next(filter(os.path.isfile, paths)):
            yield f"{DROP_IN} is out of date, and overrides the path of {name}"


def _runtimes(without: str = "") -> tuple[dict[str, list[str]], str]:
    """The paths of each installed runtime that runs hooks, and the name or path that podman is to use."""
    known, default = dict(_DEFAULTS), ["", *_PODMAN.settings("runtime", str, without)][-1]
    for table in _PODMAN.settings("runtimes", dict, without):
        known |= {name: list(map(str, paths)) for name, paths in table.items() if isinstance(paths, list)}
    if default.startswith("/"):
        known[os.path.basename(default)] = [default]
    runtimes = {}
    for name in dict.fromkeys([*known, os.path.basename(default)]):
        paths = known.get(name, [])
        if not any(map(os.path.isfile, paths)):
            paths = [*paths, *filter(None, [name and shutil.which(name)])]
        program = os.path.basename(next(filter(os.path.isfile, paths), ""))
        if program and not any(word in program for word in ("devhook", *VM_RUNTIMES)):
            runtimes[name] = paths
    return runtimes, default


def _script(runtimes: list[str]) -> Content:
    wrapper, text = wrapper_command(), shipped("podman-runtime")
    for key, words in (("PROGRAM", wrapper[:1]), ("WRAPPER", wrapper), ("RUNTIMES", dict.fromkeys(runtimes))):
        text = text.replace(f"@{key}@", shlex.join(words))
    return Content(text, 0o755)
