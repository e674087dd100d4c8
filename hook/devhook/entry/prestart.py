"""The OCI hook."""

import os
from contextlib import suppress

from devhook.container.oci_access import OciContainer
from devhook.errors import IMAGE
from devhook.families import FAMILIES
from devhook.flow import as_it_binds, is_of_concern, provide
from devhook.linux import process
from devhook.linux.files import document_name, read_attribute
from devhook.model.checks import CONTAINER
from devhook.model.target import Target
from devhook.model.users import IDENTITY
from devhook.oci import caller, notes
from devhook.oci.bundle import Bundle, load_state
from devhook.oci.config import Config, State
from devhook.oci.pods import pod_labels
from devhook.oci.target import cdi_devices, for_cdi, is_our_hook, target_of
from devhook.report.attempt import Attempt
from devhook.request import Request


def prestart(state_path: str = "-", cdi: str = "", debug: bool = False) -> int:
    def work(attempt: Attempt) -> None:
        state = load_state(state_path)
        attempt.name = state.id
        bundle = Bundle(caller.bundle_directory(state, state_path))
        request = request_of(bundle, cdi)
        attempt.asks_for_nothing = not request
        config = bundle.config()
        attempt.labels = pod_labels(config)
        target = target_of(config, process.is_host_root(), process.memlock_limit(state.pid), state.under_crun)
        request = request if cdi else as_it_binds(request, target)
        attempt.asks_for_nothing = not request
        if not is_of_concern(request, target) or _is_left_alone(attempt, request, state, config):
            return
        container = _open_container(state, bundle, config, target, document_name(state_path))
        target = _as_it_runs(for_cdi(target) if cdi else target, container)
        _leave_note(container)
        if cdi:
            _provide_by_cdi(attempt, cdi, bundle, config, target, container)
        else:
            provide(attempt, request, target, container)

    return Attempt(debug).run(work)


def request_of(bundle: Bundle, cdi: str, *more: str) -> Request:
    if not cdi:
        return bundle.request
    from devhook.oci.cdi import cdi_variables

    names: dict[str, list[str]] = {}
    for device in (cdi, *more):
        for variable, name in cdi_variables(device).items():
            names.setdefault(variable, []).append(name)
    return bundle.request.only({variable: ",".join(each) for variable, each in names.items()})


def _provide_by_cdi(
    attempt: Attempt, cdi: str, bundle: Bundle, config: Config, target: Target, container: OciContainer
) -> None:
    """Each CDI device brings a hook. The first speaks for them all, so that nothing is said twice."""
    devices = cdi_devices(config)
    is_later = cdi in devices and cdi != devices[0]
    others = devices[1:] if devices[:1] == [cdi] else []
    provide(attempt, request_of(bundle, cdi, *others), target, container, cdi)
    if is_later:
        attempt.warnings = ()
    elif any(map(is_our_hook, config.hooks)) and _asks_for(bundle.request, target.cdi_families):
        # The variable's hook speaks of the container, its image and its variables.
        of_whole = (CONTAINER, *bundle.request.env)
        attempt.warnings = [w for w in attempt.warnings if w.subject not in of_whole and w.fault != IMAGE]


def _asks_for(request: Request, families: frozenset[str]) -> bool:
    asking = {variable for variable, selection in request.selections.items() if not selection.none}
    return all(asking.intersection(f.variables) for f in FAMILIES if f.name in families)


def _is_left_alone(attempt: Attempt, request: Request, state: State, config: Config) -> bool:
    if config.is_for_vm or caller.is_vm_runtime(state):
        if request:
            attempt.inform(f"{request} is left to the VM runtime")
        return True
    restoring = caller.is_restoring()
    if restoring and request:
        from devhook.oci.restore import restore_refusal

        raise restore_refusal()
    return restoring


def _open_container(
    state: State, bundle: Bundle, config: Config, target: Target, source: str
) -> OciContainer:
    assert target.user
    container = OciContainer(state.id, state.pid, bundle.rootfs(config), target.user)
    container.cgroups_path = config.cgroups_path
    container.mount_label, container.process_label = config.mount_label, config.process_label
    container.env, container.cwd = bundle.request.env, config.cwd
    container.check(source)
    container.own_dev &= config.is_on_tmpfs("/dev")
    return container


def _leave_note(container: OciContainer) -> None:
    with suppress(OSError):  # Without one, warnings are written at once.
        if directory := caller.callers_variable(notes.VARIABLE):
            note = notes.Note(directory, container.name)
            note.write(container.pid)
            container.keep_for_start = note.add_warnings


def _as_it_runs(target: Target, container: OciContainer) -> Target:
    """What the config says, corrected by the live process: a namespace may have been joined by path."""
    pid, user = container.pid, container.user._replace(uids=IDENTITY, gids=IDENTITY)
    if not process.shares_namespace(pid, "user"):
        user = user._replace(uids=process.id_map(pid, "uid"), gids=process.id_map(pid, "gid"))
    if user.groups is None or read_attribute(f"/proc/{pid}/setgroups") == "deny":
        user = user._replace(kept_groups=tuple(os.getgroups()))
    return target._replace(
        user=user,
        given=target.given._replace(rules=None) if container.cgroup.is_ours else target.given,
        own_network=not process.shares_namespace(pid, "net"),
        pid=pid,
        pinned=None if target.by_cdi else caller.wrappers_choice(),
    )
