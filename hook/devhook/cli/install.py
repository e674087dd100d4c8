"""`install` and `uninstall`."""

import os
from argparse import Namespace
from contextlib import suppress

from devhook.cli.printing import print_json
from devhook.errors import DONE, REFUSED, BadInput
from devhook.install import (
    ENGINES,
    UNPRIVILEGED,
    apptainer,
    containerd,
    containerd_config,
    docker,
    monitor_unit,
    podman,
    stock_hooks,
    user_records,
)
from devhook.install.changes import Changes, Content, Ledger, content_of
from devhook.install.diagnosis import (
    OPEN_POLICY,
    closed_directory,
    guard_in_use,
    is_policy_closed,
    why_it_cannot_run,
    wiring_faults,
)
from devhook.install.engines import DEFAULT_HOOKS, OCI_ENGINES, enroot_hooks
from devhook.install.guards import ENROOT_HOOK, HOOK_JSON, OCI_GUARD, guard_script, hook_json, script_path
from devhook.linux.child import find_program, own_command, run_program
from devhook.linux.files import read_attribute, write_atomically
from devhook.policy import POLICY_PATH, hosts_policy_files
from devhook.policy.migration import as_utf_8

_LOCAL_HOOKS = "/etc/containers/oci/hooks.d"
_STARTED_BY_USERS = ("podman", *UNPRIVILEGED)
_BY_SCRIPTS = {"containerd": containerd, "docker": docker}
_RESTARTS = {
    "crio": "restart CRI-O, so that it reads its hook directories",
    "containerd": "restart containerd; pods that start after that are checked",
}


def run_install(options: Namespace) -> int:
    recoded = _recode_policy(options.dry_run)
    if options.engine:
        changes, faults, notes = _install(options.engine, options)
    else:
        changes, faults, notes = _renew(options)
    if not options.dry_run:
        monitor_unit.bring_up_to_date()
    _report(options, recoded | changes, [*faults, *notes])
    return REFUSED if faults else DONE


def _recode_policy(dry_run: bool) -> Changes:
    """The files are the admin's, so they stay out of the ledger, and `uninstall` leaves them."""
    recoded: Changes = {}
    with suppress(BadInput):  # What cannot be read is for `doctor` to report.
        for path in hosts_policy_files():
            if (text := as_utf_8(path)) is not None:
                recoded[path] = Content(text)
                if not dry_run:
                    write_atomically(os.path.realpath(path), text, durable=True)
    return recoded


def _renew(options: Namespace) -> tuple[Changes, list[str], list[str]]:
    """Every engine that was installed. What is wrong with one does not hold up the others."""
    changes, faults, notes, ledger = Changes(), list[str](), list[str](), Ledger()
    if not options.dry_run:
        ledger.commit({})  # This closes one that is open.
    for hook in (path for path in ledger.paths_of("enroot") if "/hooks.d/" in path):
        os.environ.setdefault("ENROOT_SYSCONF_PATH", hook.rpartition("/hooks.d/")[0])
    for engine in ENGINES:
        if _BY_SCRIPTS[engine].was_installed() if engine in _BY_SCRIPTS else ledger.paths_of(engine):
            try:
                changed, wrong, to_do = _install(engine, options)
            except (BadInput, OSError) as error:
                changed, wrong, to_do = {}, [f"cannot renew {engine}: {error}"], []
            changes, faults, notes = changes | changed, faults + wrong, notes + to_do
    return changes, faults, notes


