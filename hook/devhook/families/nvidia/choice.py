"""NVIDIA_VISIBLE_DEVICES: which GPUs it names, and whether we or NVIDIA's toolkit provide them."""

from __future__ import annotations

from devhook.errors import BadInput, Problem
from devhook.inventory import nvidia, toolkit
from devhook.inventory.model import Device
from devhook.plan import nvidia_support
from devhook.plan.planning import Catalog, Choice, Planning
from devhook.request import NVIDIA, RDMA, Key, Selection, is_uuid, normal_bdf

_OTHER_DRIVERS = ("/dev/nvgpu", "/dev/nvhost-gpu", "/dev/dxg")


def plan_gpus(planning: Planning, selection: Selection) -> list[Device]:
    """Returns the vGPUs that the variable names, which follow the rules for VFIO."""
    mode = gpu_mode(planning)
    accepted = None if mode == "off" else _accepted(planning, selection, mode)
    if accepted is None or accepted.void:
        return []
    gpus = planning.inventory.gpus()
    catalog = _catalog(planning, accepted, injecting=mode == "inject")
    choice = planning.select(accepted, catalog, injecting=mode == "inject")
    vgpus = [device for device in choice.named if device.kind not in ("gpu", "mig")]
    choice.named = [device for device in choice.named if device not in vgpus]
    planning.gpus = choice.devices
    if mode == "inject":
        _inject(planning, accepted, choice)
        return vgpus
    held, target = planning.held_gpus(), planning.target
    # A CUDA image's `all` stands for every GPU only where something will act on it.
    if held or not (target.toolkit or target.grants.whole_dev):
        planning.gpus = choice.named or held
    if mode == "verify":
        others = [device for gpu in gpus for device in (gpu, *gpu.migs)]
        planning.audit(choice.named, others, nvidia_support.essential_nodes(planning))
    else:
        planning.plan.notes.append("NVIDIA's hook runs after this one, so its GPUs cannot be verified")
        planning.plan.devices += choice.devices
    return vgpus


def gpu_mode(planning: Planning) -> str:
    """One of "inject", "verify", "defer" and "off"."""
    setting, target = planning.policy.nvidia_mode, planning.target
    if setting == "off":
        return "off"
    alone = setting == "auto" and target.namespace is None and not target.toolkit
    if alone or (setting == "inject" and planning.may_inject):
        return "inject"
    return "defer" if target.toolkit == "after" else "verify"


def _accepted(planning: Planning, selection: Selection, mode: str) -> Selection | None:
    """The request as NVIDIA's config leaves it. Ignoring that would reopen a hole that the admin closed."""
    try:
        limits = planning.inventory.toolkit_limits()
    except (OSError, BadInput):
        if mode == "inject":
            raise
        return Selection(NVIDIA, "all")  # Whatever the toolkit made of it, what it gave must be whole.
    mounted = [name for name in planning.target.mounted_gpu_ids if not name.startswith("imex/")]
    if mounted and limits.mounts_accepted:
        return Selection(NVIDIA, ",".join(name for name in mounted if "/" not in name))
    if not (limits.variables_accepted or planning.target.sys_admin):
        log = planning.plan.warnings if mode == "inject" else planning.plan.notes
        log.append(f"{selection} is ignored: NVIDIA's config.toml sets {toolkit.VARIABLES} = false")
        return None
    env = planning.request.env
    if swarm := [env[name] for name in limits.swarm_variables if name in env]:
        return Selection(NVIDIA, ",".join(swarm))
    return selection


