"""Read the host's GPUs, and as much more as the request depends on. NVML is a last resort."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from devhook.errors import BadInput, Finding
from devhook.families.defaults import has_unknown_keys
from devhook.families.nvidia import NVML_VERDICT, VARIABLE, support
from devhook.families.nvidia.driver import driver_version, find_driver
from devhook.families.nvidia.gpus import Gpu, as_devices, identified, read_gpus, read_idle
from devhook.families.nvidia.nodes import Nodes
from devhook.families.nvidia.request import OFF, accepted, gpu_mode, has_cdi_names, read_wishes
from devhook.families.nvidia.toolkit import NO_LIMITS, Limits, read_limits
from devhook.host import Host
from devhook.model import Json
from devhook.model.checks import HOST, unreadable
from devhook.model.device import device_label
from devhook.model.grant import (
    ADAPTER,
    DEFER,
    GUEST_DEVICE,
    INJECT,
    METRICS,
    NAMES,
    OBSERVE,
    START,
    VERIFY,
    Edits,
    Scan,
    Terms,
)
from devhook.model.selection import Key, Selection, is_uuid, normal_bdf

# Tegra's and WSL's.
_OTHER_DRIVERS = ("/dev/nvgpu", "/dev/nvhost-gpu", "/dev/dxg")


class GpuHost(NamedTuple):
    """A scan's `facts`."""

    mode: str
    # The request that counts, and what there is to say of the one that was made.
    selection: Selection | None = None
    findings: tuple[Finding, ...] = ()
    # NVML's answer, which is empty if it was not asked, and whether its library is installed.
    nvml: Json = {}  # noqa: RUF012
    has_nvml: bool = False
    has_other_driver: bool = False
    # What every request gets; what one with a GPU gets too; and what each GPU brings, by its BDF.
    support: Edits = Edits()
    switches: Edits = Edits()
    drm: Mapping[str, Edits] = {}
    # Empty if it cannot be read.
    driver_version: str = ""


def read(host: Host, terms: Terms) -> Scan:
    mode, nodes = gpu_mode(terms), Nodes(host, terms.settings["driver_root"], terms.surveying)
    limits, selection, findings = _read_request(host, terms, mode)
    if selection is None and terms.purpose == START and mode != OFF:
        mode = OBSERVE
    facts = GpuHost(mode, selection, findings)
    try:
        gpus = read_gpus(nodes)
    except OSError:
        if selection or terms.needed or not terms.selections:
            raise
        return Scan(facts=facts)
    if terms.target.under_slurm and mode != OFF:
        from devhook.families.nvidia.step import for_whole_step

        gpus, about_step = for_whole_step(host, gpus, terms.env)
        facts = facts._replace(findings=facts.findings + about_step * (bool(selection) or terms.needed))
        # The toolkit's hook has given only this task's GPUs, though with all of the driver's files.
        if mode == VERIFY and terms.settings["mode"] == "auto" and any(gpu.is_another_tasks for gpu in gpus):
            mode, facts = INJECT, facts._replace(mode=INJECT)
    takes_all = selection is not None and selection.all and mode == INJECT
    keys = selection.keys if selection else ()
    if gpus and (_is_asked_anyway(gpus, terms) or (selection and _needs_nvml(gpus, keys, takes_all, terms))):
        gpus, facts = _with_nvml(host, terms, gpus, facts)
    devices = as_devices(gpus)
    wants_idle = takes_all or terms.purpose != START or (selection and has_unknown_keys(selection, devices))
    wants_idle = wants_idle or (terms.holding and not gpus)
    if gpus and mode not in (OFF, DEFER) and terms.purpose != NAMES and (mode != OBSERVE or terms.holding):
        facts = _with_support(nodes, terms, limits, gpus, facts)
    if gpus and mode != OFF and terms.purpose == START:
        with suppress(OSError):  # Where files depend on it, the error has been noted with those.
            facts = facts._replace(driver_version=driver_version(host))
    if selection and not gpus:
        facts = facts._replace(has_other_driver=any(map(host.stat, _OTHER_DRIVERS)))
    plain = {gpu.bdf for gpu in gpus if not gpu.serves_vgpus}
    names_vgpus = any(is_uuid(str(key)) or (normal_bdf(str(key)) and key not in plain) for key in keys)
    mofed = bool(selection and gpus) and mode == INJECT and terms.env.get("NVIDIA_MOFED") == "enabled"
    needs = (GUEST_DEVICE,) * names_vgpus + (ADAPTER,) * mofed
    idle = tuple(read_idle(host, gpus) if wants_idle else ())
    provisional = mode == DEFER and has_cdi_names(terms)
    return Scan(tuple(devices), idle, facts=facts, needs=needs, provisional=provisional)


