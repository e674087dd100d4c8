"""Docker has no hook directory, so each runtime in daemon.json is pointed at a script that calls the wrapper.

A container remembers its runtime's name, and does not start once that is unknown. So the admin's runtimes
keep their names. `runc` cannot be given a path, and where it is the default, another name takes its place.
From Docker 25 that is dockerd's own second name for it, which is still known when our entry has gone. An
older dockerd ignores such an entry, and gets a name of ours, which `uninstall` keeps while it is remembered.
"""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress

from devhook.errors import BadInput, explain
from devhook.install.changes import Changes, Content, Ledger
from devhook.install.docker_config import DEFAULT, RUNC_SHIM, RUNTIMES, STOCK, DaemonConfig, Runtime
from devhook.install.dockerd import Dockerd
from devhook.install.engines import is_installed
from devhook.install.runtime_scripts import RuntimeScripts, is_wrapper, runtime_of
from devhook.linux.files import exists
from devhook.model.checks import SET_UP, SET_UP_ADVICE, Finding
from devhook.oci.runtime_argv import RuntimeCall

_SCRIPTS = RuntimeScripts("docker")
_OUR_NAME = "devhook-runc"
_FIRST_TO_TAKE_RUNC_SHIM = 25
_RELOAD = "systemctl reload docker, or send dockerd a SIGHUP"


def wanted_files(prefix: str | None, ledger: Ledger) -> dict[str, Content]:
    """The scripts come first, so that no configuration names one that is not there."""
    follow_edits(ledger)
    daemon = Dockerd()
    config = DaemonConfig.at(daemon.config_path)
    _take_over_default(daemon, config, _SCRIPTS.path(prefix, STOCK))
    files: dict[str, Content] = {}
    runtimes = config.runtimes()
    for name, runtime in runtimes.items():
        if _SCRIPTS.is_one(script := runtime.program):
            if not (exists(script) or script in ledger.files or _is_for_stock(script)):
                raise BadInput(f"{config.path}: {script} is missing; give runtime {name} its own path again")
            files[script] = _SCRIPTS.calling_wrapper(runtime_of(script))
        elif runtime.program and not is_wrapper(runtime.program):
            script = _SCRIPTS.path(prefix, STOCK if (name, runtime.path) == (_OUR_NAME, STOCK) else name)
            # A runtime that was renamed has kept the script of its former name.
            while not _is_for_stock(script) and any(each.program == script for each in runtimes.values()):
                script += "-"
            _check_arguments(name, runtime, script)
            files[script] = _SCRIPTS.calling_wrapper(runtime.program)
            runtime.point_at(script)
    return files | ({config.path: config.content()} if config.is_changed else {})


def _take_over_default(daemon: Dockerd, config: DaemonConfig, script: str) -> None:
    default, runtimes = _default_runtime(daemon, config), config.runtimes()
    if default not in (STOCK, RUNC_SHIM):
        return
    version = daemon.major_version()
    is_new = version >= _FIRST_TO_TAKE_RUNC_SHIM if version else default == RUNC_SHIM
    is_admins = RUNC_SHIM in runtimes and not _is_for_stock(runtimes[RUNC_SHIM].program)
    name = RUNC_SHIM if is_new and (default == RUNC_SHIM or not is_admins) else _OUR_NAME
    if name != default:
        if daemon.flag(DEFAULT):
            raise BadInput(
                f"dockerd is started with --{DEFAULT}={default}, and would not start if {config.path} "
                "chose a runtime too; take that flag away, and restart Docker"
            )
        config.settings[DEFAULT] = name
    if name not in runtimes:
        config.define(name, script)


def _default_runtime(daemon: Dockerd, config: DaemonConfig) -> str:
    """Raises BadInput where the file does not settle which runtimes there are, or dockerd rejects it."""
    if added := daemon.flag("add-runtime"):
        raise BadInput(
            f"dockerd is started with --add-runtime={added}, which a reload drops once a file has runtimes; "
            f'move it to "{RUNTIMES}" in {config.path}, and restart Docker'
        )
    if daemon.flag(DEFAULT) and DEFAULT in config.settings:
        raise BadInput(
            f"dockerd does not start with both --{DEFAULT} and that key in {config.path}; keep one"
        )
    default: str = daemon.flag(DEFAULT) or config.settings.get(DEFAULT) or STOCK
    # dockerd takes any name with a dot for a shim's.
    if default != STOCK and "." not in default and default not in config.runtimes():
        raise BadInput(f'the default runtime, {default}, is not among the "{RUNTIMES}" in {config.path}')
    return default


