"""containerd has no hook directory, so each of its runtimes is pointed at a script that calls the wrapper."""

import glob
import os
from collections.abc import Iterator
from contextlib import suppress

from devhook.errors import BadInput
from devhook.install import containerd_config
from devhook.install.changes import Content, Ledger, content_of
from devhook.install.runtime_scripts import RuntimeScripts, is_wrapper, runtime_of
from devhook.linux.files import exists, read_attribute

_SCRIPTS = RuntimeScripts("containerd")


def wanted_files(prefix: str | None, ledger: Ledger) -> dict[str, Content]:
    """The scripts come first, so that no configuration names one that is not there."""
    config = containerd_config.effective_config()
    follow_edits(ledger)
    files: dict[str, Content] = {}
    edits: dict[str, dict[str, str]] = {}
    for name, binary in containerd_config.binaries(config).items():
        if _SCRIPTS.is_one(binary):
            files[binary] = _SCRIPTS.calling_wrapper(runtime_of(binary))
        elif not is_wrapper(binary):
            script = _SCRIPTS.path(prefix, name)
            files[script] = _SCRIPTS.calling_wrapper(binary)
            edits.setdefault(containerd_config.file_for(name, config), {})[name] = script
    for path, wanted in edits.items():
        before = content_of(path) or Content(containerd_config.NEW_CONFIG)
        files[path] = Content(containerd_config.with_binaries(before.text, wanted), before.mode)
    return files


def follow_edits(ledger: Ledger) -> None:
    """Others edit the configuration too, so undoing our change must keep theirs."""
    originals = {script: runtime_of(script) for script in _SCRIPTS.listed_in(ledger)}
    for path in _SCRIPTS.configurations(ledger):
        if current := ledger.changed_by_others(path):
            undone = containerd_config.with_binaries_replaced(current.text, originals)
            ledger.rebase(path, Content(undone, current.mode), current)


def scripts_in_use(ledger: Ledger) -> dict[str, Content]:
    """Those that containerd or a container may still call, each rewritten to pass every call on."""
    if not (scripts := _SCRIPTS.listed_in(ledger)):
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
            bool(_SCRIPTS.wrapper_called_by(script)) or os.stat(socket).st_mtime <= os.stat(script).st_mtime
        )
        return is_loaded or script in named_elsewhere

    return {script: _SCRIPTS.passing_on(script) for script in scripts if exists(script) and is_in_use(script)}


def was_installed() -> bool:
    with suppress(BadInput, OSError):
        return bool(_SCRIPTS.configurations(Ledger()))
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
        yield from _SCRIPTS.faults(name, binary)
