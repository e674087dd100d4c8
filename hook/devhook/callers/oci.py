"""The OCI hook."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from devhook.callers.attempt import NOT_PACKAGED, Attempt
from devhook.callers.oci_target import target_of
from devhook.container.base import Container
from devhook.container.oci_access import OciAccess
from devhook.errors import BadInput, Problem, Refusal
from devhook.families import FAMILIES, with_cdi_specs
from devhook.flow import is_of_concern, run
from devhook.host import Host
from devhook.inventory import Inventory
from devhook.linux import process
from devhook.linux.files import document_name, read_attribute
from devhook.model.checks import CONTAINER
from devhook.model.spec import Spec
from devhook.model.users import IDENTITY
from devhook.oci import caller, notes
from devhook.oci.bundle import Bundle, load_state
from devhook.oci.config import Config, State, cdi_devices, is_our_hook
from devhook.oci.pods import labels_for
from devhook.plan.target import Target
from devhook.policy import usable_policy
from devhook.request import Request

_NO_RELAY = (
    "a hook alone cannot run anything inside a container",
    "start it through devhook-runtime, the agent, or podman after `devhook install podman`",
)


def prestart(state_path: str = "-", cdi: str = "", debug: bool = False) -> int:
    def work(attempt: Attempt) -> None:
        state = load_state(state_path)
        attempt.name = state.id
        bundle = Bundle(caller.bundle_directory(state, state_path))
        attempt.request = request_of(bundle, cdi, [])
        attempt.join_job(caller.job_variables(bundle.request.env))
        config = bundle.config()
        attempt.labels = {**attempt.labels, **labels_for(config, state.id)}
        target = target_of(
            config, process.is_host_root(), process.memlock_limit(state.pid), state.under_crun, cdi
        )
        target = target.told(judges_job=judges_job(bundle, config, cdi))
        attempt.target, request = target, request_of(bundle, cdi, cdi_devices(config))
        if not (is_of_concern(request, target) or config.probe_place):
            return
        if config.is_for_vm or caller.is_vm_runtime(state):
            if request:
                attempt.inform(f"{request} is left to the VM runtime")
        elif caller.is_restoring():
            _restore(attempt, request, target)
        else:
            access = _open_container(state, bundle, config, target.spec, document_name(state_path))
            _leave_note(access)
            _start(
                attempt, request, attempt.in_job(as_it_runs(target, access)), access, config.probe_place, cdi
            )
            if cdi:
                attempt.warnings = _not_said_twice(attempt.warnings, cdi, bundle, config)

    return Attempt(debug).run(work)


def _start(
    attempt: Attempt, request: Request, target: Target, access: OciAccess, place: str, cdi: str
) -> None:
    # A hook that is wired in twice finds the probe there.
    if place and not (cdi or access.open_root().stat(f"{place}/devhook")):
        from devhook.callers.oci_probe import Probe

        probe = Probe(attempt, access, place)
        try:
            attempt.start(request, target, access, probe.take)
        finally:
            # After an error of devhook's own, the container may still be let start.
            if not isinstance(sys.exception(), Refusal):
                probe.hand_over()
        return
    no_way = _NO_RELAY if getattr(sys, "frozen", False) else NOT_PACKAGED
    is_anothers = place or not target.caller.judges_job
    attempt.start(
        request,
        target,
        access,
        lambda test: test.plan if is_anothers else test.impossible(*no_way),
        cdi or "env",
    )


def request_of(bundle: Bundle, cdi: str, devices: list[str]) -> Request:
    """Each CDI device brings a hook. The first speaks for them all, so that nothing is said twice."""
    if not cdi:
        return bundle.request
    classes = {family.name: family.variables[-1] for family in with_cdi_specs()}
    names: dict[str, list[str]] = {}
    for device in devices if devices[:1] == [cdi] else [cdi]:
        kind, _, name = device.partition("=")
        if kind not in classes or not name:
            raise BadInput(f"--cdi {device}: expected {' or '.join(f'{each}=NAME' for each in classes)}")
        names.setdefault(classes[kind], []).append(name)
    return bundle.request.only({variable: ",".join(each) for variable, each in names.items()})


def judges_job(bundle: Bundle, config: Config, cdi: str) -> bool:
    """Of a container's hooks, that of its variables does if they ask, and else that of its first device."""
    if not (devices := cdi_devices(config)):
        return True
    by_variable = any(map(is_our_hook, config.hooks)) and bool(bundle.request or usable_policy().defaults)
    return cdi == devices[0] and not by_variable if cdi else by_variable


def _not_said_twice(
    warnings: Sequence[Problem], cdi: str, bundle: Bundle, config: Config
) -> Sequence[Problem]:
    if cdi in (devices := cdi_devices(config))[1:] and cdi != devices[0]:
        return ()
    asking = {variable for variable, selection in bundle.request.selections.items() if not selection.none}
    families = (family for family in FAMILIES if any(each.startswith(f"{family.name}=") for each in devices))
    if not (any(map(is_our_hook, config.hooks)) and all(asking.intersection(f.variables) for f in families)):
        return warnings
    return [w for w in warnings if w.subject != CONTAINER]  # The variable's hook speaks of that.


def _restore(attempt: Attempt, request: Request, target: Target) -> None:
    from devhook.callers.restore import NO_RESTORE

    if request:
        plan = run(Inventory(Host()), request, usable_policy(), target, Container())
        is_given_any = (
            plan.nodes or plan.edits.files or any(g.held for g in plan.grants if g.terms.selections)
        )
        attempt.conclude(plan.then([NO_RESTORE] if is_given_any else []))


def _open_container(state: State, bundle: Bundle, config: Config, spec: Spec, source: str) -> OciAccess:
    assert spec.user
    access = OciAccess(state.id, state.pid, bundle.rootfs(config), spec.user)
    access.cgroups_path = config.cgroups_path
    access.mount_label, access.process_label = config.mount_label, config.process_label
    access.env, access.cwd = bundle.request.env, config.cwd
    access.check(source)
    access.own_dev &= config.is_on_tmpfs("/dev")
    return access


def _leave_note(access: OciAccess) -> None:
    with suppress(OSError):  # Without one, warnings are written at once.
        if directory := caller.callers_variable(notes.VARIABLE):
            note = notes.Note(directory, access.name)
            note.write(access.pid)
            access.keep_for_start = note.add_warnings


def as_it_runs(target: Target, access: OciAccess) -> Target:
    """Corrects what the config says by the live process: a namespace may have been joined by path."""
    pid, user, spec = access.pid, access.user._replace(uids=IDENTITY, gids=IDENTITY), target.spec
    if not process.shares_namespace(pid, "user"):
        user = user._replace(uids=process.id_map(pid, "uid"), gids=process.id_map(pid, "gid"))
    if user.groups is None or read_attribute(f"/proc/{pid}/setgroups") == "deny":
        user = user._replace(kept_groups=tuple(os.getgroups()))
    spec = spec._replace(
        user=user,
        given=spec.given._replace(rules=None) if access.cgroup.is_ours else spec.given,
        own_network=not process.shares_namespace(pid, "net"),
        pid=pid,
    )
    return Target(spec, target.caller).told(pinned=None if target.caller.by_cdi else caller.wrappers_choice())
