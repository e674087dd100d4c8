"""Which GPUs a request means, and what they need."""

from collections.abc import Iterator, Sequence

from devhook.errors import NOTE, WARN, Finding
from devhook.families import defaults
from devhook.families.defaults import Catalog, select, shortfall
from devhook.families.nvidia import NVIDIA, SLURM_SIGNS
from devhook.families.nvidia.files import application_profile
from devhook.families.nvidia.gpus import uuid_of
from devhook.families.nvidia.request import OFF, gpu_mode, toolkit_serves
from devhook.families.nvidia.scan import GpuHost, is_nvml_key
from devhook.families.vfio import PASSTHROUGH
from devhook.model.checks import REQUEST_READING, UNAVAILABLE, WITHHELD
from devhook.model.device import Device, HostFile
from devhook.model.grant import (
    ACCELERATOR,
    ADAPTER,
    DEFER,
    GUEST_DEVICE,
    INJECT,
    OBSERVE,
    VERIFY,
    Choice,
    Edits,
    Grant,
    Peers,
    Scan,
    Terms,
)
from devhook.model.selection import Selection


def whole_gpus(scan: Scan) -> list[Device]:
    return [device for device in scan.devices if device.kind == "gpu"]


def choose(scan: Scan, terms: Terms, peers: Peers) -> Choice:
    facts: GpuHost = scan.facts
    held, selection, target = _held(scan, terms), facts.selection, terms.target
    if selection is None:
        return Choice(DEFER if facts.mode == OFF else OBSERVE, findings=facts.findings, anchors=held)
    catalog = _catalog(scan, selection, peers)
    choice = select(selection, catalog, terms, facts.mode)
    # The variable can name vGPUs too, which follow the rules for VFIO.
    referred = tuple(device for device in choice.named if device.kind not in NVIDIA.kinds)
    choice = choice._replace(named=tuple(d for d in choice.named if d not in referred), referred=referred)
    anchors, findings = choice.devices, [*facts.findings, *choice.findings]
    if facts.mode == INJECT:
        choice = choice._replace(
            named=choice.named + _instances(choice, scan, terms, catalog.find(selection.excluded))
        )
        findings += missing_gpus(scan, terms) if selection.all else ()
    else:
        # A CUDA image's `all` stands for every GPU only where something will act on it.
        if held or not (toolkit_serves(terms) or target.given.whole_dev):
            anchors = choice.named or held
        choice = choice._replace(scope=scan.devices, implied=choice.implied if facts.mode == DEFER else ())
    if facts.mode == DEFER:
        text = "NVIDIA's hook runs after this one, so its GPUs cannot be verified"
        findings.append(REQUEST_READING.finding(str(selection), text, level=NOTE))
    brings, about_mofed = _mofed(facts.mode, terms, peers) if anchors else ("", [])
    return choice._replace(findings=(*findings, *about_mofed), anchors=anchors or held, brings=brings)


def _held(scan: Scan, terms: Terms) -> tuple[Device, ...]:
    """Those that the spec grants. The GPU Operator's nodes are not in the host's own /dev."""
    given = terms.target.given
    if (
        terms.target.under_slurm
        and given.whole_dev
        and terms.env.keys() & SLURM_SIGNS
        and not terms.selections
    ):
        return tuple(gpu for gpu in whole_gpus(scan) if gpu.nodes and given.reaches(gpu.nodes[0]))
    firsts = ((gpu, gpu.nodes[0]) for gpu in whole_gpus(scan) if gpu.nodes)
    return tuple(gpu for gpu, node in firsts if given.holds(node) or given.has_own(node))


def _catalog(scan: Scan, selection: Selection, peers: Peers) -> Catalog:
    facts: GpuHost = scan.facts
    catalog = Catalog(scan.devices, scan.idle)
    catalog.members = [*(gpu for gpu in whole_gpus(scan) if not gpu.facts.serves_vgpus), *scan.idle]
    unknown = (key for key in selection.keys if key not in catalog.table)
    if "error" in facts.nvml and not catalog.doubt and any(map(is_nvml_key, unknown)):
        catalog.doubt = f"procfs does not name every GPU and MIG device, and {facts.nvml['error']}"
    if facts.has_other_driver:
        catalog.doubt = "this host's NVIDIA driver is the one for Tegra or WSL, which lists no GPUs"
    for gpu in whole_gpus(scan):
        if gpu.facts.serves_vgpus:
            why = UNAVAILABLE.finding(
                gpu.bdf, "it serves vGPUs, and has none yet", "mdevctl start, or select another"
            )
            catalog.table[gpu.bdf] = [Device("gpu", gpu.bdf, gpu.bdf, gpu.path, foreign=why)]
    if GUEST_DEVICE in scan.needs:
        vgpus = [device for device in peers.devices.get(GUEST_DEVICE, ()) if device.kind != PASSTHROUGH]
        for key in {key for device in vgpus for key in device.keys}:
            catalog.table.pop(key, None)
        catalog.add(vgpus)
        catalog.devices += vgpus
    return catalog