def _check_arguments(name: str, runtime: Runtime, script: str) -> None:
    if RuntimeCall([*runtime.arguments, "create"]).globals != runtime.arguments:
        raise BadInput(
            f"the runtimeArgs of Docker's runtime {name} cannot be told from a command; "
            "write each as --name=value, or put them in a script"
        )
    if runtime.arguments and shlex.quote(script) != script:
        raise BadInput(f"dockerd cannot give runtimeArgs to {script}; choose a --prefix that needs no quotes")


def _is_for_stock(program: str) -> bool:
    """No runtime of the admin's has that name, so the script tells our entries from theirs."""
    return _SCRIPTS.is_one(program) and program.endswith(f"/docker-{STOCK}")


def follow_edits(ledger: Ledger) -> None:
    """Others edit the configuration too, so undoing our change must keep theirs."""
    for path in _SCRIPTS.configurations(ledger):
        if not os.path.lexists(path):
            ledger.forget(path)
        elif current := ledger.changed_by_others(path):
            first = ledger.original(path)
            config, original = DaemonConfig(path, current), DaemonConfig(path, first)
            _undo(config, original)
            if config.is_changed and config.settings == original.settings:
                ledger.rebase(path, first and first._replace(mode=current.mode), current)
            else:
                ledger.rebase(path, config.content(), current)


def _undo(config: DaemonConfig, original: DaemonConfig) -> None:
    settings, added = config.settings, []
    for name, runtime in config.runtimes().items():
        is_ours = _is_for_stock(runtime.path) or (name, runtime.path) == (_OUR_NAME, STOCK)
        if is_ours and name in (RUNC_SHIM, _OUR_NAME) and len(settings[RUNTIMES][name]) == 1:
            added.append(name)
            del settings[RUNTIMES][name]
        elif _SCRIPTS.is_one(runtime.program):
            runtime.point_at(runtime_of(runtime.program))
    if added and not settings[RUNTIMES] and not original.settings.get(RUNTIMES):
        _put_back(RUNTIMES, config, original)
    if settings.get(DEFAULT) in added:
        _put_back(DEFAULT, config, original)
        # The admin has since gone from another default to ours, which is runc.
        if settings.get(DEFAULT) not in (None, "", STOCK, RUNC_SHIM):
            del settings[DEFAULT]


def _put_back(key: str, config: DaemonConfig, original: DaemonConfig) -> None:
    if key in original.settings:
        config.settings[key] = original.settings[key]
    else:
        del config.settings[key]


def what_must_stay(ledger: Ledger) -> dict[str, Content]:
    """Returns the files that dockerd or a container still needs, each rewritten to do without devhook."""
    if not (scripts := _SCRIPTS.listed_in(ledger)):
        return {}
    daemon, ours = Dockerd(), _SCRIPTS.configurations(ledger)
    config = DaemonConfig.at(daemon.config_path)
    loaded, containers = daemon.loaded(config.settings), list(daemon.containers(config.settings))
    # A reload keeps the default that dockerd has, unless the file names another.
    is_default = loaded.default == _OUR_NAME if loaded else bool(daemon.pid)
    is_remembered = is_default or any(each.runtime == _OUR_NAME for each in containers)
    keeping = _with_our_name(ours, ledger) if is_remembered else {}
    named = [each.program for each in config.runtimes().values() if config.path not in ours]
    has_survivor = any(each.runtime != STOCK and daemon.has_inherited(each.pid) for each in containers)

    def is_in_use(script: str) -> bool:
        # Nor does a reload drop a runtime, if the file has none left.
        is_loaded = daemon.pid and (_SCRIPTS.wrapper_called_by(script) or daemon.is_older_than(script))
        return bool(keeping or has_survivor or is_loaded or script in named)

    return {each: _SCRIPTS.passing_on(each) for each in scripts if exists(each) and is_in_use(each)} | keeping


