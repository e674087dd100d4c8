"""GPUs and MIG instances from procfs, with NVML asked only for what procfs cannot say."""

from __future__ import annotations

import errno
import os

from devhook.errors import Problem, cannot_read, unreadable
from devhook.inventory import pci
from devhook.inventory.model import Device, Node, sysfs_node, udev_remedy
from devhook.request import is_uuid

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devhook.host import Host
    from devhook.schemas import Json

PROC = "/proc/driver/nvidia"
MAJOR = 195


class Gpu(Device):
    def __init__(self, host: Host, bdf: str) -> None:
        super().__init__("gpu", bdf, bdf, "")
        self.minor = self.model = self.uuid = ""
        self.migs: list[Mig] = []
        # Known only once NVML has been asked.
        self.mig_mode = False
        self.serves_vgpus = False
        try:
            self._read_procfs(host)
            self._read_sysfs(host)
        except OSError as error:
            self.faults.append(unreadable(self.label, error))
            self.doubt = cannot_read(error)

    def _read_procfs(self, host: Host) -> None:
        information = f"{PROC}/gpus/{self.bdf}/information"
        facts = _fields(host.read(information))
        self.minor, self.model = facts.get("Device Minor", ""), facts.get("Model", "")
        if self.minor.isdecimal():
            self.name = f"nvidia{self.minor}"
            self.keys.insert(0, self.name)
            self.nodes.append(made_node(host, f"/dev/{self.name}", f"{MAJOR}:{self.minor}", "-c", self.minor))
            self.nodes[0].witness = information, f"Device Minor: {self.minor}"
            self.note_cgroup()
        else:
            self.mark_dead("the driver gives it no minor")
        if "Yes" in (facts.get("GPU Excluded"), facts.get("Blacklisted")):
            self.foreign = Problem(self.label, "the driver excludes it", "see NVreg_ExcludedGpus")
        self.path = host.follow(f"{pci.DEVICES}/{self.bdf}")
        if self.nodes:
            self._add_migs(host)
        # A GPU that is not initialised has question marks here.
        if is_uuid(facts.get("GPU UUID", "").lower().removeprefix("gpu-")):
            self.learn_uuid(facts["GPU UUID"])

    def _read_sysfs(self, host: Host) -> None:
        self.serves_vgpus = any(
            host.entries(f"{self.path}/{entry}")
            for entry in ("mdev_supported_types", "virtfn0/mdev_supported_types", "virtfn0/nvidia")
        )
        if host.is_off_bus(self.path):
            self.mark_dead("it has fallen off the PCI bus")
        if self.path and host.read(f"{self.path}/device"):
            self.note_driver(host)

    def _add_migs(self, host: Host) -> None:
        top = f"{PROC}/capabilities/gpu{self.minor}/mig"
        for gi in _numbers(host.entries(top), "gi"):
            self.migs += [Mig(host, self, gi, ci) for ci in _numbers(host.entries(f"{top}/gi{gi}"), "ci")]

    def learn_uuid(self, uuid: str) -> None:
        self.uuid = uuid
        self.keys.append(uuid.lower())
        for mig in self.migs:
            mig.keys.append(f"mig-{uuid.lower()}/{mig.gi}/{mig.ci}")

    def mark_dead(self, cause: str) -> None:
        remedy = f"dmesg | grep -i nvrm; nvidia-smi --gpu-reset -i {self.bdf}"
        if not self.faults:
            self.faults.append(Problem(self.label, f"it does not answer: {cause}", remedy))

    def drm_nodes(self, host: Host) -> list[Node]:
        names = [name for name in host.entries(f"{self.path}/drm") if name.startswith(("card", "renderD"))]
        nodes = [sysfs_node(host, f"/dev/dri/{n}", f"{self.path}/drm/{n}", udev_remedy("drm")) for n in names]
        for node in nodes:
            node.optional = True
        return nodes

    def details(self, host: Host) -> Json:
        return {"uuid": self.uuid or None, "model": self.model}


class Mig(Device):
    def __init__(self, host: Host, gpu: Gpu, gi: int, ci: int) -> None:
        super().__init__("mig", f"{gpu.name}/gi{gi}/ci{ci}", gpu.bdf, gpu.path)
        self.gpu, self.gi, self.ci = gpu, gi, ci
        self.uuid = ""
        self.keys = [self.name, f"{gpu.name}/gi{gi}"]
        instance = f"gpu{gpu.minor}/mig/gi{gi}"
        self.nodes = [
            cap_node(host, f"{instance}/ci{ci}/access"),
            cap_node(host, f"{instance}/access"),
            *gpu.nodes,
        ]
        self.note_cgroup()
        self.foreign = self.foreign or gpu.foreign
        self.faults = gpu.faults

    def deny_keys(self) -> list[str]:
        return self.keys + self.gpu.keys

    def details(self, host: Host) -> Json:
        return {"uuid": self.uuid or None, "model": self.gpu.model, "parent": self.gpu.name}


