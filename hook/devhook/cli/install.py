"""`install` and `uninstall`."""

import os
from argparse import Namespace
from contextlib import suppress

from devhook.cli.printing import print_json
from devhook.errors import DONE, REFUSED, BadInput
from devhook.install import containerd, containerd_config, stock_hooks
from devhook.install.changes import Changes, Content, Ledger, content_of
from devhook.install.diagnosis import (
    OPEN_POLICY,
    guard_in_use,
    is_policy_closed,
    why_it_cannot_run,
    wiring_faults,
)
from devhook.install.engines import DEFAULT_HOOKS, OCI_ENGINES, enroot_hooks
from devhook.install.guards import ENROOT_HOOK, HOOK_JSON, OCI_GUARD, guard_script, hook_json
from devhook.linux.child import find_program, own_command, run_program
from devhook.linux.files import read_attribute
from devhook.policy import POLICY_PATH

_LOCAL_HOOKS = "/etc/containers/oci/hooks.d"


def run_install(options: Namespace) -> int:
    engine, ledger = options.engine, Ledger()
    if engine == "enroot" and is_policy_closed():
        raise BadInput(f"users cannot read {POLICY_PATH}; try: {OPEN_POLICY}")
    if failure := why_it_cannot_run(own_command(), engine):
        raise BadInput(
            f"{failure}; install devhook in a virtual environment that all can read, or as a package"
        )
    changes, faults = ledger.claim(engine, _wanted_files(engine, options.prefix, ledger)), []
    if not options.dry_run:
        _commit(engine, ledger, changes)
        faults = list(wiring_faults(engine))
    notes = [f"still not wired in: {fault}" for fault in faults]
    if changes and engine == "crio":
        notes.append("restart CRI-O, so that it reads its hook directories")
    if changes and engine == "containerd":
        notes.append("restart containerd; pods that start after that are checked")
    _report(options, changes, notes)
    return REFUSED if faults else DONE


def _commit(engine: str, ledger: Ledger, changes: Changes) -> None:
    """containerd would not start with a configuration that it cannot read, so such an edit is undone."""
    former, undoing = Ledger(), {path: content_of(path) for path in reversed(changes)}
    ledger.commit(changes)
    if engine == "containerd":
        try:
            containerd_config.effective_config()
        except BadInput as error:
            former.directories = ledger.directories
            former.commit(undoing)
            raise BadInput(f"the edit was undone, because {error}; set BinaryName by hand") from None


def run_uninstall(options: Namespace) -> int:
    engine, ledger = options.engine, Ledger()
    if engine == "containerd":
        return _uninstall_containerd(options, ledger)
    changes, notes = ledger.release(engine), []
    if not options.dry_run:
        ledger.commit(changes)
        with suppress(BadInput):
            if os.path.exists(guard := guard_in_use(engine)):
                notes.append(f"{engine} still calls {guard}, which is a package's or another engine's")
    _report(options, changes, notes)
    return DONE


def _uninstall_containerd(options: Namespace, ledger: Ledger) -> int:
    containerd.follow_edits(ledger)
    in_use = containerd.scripts_in_use(ledger)
    changes = ledger.release("containerd", keeping=in_use)
    if not options.dry_run:
        ledger.commit(changes)
    rewritten = ledger.claim("containerd", in_use)
    if not options.dry_run:
        ledger.commit(rewritten)
    advice = "restart containerd, and uninstall again once no configuration names it and its pods have ended"
    _report(
        options, changes | rewritten, [f"{path} stays, and passes every call on; {advice}" for path in in_use]
    )
    return DONE


def _wanted_files(engine: str, prefix: str | None, ledger: Ledger) -> dict[str, Content]:
    if engine == "containerd":
        return containerd.wanted_files(prefix, ledger)
    return _enroot_files(ledger) if engine == "enroot" else _oci_files(engine, prefix, ledger)


def _oci_files(name: str, prefix: str | None, ledger: Ledger) -> dict[str, Content]:
    engine, script = OCI_ENGINES[name], guard_script(OCI_GUARD)
    in_use = engine.hook_file()
    with suppress(BadInput):
        guard = guard_in_use(name)
        if not ledger.owns(in_use) and os.access(guard, os.X_OK) and read_attribute(guard) == script.strip():
            return {}  # The package has wired it in.
    guard = os.path.abspath(f"{prefix or '/usr/local'}/libexec/devhook/{OCI_GUARD}")
    read = engine.hook_directories(with_drop_in=False)
    fit = [path for path in read if path.startswith("/etc/") or (path == DEFAULT_HOOKS and not prefix)]
    directory = fit[-1] if fit else _LOCAL_HOOKS
    if ledger.owns(engine.drop_in) and ledger.owns(in_use):
        directory = os.path.dirname(in_use)
    # In this order, no engine ever reads a hook file whose program is not there yet.
    files = {guard: Content(script, 0o755), os.path.join(directory, HOOK_JSON): Content(hook_json(guard))}
    if directory not in read or ledger.owns(engine.drop_in):
        files[engine.drop_in] = Content(engine.drop_in_text(list(dict.fromkeys([*read, directory]))))
    return files


def _enroot_files(ledger: Ledger) -> dict[str, Content]:
    hook, script = f"{enroot_hooks()}/{ENROOT_HOOK}", guard_script(ENROOT_HOOK)
    packaged = not ledger.owns(hook) and os.access(hook, os.X_OK) and read_attribute(hook) == script.strip()
    files = {} if packaged else {hook: Content(script, 0o755)}
    for path in stock_hooks.rivals(enroot_hooks()):
        if off := _turned_off(path, ledger):
            files[path] = off
    return files


def _turned_off(path: str, ledger: Ledger) -> Content | None:
    """Each package manager keeps a different kind of change through an unattended upgrade.

    dpkg keeps a configuration file's mode, and stops to ask about an edit. rpm keeps only an edit.
    """
    current, is_active = content_of(path), stock_hooks.is_active_hook(path)
    if current is None or current.link or not _is_dpkgs(path):
        return Content(stock_hooks.NOTE) if is_active else None
    if current.text == stock_hooks.NOTE and (
        original := content_of(f"{path}.dpkg-dist") or ledger.original(path)
    ):
        return Content(original.text, 0o644)
    return Content(current.text, current.mode & ~0o111) if is_active else None


def _is_dpkgs(path: str) -> bool:
    query = find_program("dpkg-query")
    return bool(query) and path in run_program([query, "-W", "-f", "${Conffiles}\n"], 60)[1].split()


def _report(options: Namespace, changes: Changes, notes: list[str]) -> None:
    rows = [{"action": "write" if content else "remove", "path": path} for path, content in changes.items()]
    if options.json:
        print_json({"dry_run": options.dry_run, "changes": rows, "notes": notes})
        return
    verbs = (
        {"write": "would write", "remove": "would remove"}
        if options.dry_run
        else {"write": "wrote", "remove": "removed"}
    )
    print(
        *([f"{verbs[row['action']]} {row['path']}" for row in rows] or ["nothing to change"]),
        *notes,
        sep="\n",
    )
