"""containerd has no hook directory, so each of its runtimes is pointed at a script that calls the wrapper.

A pod calls the program that it was started with until it ends. So the script works without devhook, and
stays for as long as anything may call it.
"""

import glob
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress

from devhook.errors import BadInput
from devhook.install import containerd_config
from devhook.install.changes import Content, Ledger, content_of
from devhook.install.guards import in_file_name, script_path, wrapper_command
from devhook.linux.files import exists, read_attribute

_SCRIPT = re.compile(r"/libexec/devhook/containerd-[^/]+$")
_HEAD = "#!/bin/sh\n# Written by `devhook install containerd`.\nruntime={runtime}\n"
_TO_WRAPPER = """\
case " $* " in *" create "* | *" run "* | *" restore "* | *" update "*)
    [ ! -e {program} ] ||
        exec {wrapper} --devhook-runtime="$(command -v "$runtime")" "$@"
esac
"""
_TO_RUNTIME = 'exec "$runtime" "$@"\n'


def wanted_files(prefix: str | None, ledger: Ledger) -> dict[str, Content]:
    """The scripts come first, so that no configuration names one that is not there."""
    config, wrapper = containerd_config.effective_config(), wrapper_command()
    to_wrapper = _TO_WRAPPER.format(program=shlex.quote(wrapper[0]), wrapper=shlex.join(wrapper))
    follow_edits(ledger)
    files: dict[str, Content] = {}
    edits: dict[str, dict[str, str]] = {}
    for name, binary in containerd_config.binaries(config).items():
        if _is_wrapper(binary):
            continue
        if _SCRIPT.search(binary):
            files[binary] = _script(_runtime_of(binary), to_wrapper)
            continue
        script = script_path(prefix, f"containerd-{in_file_name(name)}")
        files[script] = _script(binary, to_wrapper)
        edits.setdefault(containerd_config.file_for(name, config), {})[name] = script
    for path, wanted in edits.items():
        before = content_of(path) or Content(containerd_config.NEW_CONFIG)
        files[path] = Content(containerd_config.with_binaries(before.text, wanted), before.mode)
    return files


def follow_edits(ledger: Ledger) -> None:
    """Others edit the configuration too, so undoing our change must keep theirs."""
    originals = {script: _runtime_of(script) for script in _scripts(ledger)}
    for path in ledger.paths_of("containerd"):
        if not _SCRIPT.search(path) and (current := ledger.changed_by_others(path)):
            undone = containerd_config.with_binaries_replaced(current.text, originals)
            ledger.rebase(path, Content(undone, current.mode), current)


def scripts_in_use(ledger: Ledger) -> dict[str, Content]:
    """Those that containerd or a container may still call, each rewritten to pass every call on."""
    if not (scripts := _scripts(ledger)):
        return {}
    config, others_files = {}, []
    with suppress(BadInput):
        config = containerd_config.effective_config()
        ours = ledger.paths_of("containerd")
        files = containerd_config.documents(config)
        others_files = [path for path in files if os.path.realpath(path) not in ours]
    socket = config.get("grpc", {}).get("address", "/run/containerd/containerd.sock")
    tasks = glob.glob(
        f"{config.get('state', '/run/containerd')}/io.containerd.runtime.v2.task/*/*/options.json"
    )
    named_elsewhere = "".join(map(read_attribute, tasks + others_files))

    def is_in_use(script: str) -> bool:
        # containerd makes its socket when it starts, which is when it reads its configuration.
        is_loaded = exists(socket) and (
            bool(_wrapper_called_by(script)) or os.stat(socket).st_mtime <= os.stat(script).st_mtime
        )
        return is_loaded or script in named_elsewhere

    return {
        script: _script(_runtime_of(script)) for script in scripts if exists(script) and is_in_use(script)
    }


def was_installed() -> bool:
    with suppress(BadInput, OSError):
        return any(not _SCRIPT.search(path) for path in Ledger().paths_of("containerd"))
    return False


def wiring_faults() -> Iterator[str]:
    try:
        binaries = containerd_config.binaries(containerd_config.effective_config())
    except BadInput as error:
        yield str(error)
        return
    if not binaries:
        yield "none of its runtimes is of runc's kind"
    for name, binary in binaries.items():
        if not (_is_wrapper(binary) or _wrapper_called_by(binary)):
            gone = _SCRIPT.search(binary) and not exists(binary)
            yield (
                f"{binary} is missing" if gone else f"its runtime {name} does not go through devhook-runtime"
            )
            continue
        for path in (binary, _wrapper_called_by(binary)):
            if "/" in path and not os.access(path, os.X_OK):
                yield f"{path} is {'not executable' if exists(path) else 'missing'}"


def _script(runtime: str, to_wrapper: str = "") -> Content:
    return Content(_HEAD.format(runtime=shlex.quote(runtime)) + to_wrapper + _TO_RUNTIME, 0o755)


def _scripts(ledger: Ledger) -> list[str]:
    return [path for path in ledger.paths_of("containerd") if _SCRIPT.search(path)]


def _runtime_of(script: str) -> str:
    """If the script has been deleted, the ledger still has its text."""
    text = read_attribute(script) or Ledger().files.get(script, {}).get("after", {}).get("text", "")
    return _word_after("\nruntime=", text) or "runc"


def _wrapper_called_by(binary: str) -> str:
    return _word_after("[ ! -e ", read_attribute(binary)) if _SCRIPT.search(binary) else ""


def _word_after(start: str, text: str) -> str:
    return next(iter(shlex.split(text.partition(start)[2].partition("\n")[0])), "")


def _is_wrapper(binary: str) -> bool:
    return os.path.basename(binary) == "devhook-runtime"
