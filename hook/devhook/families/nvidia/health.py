"""What `doctor` asks of a host with GPUs, beyond each GPU's being whole."""

import os
import re
import time
from collections.abc import Iterator

from devhook.families.nvidia import (
    FABRIC_SETTLING,
    GPU_FABRIC,
    GPU_SET_UP,
    GPUDIRECT,
    NVIDIA,
    WAKE_THE_DRIVER,
)
from devhook.families.nvidia.gpus import gpu_of
from devhook.families.nvidia.nodes import PROC
from devhook.families.nvidia.scan import host_of
from devhook.families.nvidia.support import NVSWITCHES
from devhook.families.nvidia.toolkit import read_limits
from devhook.host import Host
from devhook.linux.process import start_time
from devhook.model import Json
from devhook.model.checks import DEGRADED, HOST, UNREADABLE, Finding
from devhook.model.device import Device
from devhook.model.grant import ADAPTER, Observation, Peers

OPEN_MODULE = "Open Kernel Module"
_PEER_MEMORY_MODULES = ("nvidia_peermem", "nv_peer_mem", "efa_nv_peermem")
_FIRST_WITH_DMA_BUF = [5, 12]
# The kernel keeps 15 characters of a program's name.
_FABRIC_MANAGER = "nv-fabricmanage"
_MANAGERS_CONFIG = "/usr/share/nvidia/nvswitch/fabricmanager.cfg"
_MANAGERS_START_SECONDS = 600
_START_IT = "systemctl start nvidia-fabricmanager; its version must be the driver's"


def examine(host: Host, seen: Observation, peers: Peers) -> Iterator[Finding]:
    facts, mode = host_of(seen.scan), seen.terms.settings["mode"]
    if seen.held and "error" in facts.nvml:
        text = f"cannot tell whether it answers: {facts.nvml['error']}"
        if facts.has_nvml:
            yield UNREADABLE.finding(NVIDIA.every_device, text, WAKE_THE_DRIVER)
        else:
            yield UNREADABLE.meaning(DEGRADED).finding(NVIDIA.every_device, text, "set nvidia.driver_root")
    gpus = [d for d in seen.held if d.kind == "gpu" and d.facts and not d.by_name_only]
    for gpu in gpus:
        # Only a warning by default, because some sites make instances as each job starts.
        if gpu_of(gpu).mig_mode and not gpu_of(gpu).instances:
            remedy = f"nvidia-smi mig -i {gpu.bdf} -cgi PROFILE -C, or nvidia-smi -i {gpu.bdf} -mig 0"
            yield gpu.finding(GPU_SET_UP, "it is in MIG mode with no instance, so CUDA sees no GPU", remedy)
    if gpus:
        # In MIG mode a GPU's NVLinks are off.
        yield from _fabric(host, [gpu for gpu in gpus if not gpu_of(gpu).mig_mode], facts.nvml)
        if not _has_gpudirect(host) and any(device.bdf for device in peers.devices.get(ADAPTER, ())):
            text = "it has neither nvidia_peermem nor dma-buf, so adapters reach GPUs only through the CPU"
            yield GPUDIRECT.finding(
                HOST, text, "modprobe nvidia_peermem, or use the open kernel module on Linux 5.12+"
            )
    if mode == "inject" or (mode != "off" and seen.scan.devices):
        read_limits(host)


def _has_gpudirect(host: Host) -> bool:
    kernel = [int(part) for part in re.findall(r"\d+", host.read("/proc/sys/kernel/osrelease"))[:2]]
    dma_buf = (
        OPEN_MODULE in host.read(f"{PROC}/version") and (kernel or _FIRST_WITH_DMA_BUF) >= _FIRST_WITH_DMA_BUF
    )
    return any(host.stat(f"/sys/module/{module}") for module in _PEER_MEMORY_MODULES) or dma_buf


def _fabric(host: Host, gpus: list[Device], nvml: Json) -> Iterator[Finding]:
    states = {answer["bdf"]: answer.get("fabric") for answer in nvml.get("gpus", ())}
    switches = len(host.entries(NVSWITCHES))
    manager = host.ask("fabric_manager", _find_fabric_manager) if switches else {}
    # None where other users' processes cannot be seen.
    is_running = manager.get("running")
    # In these modes the manager registers a GPU only once a tenant's partition is active.
    awaits_partitions = is_running and re.search(r"(?m)^FABRIC_MODE=[12]", host.read(_MANAGERS_CONFIG))
    for gpu in gpus:
        state = states.get(gpu.bdf)
        if not state or state == "ready" or (state != "failed" and awaits_partitions):
            continue
        # A manager takes minutes to bring the fabric up.
        if state != "failed" and (
            manager.get("starting") or (state == FABRIC_SETTLING and is_running is not False)
        ):
            text = "cannot tell yet whether it will join the NVLink fabric: its registration has not ended"
            yield gpu.finding(UNREADABLE, text, "ask again; journalctl -u nvidia-fabricmanager")
        else:
            state = "not complete" if state == FABRIC_SETTLING else state
            text = f"its registration with the NVLink fabric is {state}, so CUDA fails with error 802"
            yield gpu.finding(GPU_FABRIC, text, _START_IT)
    # Before Hopper, NVML does not tell.
    if gpus and is_running is False and not any(states.values()):
        text = f"no fabric manager runs the {switches} NVSwitches, so CUDA fails with error 802"
        yield GPU_FABRIC.finding(NVIDIA.every_device, text, _START_IT)


def _find_fabric_manager() -> Json:
    host = Host()
    try:
        pids = ("1", *filter(str.isdecimal, host.entries("/proc")))
        managers = [pid for pid in pids if host.read(f"/proc/{pid}/comm") == _FABRIC_MANAGER]
        if not host.read("/proc/1/comm"):
            return {}
    except PermissionError:
        return {}
    now, tick = time.clock_gettime(time.CLOCK_BOOTTIME), os.sysconf("SC_CLK_TCK")
    is_starting = any(now - start_time(pid) / tick < _MANAGERS_START_SECONDS for pid in managers)
    return {"running": bool(managers), "starting": is_starting}
