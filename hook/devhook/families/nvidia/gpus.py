"""GPUs and MIG instances from procfs, and what NVML's answer adds to them."""

import errno
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from devhook.errors import cannot_read
from devhook.families.nvidia import WAKE_THE_DRIVER
from devhook.families.nvidia.nodes import MAJOR, PROC, Nodes, fields
from devhook.host import Host, pci
from devhook.model import Json, narrowed
from devhook.model.checks import BROKEN_DEVICE, UNAVAILABLE, UNREADABLE, Finding, unreadable
from devhook.model.device import Device, Node, device_label, outside_cgroup
from devhook.model.selection import is_uuid

VENDOR = "0x10de"
_VGPU_SIGNS = ("mdev_supported_types", "virtfn0/mdev_supported_types", "virtfn0/nvidia")


class Instance(NamedTuple):
    gi: int
    ci: int
    nodes: tuple[Node, ...]
    # These two are known only from NVML.
    uuid: str = ""
    number: int | None = None


class Gpu(NamedTuple):
    """A device's `facts`. A MIG device has its GPU's, and the function of an idle one has none."""

    bdf: str
    name: str
    path: str = ""
    model: str = ""
    uuid: str = ""
    nodes: tuple[Node, ...] = ()
    instances: tuple[Instance, ...] = ()
    serves_vgpus: bool = False
    number: int | None = None
    faults: tuple[Finding, ...] = ()
    unavailable: Finding | None = None
    doubt: str = ""
    driver_link: str = ""
    # Known only from NVML.
    mig_mode: bool = False
    pci_id: str = ""

    def dead(self, cause: str) -> "Gpu":
        remedy = f"dmesg | grep -i nvrm; nvidia-smi --gpu-reset -i {self.bdf}"
        fault = BROKEN_DEVICE.finding(
            device_label(self.name, self.bdf), f"it does not answer: {cause}", remedy
        )
        return self if self.faults else self._replace(faults=(fault,))

    def in_doubt(self, cause: str) -> "Gpu":
        label, text = device_label(self.name, self.bdf), f"cannot tell whether it answers: {cause}"
        fault = UNREADABLE.finding(label, text, WAKE_THE_DRIVER)
        return self if self.faults else self._replace(faults=(fault,), doubt=cause)


def read_gpus(nodes: Nodes) -> list[Gpu]:
    host = nodes.host
    gpus = [_read_gpu(nodes, bdf) for bdf in sorted(host.entries(f"{PROC}/gpus"), key=pci.bus_order)]
    for number, place in enumerate([place for place, gpu in enumerate(gpus) if not gpu.unavailable]):
        if gpus[place].doubt and not gpus[place].nodes and _may_be_another_jobs(host, gpus):
            break  # Whether it counts is not known, and so neither are the indices after it.
        gpus[place] = gpus[place]._replace(number=number)
    return gpus


def _read_gpu(nodes: Nodes, bdf: str) -> Gpu:
    host, gpu, information = nodes.host, Gpu(bdf, bdf), f"{PROC}/gpus/{bdf}/information"
    try:
        said = fields(host.read(information))
        # A GPU that is not initialised has question marks for its UUID.
        uuid = said["GPU UUID"] if is_uuid(said.get("GPU UUID", "").lower().removeprefix("gpu-")) else ""
        gpu = gpu._replace(model=said.get("Model", ""), uuid=uuid)
        if (minor := said.get("Device Minor", "")).isdecimal():
            witness = information, f"Device Minor: {minor}"
            node = nodes.made(f"/dev/nvidia{minor}", f"{MAJOR}:{minor}", "-c", minor, witness=witness)
            unavailable = outside_cgroup(device_label(node.name, bdf), node)
            gpu = gpu._replace(name=node.name, nodes=(node,), unavailable=unavailable)
        else:
            gpu = gpu.dead("the driver gives it no minor")
        label = device_label(gpu.name, bdf)
        if "Yes" in (said.get("GPU Excluded"), said.get("Blacklisted")):
            gpu = gpu._replace(
                unavailable=UNAVAILABLE.finding(label, "the driver excludes it", "see NVreg_ExcludedGpus")
            )
        path = host.follow(f"{pci.DEVICES}/{bdf}")
        gpu = gpu._replace(path=path, instances=_read_instances(nodes, minor) if gpu.nodes else ())
        gpu = gpu._replace(serves_vgpus=any(host.entries(f"{path}/{entry}") for entry in _VGPU_SIGNS))
        if host.is_off_bus(path):
            gpu = gpu.dead("it has fallen off the PCI bus")
        if path and (pci_id := host.read(f"{path}/device")):
            faults = gpu.faults + pci.bound_driver(host, path, label)[1]
            gpu = gpu._replace(faults=faults, driver_link=f"{path}/driver", pci_id=pci_id)
    except OSError as error:
        faults = (*gpu.faults, unreadable(device_label(gpu.name, bdf), error))
        return gpu._replace(faults=faults, doubt=cannot_read(error))
    return gpu