def _catalog(planning: Planning, selection: Selection, injecting: bool) -> Catalog:
    inventory, keys = planning.inventory, [*selection.named, *selection.excluded]
    gpus = inventory.gpus()
    doubt = ""
    if _needs_nvml(gpus, keys, selection.all and injecting, planning.policy.deny):
        doubt = inventory.identify_gpus()
    devices: list[Device] = [device for gpu in gpus for device in (gpu, *gpu.migs)]
    indices: dict[int, Device] = {gpu.index: gpu for gpu in gpus if gpu.index is not None}
    catalog = Catalog(devices, indices, lambda: nvidia.idle_functions(planning.host, gpus))
    catalog.members = [gpu for gpu in gpus if not gpu.serves_vgpus]
    if doubt and not catalog.doubt and any(_is_nvml_key(key) for key in keys if key not in catalog.table):
        catalog.doubt = f"procfs does not name every GPU and MIG device, and {doubt}"
    if not gpus and any(map(planning.host.stat, _OTHER_DRIVERS)):
        catalog.doubt = "this host's NVIDIA driver is the one for Tegra or WSL, which lists no GPUs"
    for gpu in gpus:
        if gpu.serves_vgpus:
            empty = Device("gpu", gpu.bdf, gpu.bdf, gpu.path)
            empty.foreign = Problem(
                gpu.bdf, "it serves vGPUs, and has none yet", "mdevctl start, or select another"
            )
            catalog.table[gpu.bdf] = [empty]
    plain = {gpu.bdf for gpu in gpus if not gpu.serves_vgpus}
    if any(is_uuid(str(key)) or (normal_bdf(str(key)) and key not in plain) for key in keys):
        vgpus = [device for device in inventory.vfio() if device.kind != "vfio"]
        for key in {key for device in vgpus for key in device.keys}:
            catalog.table.pop(key, None)
        catalog.add(vgpus)
        catalog.devices += vgpus
    return catalog


def _needs_nvml(gpus: list[nvidia.Gpu], keys: list[Key], everything: bool, deny: set[str]) -> bool:
    known = {key for gpu in gpus if gpu.uuid for device in (gpu, *gpu.migs) for key in device.keys}
    unresolved = [key for key in keys if key not in known and not is_uuid(str(key))]
    if any(not gpu.uuid and not gpu.foreign for gpu in gpus) and (everything or unresolved):
        return True
    return any(gpu.migs for gpu in gpus) and any(map(_is_nvml_key, [*unresolved, *(deny - known)]))


def _is_nvml_key(key: Key) -> bool:
    return isinstance(key, str) and (key.startswith(("gpu-", "mig-")) or key.replace(":", "", 1).isdecimal())


def _inject(planning: Planning, selection: Selection, choice: Choice) -> None:
    if selection.all:
        planning.expect("nvidia")
    chosen = choice.devices
    for device in choice.devices:
        # In MIG mode a GPU computes only through its instances.
        if isinstance(device, nvidia.Gpu) and planning.is_available(device):
            chosen += [
                mig for mig in device.migs if planning.is_available(mig) and mig not in choice.excluded
            ]
    for device in chosen:
        planning.grant(device)
        # NVML was asked, and did not name it, so there is no telling whether it is the one denied.
        unnamed = isinstance(device, nvidia.Gpu | nvidia.Mig) and not device.uuid
        if (
            unnamed
            and not device.doubt
            and any(key.startswith(f"{device.kind}-") for key in _unresolved_denials(planning))
        ):
            text = "policy denies a device by UUID, and this one's UUID cannot be learned"
            planning.refuse(device.label, text, "nvidia-smi -L; or deny it by name or BDF")
    if chosen or (selection.none and planning.inventory.gpus()):
        bdfs = {device.bdf for device in chosen}
        nvidia_support.add_support(planning, [gpu for gpu in planning.inventory.gpus() if gpu.bdf in bdfs])


def _unresolved_denials(planning: Planning) -> set[str]:
    gpus = planning.inventory.gpus()
    return planning.policy.deny - {key for gpu in gpus for device in (gpu, *gpu.migs) for key in device.keys}


def with_mofed(planning: Planning, selections: list[Selection]) -> list[Selection]:
    """NVIDIA_MOFED=enabled asks for every adapter along with the GPUs."""
    if planning.request.env.get("NVIDIA_MOFED") != "enabled" or not planning.gpus:
        return selections
    narrower = [str(selection) for selection in selections if not selection.all or selection.excluded]
    injecting = gpu_mode(planning) == "inject"
    if narrower:
        outcome = "the narrower request wins" if injecting else "what NVIDIA's toolkit grants stays"
        planning.plan.warnings.append(f"NVIDIA_MOFED=enabled conflicts with {' '.join(narrower)}: {outcome}")
        return selections
    return [*selections, Selection(RDMA, "all")] if injecting else selections
