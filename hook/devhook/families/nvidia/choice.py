"""Which GPUs a request means, and what they need."""

from collections.abc import Sequence

from devhook.families.catalog import Catalog
from devhook.families.interface import whole_devices
from devhook.families.nvidia import MOFED, NVIDIA, VARIABLE
from devhook.families.nvidia.files import application_profile
from devhook.families.nvidia.gpus import gpus_of, uuid_of
from devhook.families.nvidia.scan import host_of, is_nvml_key
from devhook.families.vfio import PASSTHROUGH
from devhook.model.caller import LATER
from devhook.model.checks import REMARK, REQUEST_READING, UNAVAILABLE, WITHHELD, Finding
from devhook.model.device import Device
from devhook.model.grant import ACCELERATOR, ADAPTER, GUEST_DEVICE, Choice, Edits, Peers, Scan, Terms
from devhook.model.selection import Selection


def catalog(scan: Scan, selection: Selection, peers: Peers) -> Catalog:
    facts, found = host_of(scan), Catalog(scan.devices, scan.idle)
    unknown = (key for key in selection.keys if key not in found.table)
    if "error" in facts.nvml and not found.doubt and any(map(is_nvml_key, unknown)):
        found.doubt = f"procfs does not name every GPU and MIG device, and {facts.nvml['error']}"
    found.doubt = scan.unsupported or found.doubt
    for gpu in (device for device in scan.devices if device.kind == "gpu" and device.by_name_only):
        why = UNAVAILABLE.finding(
            gpu.bdf, "it serves vGPUs, and has none yet", "mdevctl start, or select another"
        )
        found.table[gpu.bdf] = [Device("gpu", gpu.bdf, gpu.bdf, gpu.path, unavailable=why)]
    if GUEST_DEVICE in scan.depends_on:
        vgpus = [device for device in peers.devices.get(GUEST_DEVICE, ()) if device.kind != PASSTHROUGH]
        for key in {key for device in vgpus for key in device.keys}:
            found.table.pop(key, None)
        found.add(vgpus)
        found.devices += vgpus
    return found


def refine(choice: Choice, selection: Selection, scan: Scan, terms: Terms, peers: Peers) -> Choice:
    named, findings = (
        [device for device in choice.named if device.kind in NVIDIA.kinds],
        list(choice.findings),
    )
    # The variable can name vGPUs too, which follow the rules for VFIO.
    vgpus = tuple(device.name for device in choice.named if device.kind not in NVIDIA.kinds)
    passed_on = [(GUEST_DEVICE, Selection(VARIABLE, selection.value, vgpus, is_default=selection.is_default))]
    passed_on *= bool(vgpus)
    if terms.stance.gives:
        # In MIG mode a GPU computes only through its instances.
        whole = {gpu.bdf for gpu in (*named, *choice.implied) if gpu.kind == "gpu" and terms.offers(gpu)}
        instances = (device for device in scan.devices if device.kind == "mig" and device.bdf in whole)
        named += [device for device in instances if terms.offers(device) and device not in choice.excluded]
    elif terms.stance.giver == LATER:
        text = "NVIDIA's hook runs after this one, so its GPUs cannot be verified"
        findings.append(REQUEST_READING.meaning(REMARK).finding(str(selection), text))
    if terms.env.get(MOFED) == "enabled" and (named or choice.implied):
        if narrower := [str(s) for s in peers.selections.get(ADAPTER, ()) if not s.all or s.excluded]:
            outcome = (
                "the narrower request wins" if terms.stance.gives else "what NVIDIA's toolkit grants stays"
            )
            findings.append(
                REQUEST_READING.finding(
                    f"{MOFED}=enabled", f"it conflicts with {' '.join(narrower)}: {outcome}"
                )
            )
        elif terms.stance.gives:
            passed_on.append(
                (ADAPTER, Selection(MOFED, "enabled", all=True, is_default=selection.is_default))
            )
    return choice._replace(
        named=tuple(dict.fromkeys(named)), findings=tuple(findings), passed_on=tuple(passed_on)
    )


def may_be_denied(device: Device, terms: Terms, peers: Peers) -> Finding | None:
    """NVML was asked, and did not name it, so there is no telling whether it is the one denied."""
    if not (terms.deny and device.facts and terms.stance.gives) or device.doubt or uuid_of(device):
        return None
    unresolved = terms.deny.difference(key for other in peers.devices[ACCELERATOR] for key in other.keys)
    if not any(key.startswith(f"{device.kind}-") for key in unresolved):
        return None
    text = "policy denies a device by UUID, and this one's UUID cannot be learned"
    return device.finding(WITHHELD, text, "nvidia-smi -L; or deny it by name or BDF")


def needs(devices: Sequence[Device], scan: Scan, terms: Terms) -> Edits:
    facts, own = host_of(scan), whole_devices(devices, scan, NVIDIA.every_device)
    gpus = {gpu.bdf: gpu for gpu in gpus_of(devices) if not (terms.surveying and gpu.serves_vgpus)}
    if not gpus:
        return own + facts.support if any(selection.none for selection in terms.selections) else own
    minors = (node.minor for gpu in gpus.values() for node in gpu.nodes)
    profile = (application_profile(minors),) if facts.drm and facts.support.files else ()
    drm = (facts.drm[bdf] for bdf in gpus if bdf in facts.drm)
    return sum((facts.support, *drm, facts.switches, Edits(files=profile)), own)
