"""Read the host's GPUs, and as much more as the request depends on. NVML is a last resort."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from devhook.errors import NODE, BadInput
from devhook.families.catalog import wants_idle
from devhook.families.nvidia import MOFED, NVML_VERDICT, VARIABLE, support
from devhook.families.nvidia.driver import driver_version, find_driver
from devhook.families.nvidia.files import read_mismatch
from devhook.families.nvidia.gpus import Gpu, as_devices, identified, read_gpus, read_idle
from devhook.families.nvidia.nodes import Nodes
from devhook.families.nvidia.request import accepted, read_options
from devhook.families.nvidia.toolkit import NO_LIMITS, Limits, read_limits
from devhook.host import Host
from devhook.model import Json, narrowed
from devhook.model.caller import LATER, METRICS, MONITOR, NAMES, NOBODY
from devhook.model.checks import CONTAINER, HOST, NO_ACCESS, Finding, unreadable
from devhook.model.device import device_label
from devhook.model.grant import ADAPTER, GUEST_DEVICE, Edits, Scan, Terms
from devhook.model.selection import Key, Selection, is_uuid, normal_bdf

# Tegra's and WSL's.
_OTHER_DRIVERS = ("/dev/nvgpu", "/dev/nvhost-gpu", "/dev/dxg")


class GpuHost(NamedTuple):
    """A scan's `facts`."""

    # NVML's answer, which is empty if it was not asked, and whether its library is installed.
    nvml: Json
    has_nvml: bool
    # Empty if it cannot be read.
    driver_version: str
    # What every request gets; what one with a GPU gets too; and what each GPU brings, by its BDF.
    support: Edits = Edits()
    switches: Edits = Edits()
    drm: Mapping[str, Edits] = {}
    # Where devhook gives no libraries: that the host's are not the loaded module's.
    mismatch: Finding | None = None


def host_of(scan: Scan) -> GpuHost:
    return narrowed(scan.facts, GpuHost)


def read(host: Host, terms: Terms) -> Scan:
    nodes = Nodes(host, str(terms.settings["driver_root"]), terms.surveying)
    limits, selections, findings = _read_request(host, terms)
    is_ignored = bool(terms.selections) and not selections
    terms = terms.asking(selections) if terms.selections else terms
    try:
        gpus = read_gpus(nodes)
    except OSError:
        if terms.needed or not is_ignored:
            raise
        gpus = []

    stance, keys = terms.stance, [key for selection in selections for key in selection.keys]
    answer, has_nvml = Json(), False
    if gpus and _needs_nvml(gpus, keys, terms):
        gpus, answer, has_nvml = _with_nvml(host, terms, gpus)
    devices = as_devices(gpus)
    is_ours = bool(gpus) and stance.giver != NOBODY and terms.purpose != NAMES
    has_support = is_ours and stance.giver != LATER and bool(stance.asker or terms.holding)
    extras = _read_support(nodes, terms, limits, gpus) if has_support else (Edits(), Edits(), {}, None)
    version = ""
    with suppress(OSError):  # Where files depend on it, the error has been noted with those.
        version = driver_version(host) if is_ours else ""

    plain = {gpu.bdf for gpu in gpus if not gpu.serves_vgpus}
    names_vgpus = any(is_uuid(str(key)) or (normal_bdf(str(key)) and key not in plain) for key in keys)
    mofed = bool(selections and gpus) and stance.gives and terms.env.get(MOFED) == "enabled"
    has_other_driver = bool(selections) and not gpus and any(map(host.stat, _OTHER_DRIVERS))
    return Scan(
        tuple(devices),
        tuple(read_idle(host, gpus) if wants_idle(terms, devices) or (terms.holding and not gpus) else ()),
        facts=GpuHost(answer, has_nvml, version, *extras),
        counts={VARIABLE: ("nvidia", "GPUs", sum(not gpu.faults or bool(gpu.doubt) for gpu in gpus))},
        numbered={"/dev/nvidia": ""},
        depends_on=(GUEST_DEVICE,) * names_vgpus + (ADAPTER,) * mofed,
        selections=selections,
        findings=findings,
        unsupported="its driver is the one for Tegra or WSL, which lists no GPUs" * has_other_driver,
        denial=_denial(limits.without_rules) if limits.without_rules and stance.beside_tool else None,
        provisional=stance.giver == LATER and any(selection.has_cdi_names for selection in selections),
    )


def _denial(config: str) -> Finding:
    text = f"its cgroup denies its GPUs, since {config} sets no-cgroups = true"
    remedy = "set no-cgroups = false there, and true only in a rootless user's own config"
    return NO_ACCESS.blaming(NODE).finding(CONTAINER, text, remedy, "NVIDIA's config.toml sets no-cgroups")