def _with_our_name(paths: list[str], ledger: Ledger) -> dict[str, Content]:
    """Returns each file that has our name as it was before, but with that name for plain runc."""
    files = {}
    for path in filter(ledger.owns, paths):
        if _OUR_NAME in (current := DaemonConfig.at(path)).runtimes():
            config = DaemonConfig(path, ledger.original(path))
            if _OUR_NAME not in config.runtimes():
                config.define(_OUR_NAME, STOCK)
            if current.settings.get(DEFAULT) in (_OUR_NAME, STOCK) and not config.settings.get(DEFAULT):
                config.settings[DEFAULT] = STOCK
            files[path] = config.content()
    return files


def notes_on_install(changes: Changes) -> list[str]:
    if not (daemon := Dockerd()).program:
        return ["dockerd is not installed; a snap's and a rootless one do not read these files"]
    notes = _notes_on_edit(changes)
    if daemon.config_path in changes:
        notes.append(f"containers that were made with the runtime {STOCK} keep it, and are not checked")
    return notes


def notes_on_uninstall(changes: Changes, staying: dict[str, Content]) -> list[str]:
    return _notes_on_edit(changes) + [
        f"{path} stays, and passes every call on; uninstall again after Docker and its containers restart"
        if _SCRIPTS.is_one(path)
        else f"{path} keeps {_OUR_NAME}, now plain runc; uninstall again once no container has that runtime"
        for path in staying
    ]


def _notes_on_edit(changes: Changes) -> list[str]:
    daemon = Dockerd()
    if not (daemon.pid and daemon.config_path in changes):
        return []
    config = DaemonConfig(daemon.config_path, changes[daemon.config_path])
    notes = [f"have Docker read its configuration: {_RELOAD}"]
    # At its start, dockerd deletes the script by which it gave the arguments to the former path.
    if config.settings.get("live-restore") or daemon.has_switch("live-restore"):
        notes += [
            f"restart the containers of runtime {name} before dockerd next restarts, or it loses hold of them"
            for name, runtime in config.runtimes().items()
            if runtime.arguments and runtime.program
        ]
    return notes


def was_installed() -> bool:
    """What has outlasted `uninstall` does not count."""
    with suppress(BadInput, OSError):
        return _SCRIPTS.are_in_force(Ledger())
    return False


def is_used() -> bool:
    """The `docker` command tells nothing: it may be podman's, or a client of another machine."""
    return is_installed("dockerd") or was_installed()


def wiring_faults() -> Iterator[str]:
    try:
        daemon = Dockerd()
        config = DaemonConfig.at(daemon.config_path)
        default, runtimes = _default_runtime(daemon, config), config.runtimes()
    except (BadInput, OSError) as error:
        yield explain(error) if isinstance(error, OSError) else str(error)
        return
    if default in (STOCK, RUNC_SHIM) and default not in runtimes:
        yield f"its default runtime is plain {STOCK}, so `docker run` gets no devices and no checks"
    for name, runtime in runtimes.items():
        if runtime.program:
            yield from _SCRIPTS.faults(name, runtime.program)


def findings_beyond_files() -> list[Finding]:
    """Returns what `install` cannot mend, where the files have no fault."""
    daemon = Dockerd()
    config = DaemonConfig.at(daemon.config_path)
    default, runtimes = _default_runtime(daemon, config), config.runtimes()
    findings = []
    if not (default in runtimes and runtimes[default].program):
        text = f"its default runtime, {default}, is a VM's or a shim's, whose containers devhook cannot serve"
        findings.append(SET_UP_ADVICE.finding("docker", text, "make a runtime of runc's kind the default"))
    if (loaded := daemon.loaded(config.settings)) and (
        loaded.default != default
        or any(loaded.paths.get(name) != each.path for name, each in runtimes.items() if each.program)
    ):
        findings.append(
            SET_UP.finding("docker", f"dockerd has not taken the runtimes in {config.path}", _RELOAD)
        )
    return findings