def _install(engine: str, options: Namespace) -> tuple[Changes, list[str], list[str]]:
    """What it changed, what is still wrong, and what is left to do."""
    ledger = Ledger()
    if engine in UNPRIVILEGED and is_policy_closed():
        raise BadInput(f"users cannot read {POLICY_PATH}; try: {OPEN_POLICY}")
    if failure := why_it_cannot_run(own_command(), engine):
        raise BadInput(
            f"{failure}; install devhook in a virtual environment that all can read, or as a package"
        )
    prefix = options.prefix or ledger.prefix_of(engine)
    if engine == "podman" and (closed := closed_directory(script_path(prefix, OCI_GUARD))):
        raise BadInput(f"users cannot enter {closed}, so their podman would find no runtime; try: chmod a+x")
    wanted = _wanted_files(engine, prefix, ledger)
    changes, faults = ledger.claim(engine, wanted), []
    if engine in _STARTED_BY_USERS:
        changes |= ledger.claim(engine, user_records.wanted_files(ledger))
    changes |= ledger.claim(engine, monitor_unit.wanted_files(ledger))
    if not options.dry_run:
        _commit(engine, ledger, changes)
        faults = [f"{engine} is still not wired in: {fault}" for fault in wiring_faults(engine)]
        if engine in _STARTED_BY_USERS:
            user_records.make_directory()
        if engine == "podman":
            podman.note_running_containers()
    if engine == "docker":
        return changes, faults, docker.notes_on_install(changes)
    return changes, faults, [_RESTARTS[engine]] if changes and engine in _RESTARTS else []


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
    ledger = Ledger()
    had_monitor = monitor_unit.is_in(ledger)
    uninstall = {"containerd": _uninstall_containerd, "docker": _uninstall_docker}
    uninstall.get(options.engine, _uninstall)(options, ledger)
    if had_monitor and not (options.dry_run or monitor_unit.is_in(ledger)):
        monitor_unit.bring_up_to_date()
    return DONE


def _uninstall(options: Namespace, ledger: Ledger) -> None:
    engine = options.engine
    staying = podman.what_must_stay(ledger) if engine == "podman" else None
    changes, notes = ledger.release(engine), []
    if staying:
        changes[podman.DROP_IN] = staying
        notes.append(f"{podman.DROP_IN} keeps the name by which existing containers know their runtime")
    if not options.dry_run:
        ledger.commit(changes)
        with suppress(BadInput):
            if os.path.exists(guard := guard_in_use(engine)):
                notes.append(f"{engine} still calls {guard}, which is a package's or another engine's")
    _report(options, changes, notes)


def _uninstall_containerd(options: Namespace, ledger: Ledger) -> None:
    containerd.follow_edits(ledger)
    in_use = containerd.scripts_in_use(ledger)
    changes = _release_all_but(in_use, options, ledger)
    advice = "restart containerd, and uninstall again once no configuration names it and its pods have ended"
    _report(options, changes, [f"{path} stays, and passes every call on; {advice}" for path in in_use])


def _uninstall_docker(options: Namespace, ledger: Ledger) -> None:
    docker.follow_edits(ledger)
    staying = docker.what_must_stay(ledger)
    changes = _release_all_but(staying, options, ledger)
    _report(options, changes, docker.notes_on_uninstall(changes, staying))


def _release_all_but(staying: dict[str, Content], options: Namespace, ledger: Ledger) -> Changes:
    changes = ledger.release(options.engine, keeping=staying)
    if not options.dry_run:
        ledger.commit(changes)
    rewritten = ledger.claim(options.engine, staying)
    if not options.dry_run:
        ledger.commit(rewritten)
    return changes | rewritten


def _wanted_files(engine: str, prefix: str | None, ledger: Ledger) -> dict[str, Content]:
    if engine == "containerd":
        return containerd.wanted_files(prefix, ledger)
    if engine == "docker":
        return docker.wanted_files(prefix, ledger)
    if engine == "enroot":
        return _enroot_files(ledger)
    if engine == "apptainer":
        return apptainer.wanted_files(prefix, ledger.paths_of(engine))
    return _oci_files(engine, prefix, ledger) | (podman.wanted_files(prefix) if engine == "podman" else {})


def _oci_files(name: str, prefix: str | None, ledger: Ledger) -> dict[str, Content]:
    engine, script = OCI_ENGINES[name], guard_script(OCI_GUARD)
    in_use = engine.hook_file()
    with suppress(BadInput):
        guard = guard_in_use(name)
        if not ledger.owns(in_use) and os.access(guard, os.X_OK) and read_attribute(guard) == script.strip():
            return {}  # The package has wired it in.
    guard = script_path(prefix, OCI_GUARD)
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
    if off := _turned_off(path := f"{enroot_hooks()}/{stock_hooks.RIVAL}", ledger):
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