def _read_request(host: Host, terms: Terms) -> tuple[Limits, tuple[Selection, ...], tuple[Finding, ...]]:
    """Returns the toolkit's limits, the request that they leave, and what there is to say of that."""
    if terms.stance.giver == NOBODY or not terms.stance.asker or terms.purpose == NAMES:
        return NO_LIMITS, (), ()
    try:
        limits = read_limits(host)
    except (OSError, BadInput):
        if terms.stance.gives and not terms.surveying:
            raise
        # Whatever the toolkit made of the request, what it gave must be whole.
        return (
            NO_LIMITS,
            tuple(Selection(VARIABLE, "all", all=True, is_default=s.is_default) for s in terms.selections),
            (),
        )
    return (limits, *accepted(terms, limits)) if terms.selections else (limits, (), ())


def _needs_nvml(gpus: Sequence[Gpu], keys: Sequence[Key], terms: Terms) -> bool:
    if terms.purpose == NAMES:
        return any(gpu.instances or not gpu.uuid for gpu in gpus)
    if terms.surveying or not terms.selections:
        return terms.surveying  # procfs goes on listing a GPU that has died, so a survey always asks.
    known = {key for device in as_devices([gpu for gpu in gpus if gpu.uuid]) for key in device.keys}
    unresolved = [key for key in keys if key not in known and not is_uuid(str(key))]
    takes_all = terms.stance.gives and terms.takes_any
    if any(not gpu.uuid and not gpu.unavailable for gpu in gpus) and (takes_all or unresolved):
        return True
    return any(gpu.instances for gpu in gpus) and any(map(is_nvml_key, [*unresolved, *(terms.deny - known)]))


def speaks_of(answer: Json, bdf: str) -> bool:
    return "gpus" in answer and bdf in answer.get("asked", (bdf,))


def is_nvml_key(key: Key) -> bool:
    return isinstance(key, str) and (key.startswith(("gpu-", "mig-")) or key.replace(":", "", 1).isdecimal())


def _with_nvml(host: Host, terms: Terms, gpus: list[Gpu]) -> tuple[list[Gpu], Json, bool]:
    library = find_driver(host, str(terms.settings["driver_root"])).library("libnvidia-ml")

    def question() -> Json:
        if not library:
            return {"error": "the driver's libnvidia-ml is not installed"}
        from devhook.families.nvidia import nvml

        if terms.purpose == METRICS:
            return nvml.ask(library, nvml.readings, nvml.SCRAPE_TIME_LIMIT)
        limit = nvml.MONITORS_TIME_LIMIT if terms.purpose == MONITOR else nvml.TIME_LIMIT
        return nvml.ask(library, nvml.conditions(limit) if terms.surveying else nvml.identities, limit)

    # The monitor's answer can be older than a GPU.
    answer = host.ask("nvml", lambda: {**question(), "asked": [gpu.bdf for gpu in gpus]})
    if "gpus" in answer:
        return (
            [identified(g, answer["gpus"]) if speaks_of(answer, g.bdf) else g for g in gpus],
            answer,
            bool(library),
        )
    error = answer.get("error") or "there is no answer from NVML"
    cause = f"the driver has not initialised it, and {error}"
    # An NVML that is slow, or does not load, has said nothing about any GPU.
    judged = Gpu.dead if error.startswith(NVML_VERDICT) else Gpu.in_doubt
    return (
        [judged(gpu, cause) if library and not gpu.uuid else gpu for gpu in gpus],
        {"error": error},
        bool(library),
    )


def _read_support(
    nodes: Nodes, terms: Terms, limits: Limits, gpus: list[Gpu]
) -> tuple[Edits, Edits, dict[str, Edits], Finding | None]:
    options = read_options(terms, limits)
    always = _or_unreadable(lambda: support.read_support(nodes, terms, options))
    mismatch = None
    if terms.settings["libraries"] and not support.gives_files(terms):
        with suppress(OSError):
            mismatch = read_mismatch(find_driver(nodes.host, str(terms.settings["driver_root"])), options)
    if not terms.stance.asker:
        return always, Edits(), {}, mismatch
    drawing = gpus if options.capabilities & {"display", "graphics"} else ()
    drm = {gpu.bdf: support.read_drm(nodes.host, gpu, device_label(gpu.name, gpu.bdf)) for gpu in drawing}
    return always, _or_unreadable(lambda: support.read_switches(nodes, terms)), drm, mismatch


def _or_unreadable(read: Callable[[], Edits]) -> Edits:
    """The error counts only if a GPU is given."""
    try:
        return read()
    except OSError as error:
        return Edits(findings=(unreadable(HOST, error),))