def _instances(choice: Choice, scan: Scan, terms: Terms, excluded: list[Device]) -> tuple[Device, ...]:
    """In MIG mode a GPU computes only through its instances."""
    whole = {device.bdf for device in choice.devices if device.kind == "gpu" and terms.offers(device)}
    instances = (device for device in scan.devices if device.kind == "mig" and device.bdf in whole)
    return tuple(device for device in instances if terms.offers(device) and device not in excluded)


def _mofed(mode: str, terms: Terms, peers: Peers) -> tuple[str, list[Finding]]:
    """NVIDIA_MOFED=enabled asks for every adapter along with the GPUs."""
    if terms.env.get("NVIDIA_MOFED") != "enabled":
        return "", []
    if narrower := [
        str(each)
        for each in peers.selections.get(ADAPTER, ())
        if not each.is_default and (not each.all or each.excluded)
    ]:
        outcome = "the narrower request wins" if mode == INJECT else "what NVIDIA's toolkit grants stays"
        return "", [
            REQUEST_READING.finding(
                "NVIDIA_MOFED=enabled", f"it conflicts with {' '.join(narrower)}: {outcome}"
            )
        ]
    return ADAPTER if mode == INJECT else "", []


def missing_gpus(scan: Scan, terms: Terms, level: str = "") -> tuple[Finding, ...]:
    found = sum(not gpu.faults or bool(gpu.doubt) for gpu in whole_gpus(scan))
    return shortfall(terms, "nvidia", found, "GPUs", level)


def expected_gpus(grant: Grant) -> Iterator[Finding]:
    """Where the toolkit acts on `all`, a GPU that has gone is missed as much as where devhook does."""
    target, choice = grant.terms.target, grant.choice
    if choice.mode in (VERIFY, DEFER) and any(selection.all for selection in choice.selections):
        if toolkit_serves(grant.terms) and not target.in_pod:
            yield from missing_gpus(grant.scan, grant.terms)
        elif grant.held and not target.has_every_device:
            yield from missing_gpus(grant.scan, grant.terms, WARN)


def withholds(device: Device, terms: Terms, peers: Peers) -> Finding | None:
    if terms.settings["mode"] == OFF:
        return terms.withheld(device, "policy leaves GPUs alone", "change nvidia.mode")
    return defaults.withholds(device, terms, peers) or _may_be_denied(device, terms, peers)


def _may_be_denied(device: Device, terms: Terms, peers: Peers) -> Finding | None:
    """NVML was asked, and did not name it, so there is no telling whether it is the one denied."""
    if not (terms.deny and device.facts) or device.doubt or uuid_of(device) or gpu_mode(terms) != INJECT:
        return None
    unresolved = terms.deny.difference(key for other in peers.devices[ACCELERATOR] for key in other.keys)
    if not any(key.startswith(f"{device.kind}-") for key in unresolved):
        return None
    text = "policy denies a device by UUID, and this one's UUID cannot be learned"
    return WITHHELD.finding(device.label, text, "nvidia-smi -L; or deny it by name or BDF")


def shared_needs(devices: Sequence[Device], scan: Scan, terms: Terms) -> Edits:
    facts: GpuHost = scan.facts
    bdfs = dict.fromkeys(d.bdf for d in devices if d.facts and not (terms.surveying and d.facts.serves_vgpus))
    if not bdfs:
        return facts.support if facts.selection and facts.selection.none else Edits()
    parts = [facts.support, *(facts.drm[bdf] for bdf in bdfs if bdf in facts.drm), facts.switches]
    return Edits(
        tuple(pair for part in parts for pair in part.nodes),
        (*facts.support.files, *_profile(devices, facts)),
        tuple(finding for part in parts for finding in part.findings),
    )


def _profile(devices: Sequence[Device], facts: GpuHost) -> list[HostFile]:
    if not (facts.drm and facts.support.files):
        return []
    return [application_profile(node.minor for d in devices if d.facts for node in d.facts.nodes)]