def _read_request(
    host: Host, terms: Terms, mode: str
) -> tuple[Limits, Selection | None, tuple[Finding, ...]]:
    if mode in (OFF, OBSERVE) or terms.purpose == NAMES:
        return NO_LIMITS, None, ()
    try:
        limits = read_limits(host)
    except (OSError, BadInput):
        if mode == INJECT and not terms.surveying:
            raise
        # Whatever the toolkit made of the request, what it gave must be whole.
        return NO_LIMITS, Selection(VARIABLE, "all", all=True) if terms.selections else None, ()
    return (limits, *accepted(terms, limits, mode)) if terms.selections else (limits, None, ())


def _is_asked_anyway(gpus: Sequence[Gpu], terms: Terms) -> bool:
    """procfs goes on listing a GPU that has died, so a survey always asks."""
    if terms.purpose == NAMES:
        return any(gpu.instances or not gpu.uuid for gpu in gpus)
    return terms.surveying


def _needs_nvml(gpus: Sequence[Gpu], keys: Sequence[Key], takes_all: bool, terms: Terms) -> bool:
    known = {key for device in as_devices([gpu for gpu in gpus if gpu.uuid]) for key in device.keys}
    unresolved = [key for key in keys if key not in known and not is_uuid(str(key))]
    if any(not gpu.uuid and not gpu.foreign for gpu in gpus) and (takes_all or unresolved):
        return True
    return any(gpu.instances for gpu in gpus) and any(map(is_nvml_key, [*unresolved, *(terms.deny - known)]))


def is_nvml_key(key: Key) -> bool:
    return isinstance(key, str) and (key.startswith(("gpu-", "mig-")) or key.replace(":", "", 1).isdecimal())


def _with_nvml(host: Host, terms: Terms, gpus: list[Gpu], facts: GpuHost) -> tuple[list[Gpu], GpuHost]:
    library = find_driver(host, terms.settings["driver_root"]).library("libnvidia-ml")

    def question() -> Json:
        from devhook.families.nvidia import nvml

        if terms.purpose == METRICS:
            return nvml.ask(library, nvml.readings, nvml.SCRAPE_TIME_LIMIT)
        return nvml.ask(library, nvml.settled_identities() if terms.surveying else nvml.identities)

    answer = host.ask("nvml", question)
    if "gpus" in answer:
        known = [identified(gpu, answer["gpus"]) for gpu in gpus]
        if any(gpu.is_another_tasks for gpu in gpus):
            # NVML lists and counts only what this task's cgroup allows.
            pairs = zip(gpus, known, strict=True)
            known = [old if old.is_another_tasks else new._replace(number=old.number) for old, new in pairs]
        gpus = known
    else:
        answer = {"error": answer.get("error") or "the snapshot has no answer from NVML"}
        cause = f"the driver has not initialised it, and {answer['error']}"
        # An NVML that is slow, or does not load, has said nothing about any GPU.
        judged = Gpu.dead if answer["error"].startswith(NVML_VERDICT) else Gpu.in_doubt
        gpus = [judged(gpu, cause) if library and not gpu.uuid else gpu for gpu in gpus]
    return gpus, facts._replace(nvml=answer, has_nvml=bool(library))


def _with_support(nodes: Nodes, terms: Terms, limits: Limits, gpus: list[Gpu], facts: GpuHost) -> GpuHost:
    wishes = read_wishes(terms, limits)
    facts = facts._replace(
        support=_or_unreadable(lambda: support.read_support(nodes, terms, wishes, facts.mode))
    )
    if facts.mode == OBSERVE:
        return facts
    facts = facts._replace(switches=_or_unreadable(lambda: support.read_switches(nodes, terms)))
    if wishes.capabilities & {"display", "graphics"}:
        drm = {gpu.bdf: support.read_drm(nodes.host, gpu, device_label(gpu.name, gpu.bdf)) for gpu in gpus}
        facts = facts._replace(drm=drm)
    return facts


def _or_unreadable(read: Callable[[], Edits]) -> Edits:
    """The error counts only if a GPU is given."""
    try:
        return read()
    except OSError as error:
        return Edits(findings=(unreadable(HOST, error),))
