"""Whether a host's devices are fit for jobs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from devhook.errors import Problem, cannot_read
from devhook.host import Host
from devhook.inventory import Inventory, rdma, vfio
from devhook.inventory.model import Device, Node
from devhook.plan.nvidia_support import add_support
from devhook.plan.planning import Planning, shortfall
from devhook.plan.rdma import wanted_nodes
from devhook.plan.target import Target
from devhook.policy import Policy
from devhook.request import Request


@dataclass(frozen=True)
class Finding:
    level: str  # "ok", "warning" or "error"
    subject: str
    text: str
    remedy: str = ""

    @classmethod
    def of(cls, problem: Problem, level: str = "error") -> Finding:
        return cls(level, problem.subject, problem.text, problem.remedy)


def device_findings(inventory: Inventory, policy: Policy) -> list[Finding]:
    planning = Planning(Request({}), inventory, policy, Target())
    # First, because procfs goes on listing a GPU that has fallen off the bus.
    findings = list(_gpu_findings(planning))
    # What policy keeps back is out of service on purpose.
    devices = [d for d in inventory.everything() if policy.hands_out(d.kind) and not policy.denies(d)]
    shortfalls = (shortfall(inventory, policy, family) for family in policy.expect)
    findings[:0] = [Finding.of(problem) for problem in shortfalls if problem]
    for device in devices:
        if not device.foreign:
            planning.plan.problems = list(device.faults)
            nodes = wanted_nodes(planning, device) if device.kind == "rdma" else device.nodes
            findings += map(Finding.of, planning.plan.problems)
            findings += _node_findings(planning, device.label, nodes)
    findings += _rdma_findings(planning, devices)
    if any(isinstance(device, vfio.VfioDevice) for device in devices):
        findings += _node_findings(planning, "every VFIO device", vfio.control_nodes(inventory.host, []))
    ours = sum(not device.foreign for device in devices)
    return list(dict.fromkeys(findings)) or [Finding("ok", "devices", f"{ours} found, with no faults")]


def is_healthy(device: Device, findings: list[Finding]) -> bool:
    family = {"rdma": "RDMA device", "gpu": "GPU", "mig": "GPU"}.get(device.kind, "VFIO device")
    subjects = {device.label, f"every {family}", *(fault.subject for fault in device.faults)}
    return not any(finding.level == "error" and finding.subject in subjects for finding in findings)


def _node_findings(planning: Planning, subject: str, nodes: list[Node]) -> Iterator[Finding]:
    for node in nodes:
        if node.fault:
            yield Finding.of(node.problem(subject), _level(planning, node))
        elif node.path.startswith(rdma.NODES) and not node.optional and not node.mode & 0o066:
            text = f"{node.path} has mode {node.mode:04o}, so only its owner's containers can start"
            yield Finding("warning", subject, text, "install rdma-core's udev rules")


def _level(planning: Planning, node: Node) -> str:
    """A node that the hook will make on demand is no reason to drain."""
    roots = ("", planning.policy.driver_root.rstrip("/"))
    can_make = any(planning.host.stat(f"{root}/usr/bin/nvidia-modprobe") for root in roots)
    return "warning" if can_make and node.made_by and node.absent else "error"


def _rdma_findings(planning: Planning, devices: list[Device]) -> Iterator[Finding]:
    host, policy = planning.host, planning.policy
    adapters = [device for device in devices if isinstance(device, rdma.Adapter) and not device.elsewhere]
    if adapters:
        yield from _node_findings(planning, "every RDMA device", [rdma.connection_manager(host)])
    infiniband = any(p["link_layer"] == "InfiniBand" for a in adapters for p in a.details(host)["ports"])
    if infiniband and not host.entries(rdma.MAD) and policy.management["umad"] != "never":
        text = "the module is not loaded, so there are no umad nodes"
        yield Finding("warning", "ib_umad", text, "modprobe ib_umad")
    for device in devices:
        driver = host.link_name(f"{device.path}/driver") if device.kind == "rdma" and not device.nodes else ""
        module = f"{driver[:4]}_ib"
        in_use = any(adapter.driver == driver for adapter in planning.inventory.adapters())
        if driver.startswith("mlx") and not in_use and not host.stat(f"/sys/module/{module}"):
            yield Finding("warning", module, "the module is not loaded, so RDMA is off", f"modprobe {module}")
    for adapter in adapters:
        if policy.port_down != "ignore" and (obstacle := _why_down(host, adapter)):
            level = "error" if policy.port_down == "refuse" else "warning"
            remedy = f"ibstat {adapter.name}; check its cable and subnet manager, or deny it if it is unused"
            yield Finding(level, adapter.label, obstacle, remedy)


def _why_down(host: Host, adapter: rdma.Adapter) -> str:
    try:
        return "" if adapter.is_active(host) else "it has no active port"
    except OSError as error:
        return cannot_read(error)


def _gpu_findings(planning: Planning) -> Iterator[Finding]:
    inventory = planning.inventory
    if not inventory.gpus() or planning.policy.nvidia_mode == "off":
        return
    if error := inventory.identify_gpus():
        level = "error" if inventory.nvml_library() else "warning"
        remedy = "nvidia-smi; dmesg | grep -i nvrm" if inventory.nvml_library() else "set nvidia.driver_root"
        yield Finding(level, "every GPU", f"cannot tell whether it answers: {error}", remedy)
    gpus = [gpu for gpu in inventory.gpus() if not gpu.serves_vgpus]
    for gpu in gpus:
        # Only a warning, because some sites make instances in each job's prolog.
        if gpu.mig_mode and not gpu.migs and not planning.policy.denies(gpu):
            remedy = f"nvidia-smi mig -i {gpu.bdf} -cgi PROFILE -C, or nvidia-smi -i {gpu.bdf} -mig 0"
            yield Finding(
                "warning", gpu.label, "it is in MIG mode with no instance, so CUDA sees no GPU", remedy
            )
    if gpus:
        add_support(planning, gpus)
        for problem in planning.plan.problems:
            absent = [node for node in planning.plan.absent.values() if node.fault == problem.text]
            yield Finding.of(problem, _level(planning, absent[0]) if absent else "error")