def scan(host: Host) -> list[Gpu]:
    gpus = [Gpu(host, bdf) for bdf in sorted(host.entries(f"{PROC}/gpus"), key=pci.bus_order)]
    for index, gpu in enumerate(gpu for gpu in gpus if not gpu.foreign):
        if gpu.doubt and not gpu.nodes and _may_be_another_jobs(host, gpus):
            break  # Whether it counts is not known, and so neither are the indices after it.
        gpu.index = index
    return gpus


def _may_be_another_jobs(host: Host, gpus: list[Gpu]) -> bool:
    names = {name for name in host.entries("/dev") if name.removeprefix("nvidia").isdecimal()}
    return any(host.denial(f"/dev/{name}", os.R_OK) == errno.EPERM for name in names - {g.name for g in gpus})


def identify(gpus: list[Gpu], answers: list[Json]) -> None:
    """Add what NVML knows: UUIDs, its own indices, and by its silence which GPUs are dead."""
    by_bdf = {answer["bdf"]: answer for answer in answers}
    for gpu in gpus:
        answer = by_bdf.get(gpu.bdf)
        if gpu.foreign:
            continue
        if answer is None:
            gpu.index = None
            gpu.mark_dead("NVML does not list it")
            continue
        gpu.index, gpu.mig_mode = answer["index"], answer.get("mig_mode", False)
        if not gpu.uuid:
            gpu.learn_uuid(answer["uuid"])
        instances = {(instance["gi"], instance["ci"]): instance for instance in answer["migs"]}
        for mig in gpu.migs:
            if instance := instances.get((mig.gi, mig.ci)):
                mig.uuid = instance["uuid"]
                mig.keys += [mig.uuid.lower(), f"{gpu.index}:{instance['index']}"]


def idle_functions(host: Host, gpus: list[Gpu]) -> list[Device]:
    """NVIDIA display functions that the driver does not list as GPUs."""
    known = {gpu.bdf for gpu in gpus}
    functions, devices = pci.functions(host, ("0x0300", "0x0302"), known, "gpu", pci.NVIDIA_VENDOR)
    for function in functions:
        if function.vendor == pci.NVIDIA_VENDOR and not function.virtual:
            device = function.unused("gpu", "nvidia")
            if function.driver == "nvidia":
                device.foreign = None
                device.faults.append(
                    Problem(function.bdf, "the driver does not list it", "dmesg | grep -i nvrm")
                )
            devices.append(device)
    return devices


def existing_nodes(host: Host) -> list[Node]:
    """Every node on the host that NVIDIA's own hook may hand out."""
    paths = [f"/dev/{name}" for name in host.entries("/dev") if name.startswith("nvidia")]
    paths += [f"{path}/{name}" for path in paths for name in host.entries(path)]
    found = ((path, host.stat(path)) for path in paths)
    nodes = (Node(host, path, f"{os.major(stat[3])}:{os.minor(stat[3])}", "") for path, stat in found if stat)
    return [node for node in nodes if not node.fault]


def major(host: Host, name: str) -> str:
    characters = host.read("/proc/devices").partition("Block devices")[0]
    return next((row[0] for row in map(str.split, characters.splitlines()) if row[1:] == [name]), "")


def made_node(host: Host, path: str, numbers: str, *arguments: str, access: int = os.R_OK | os.W_OK) -> Node:
    """A node that the driver leaves to nvidia-modprobe."""
    node = Node(host, path, numbers, " ".join(["nvidia-modprobe", *arguments]), access)
    node.made_by = list(arguments)
    return node


def cap_node(host: Host, capability: str) -> Node:
    file = f"{PROC}/capabilities/{capability}"
    minor = _fields(host.read(file)).get("DeviceFileMinor", "")
    numbers = f"{major(host, 'nvidia-caps')}:{minor}"
    node = made_node(host, f"/dev/nvidia-caps/nvidia-cap{minor}", numbers, "-f", file, access=os.R_OK)
    node.witness = file, f"DeviceFileMinor: {minor}"
    return node


def _fields(text: str) -> dict[str, str]:
    return {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in text.splitlines())
    }


def _numbers(entries: list[str], prefix: str) -> list[int]:
    return sorted(int(entry[2:]) for entry in entries if entry[:2] == prefix and entry[2:].isdecimal())