def _read_instances(nodes: Nodes, minor: str) -> tuple[Instance, ...]:
    def numbers(directory: str, prefix: str) -> list[int]:
        entries = nodes.host.entries(f"{PROC}/capabilities/{directory}")
        return sorted(int(entry[2:]) for entry in entries if entry[:2] == prefix and entry[2:].isdecimal())

    top = f"gpu{minor}/mig"
    return tuple(
        Instance(
            gi,
            ci,
            (nodes.capability(f"{top}/gi{gi}/ci{ci}/access"), nodes.capability(f"{top}/gi{gi}/access")),
        )
        for gi in numbers(top, "gi")
        for ci in numbers(f"{top}/gi{gi}", "ci")
    )


def _may_be_another_jobs(host: Host, gpus: list[Gpu]) -> bool:
    names = {name for name in host.entries("/dev") if name.removeprefix("nvidia").isdecimal()}
    return any(host.denial(f"/dev/{name}", os.R_OK) == errno.EPERM for name in names - {g.name for g in gpus})


def identified(gpu: Gpu, answers: Sequence[Json]) -> Gpu:
    """With what NVML knows: UUIDs, its own indices, and by its silence which GPUs are dead."""
    answer = next((answer for answer in answers if answer["bdf"] == gpu.bdf), None)
    if gpu.unavailable:
        return gpu
    if answer is None:
        return gpu._replace(number=None).dead("NVML does not list it")
    known = {(mig["gi"], mig["ci"]): mig for mig in answer["migs"]}
    instances = tuple(
        instance._replace(uuid=mig["uuid"], number=mig["index"])
        if (mig := known.get((instance.gi, instance.ci)))
        else instance
        for instance in gpu.instances
    )
    uuid, mig_mode = gpu.uuid or answer["uuid"], answer.get("mig_mode", False)
    return gpu._replace(number=answer["index"], uuid=uuid, mig_mode=mig_mode, instances=instances)


def as_devices(gpus: Sequence[Gpu]) -> list[Device]:
    """Each GPU, and then its instances."""
    devices = []
    for gpu in gpus:
        keys = tuple(dict.fromkeys(filter(None, (gpu.name, gpu.bdf, gpu.uuid.lower()))))
        state = gpu.faults, gpu.unavailable, gpu.doubt, gpu.driver_link
        devices.append(
            Device(
                "gpu",
                gpu.name,
                gpu.bdf,
                gpu.path,
                keys,
                gpu.nodes,
                gpu.number,
                *state,
                (),
                gpu,
                gpu.serves_vgpus,
            )
        )
        devices += [_mig_device(gpu, instance, keys) for instance in gpu.instances]
    return devices


def _mig_device(gpu: Gpu, instance: Instance, parents_keys: tuple[str, ...]) -> Device:
    name = instance_name(gpu, instance)
    keys = [name, f"{gpu.name}/gi{instance.gi}"]
    if gpu.uuid:
        keys.append(f"mig-{gpu.uuid.lower()}/{instance.gi}/{instance.ci}")
    if instance.uuid:
        keys += [instance.uuid.lower(), f"{gpu.number}:{instance.number}"]
    unavailable = outside_cgroup(device_label(name, gpu.bdf), instance.nodes[0]) or gpu.unavailable
    nodes = instance.nodes + gpu.nodes
    return Device(
        "mig",
        name,
        gpu.bdf,
        gpu.path,
        tuple(keys),
        nodes,
        None,
        gpu.faults,
        unavailable,
        part_of=parents_keys,
        facts=gpu,
        by_name_only=True,
    )


def instance_name(gpu: Gpu, instance: Instance) -> str:
    return f"{gpu.name}/gi{instance.gi}/ci{instance.ci}"


def gpu_of(device: Device) -> Gpu:
    return narrowed(device.facts, Gpu)


def gpus_of(devices: Iterable[Device]) -> list[Gpu]:
    """Returns the GPU of each device but the idle functions, which have none."""
    return [device.facts for device in devices if isinstance(device.facts, Gpu)]


def uuid_of(device: Device) -> str:
    gpu = gpu_of(device)
    instances = (instance for instance in gpu.instances if instance_name(gpu, instance) == device.name)
    return next((instance.uuid for instance in instances), gpu.uuid)


def read_idle(host: Host, gpus: Sequence[Gpu]) -> list[Device]:
    """NVIDIA display functions that the driver does not list as GPUs."""
    functions, unread = pci.functions(host, ("0x0300", "0x0302"), {gpu.bdf for gpu in gpus}, "gpu")
    idle = [device for device in unread if pci.may_be_made_by(host, device.bdf, VENDOR)]
    for function in functions:
        if function.vendor == VENDOR and not function.virtual:
            device = function.unused("gpu", "nvidia")
            if function.driver == "nvidia":
                fault = BROKEN_DEVICE.finding(
                    function.bdf, "the driver does not list it", "dmesg | grep -i nvrm"
                )
                device = device._replace(unavailable=None, faults=(fault,))
            idle.append(device)
    return idle
