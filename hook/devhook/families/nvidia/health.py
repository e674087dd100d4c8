"""What `doctor` asks of a host with GPUs, beyond each GPU's being whole."""

import os
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from devhook.errors import REFUSE, WARN, Finding
from devhook.families.nvidia import (
    FABRIC_SETTLING,
    GPU_FABRIC,
    GPU_SET_UP,
    GPUDIRECT,
    NVIDIA,
    WAKE_THE_DRIVER,
)
from devhook.families.nvidia.choice import missing_gpus
from devhook.families.nvidia.nodes import PROC
from devhook.families.nvidia.support import NVSWITCHES
from devhook.families.reports import narrow_link
from devhook.host import Host, pci
from devhook.linux.process import start_time
from devhook.model import Json
from devhook.model.checks import HOST, UNREADABLE
from devhook.model.device import Device
from devhook.model.grant import ADAPTER, Grant, Peers

OPEN_MODULE = "Open Kernel Module"
_PEER_MEMORY_MODULES = ("nvidia_peermem", "nv_peer_mem", "efa_nv_peermem")
_FIRST_WITH_DMA_BUF = [5, 12]
# The kernel keeps 15 characters of a program's name.
_FABRIC_MANAGER = "nv-fabricmanage"
_MANAGERS_CONFIG = "/usr/share/nvidia/nvswitch/fabricmanager.cfg"
_MANAGERS_START_SECONDS = 600
_START_IT = "systemctl start nvidia-fabricmanager; its version must be the driver's"


class Surroundings(NamedTuple):
    switch_count: int
    # None where other users' processes cannot be seen.
    has_fabric_manager: bool | None
    # It takes minutes to bring the fabric up.
    manager_is_starting: bool
    # The manager registers a GPU only once a tenant's partition is active.
    awaits_partitions: bool
    has_gpudirect: bool
    # By BDF: the PCIe link's width, and what that could be.
    lanes: dict[str, tuple[int, int]]


def _plain(grant: Grant) -> list[Device]:
    return [d for d in grant.held if d.kind == "gpu" and d.facts and not d.facts.serves_vgpus]


def read_surroundings(host: Host, grant: Grant) -> Surroundings | None:
    if not (gpus := _plain(grant)):
        return None
    switch_count = len(host.entries(NVSWITCHES))
    manager = host.ask("fabric_manager", _find_fabric_manager) if switch_count else {}
    kernel = [int(part) for part in re.findall(r"\d+", host.read("/proc/sys/kernel/osrelease"))[:2]]
    dma_buf = (
        OPEN_MODULE in host.read(f"{PROC}/version") and (kernel or _FIRST_WITH_DMA_BUF) >= _FIRST_WITH_DMA_BUF
    )
    peer_memory = any(host.stat(f"/sys/module/{module}") for module in _PEER_MEMORY_MODULES)
    lanes = {gpu.bdf: pci.lanes(host, gpu.bdf) for gpu in gpus}
    by_partition = manager.get("running") and re.search(r"(?m)^FABRIC_MODE=[12]", host.read(_MANAGERS_CONFIG))
    return Surroundings(
        switch_count,
        manager.get("running"),
        manager.get("starting", False),
        bool(by_partition),
        dma_buf or peer_memory,
        lanes,
    )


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


def expectations(grant: Grant, peers: Peers) -> Iterator[Finding]:
    yield from missing_gpus(grant.scan, grant.terms)


def gpus_answer(grant: Grant, peers: Peers) -> Iterator[Finding]:
    facts = grant.scan.facts
    if grant.held and "error" in facts.nvml:
        remedy = WAKE_THE_DRIVER if facts.has_nvml else "set nvidia.driver_root"
        text = f"cannot tell whether it answers: {facts.nvml['error']}"
        yield UNREADABLE.finding(NVIDIA.every_device, text, remedy, REFUSE if facts.has_nvml else WARN)
    for gpu in _plain(grant):
        # Only a warning by default, because some sites make instances in each job's prolog.
        if gpu.facts.mig_mode and not gpu.facts.instances:
            remedy = f"nvidia-smi mig -i {gpu.bdf} -cgi PROFILE -C, or nvidia-smi -i {gpu.bdf} -mig 0"
            yield GPU_SET_UP.finding(
                gpu.label, "it is in MIG mode with no instance, so CUDA sees no GPU", remedy
            )


def gpu_fabric(grant: Grant, peers: Peers) -> Iterator[Finding]:
    states = {answer["bdf"]: answer.get("fabric") for answer in grant.scan.facts.nvml.get("gpus", ())}
    # In MIG mode a GPU's NVLinks are off.
    gpus = [gpu for gpu in _plain(grant) if not gpu.facts.mig_mode]
    around: Surroundings | None = grant.surroundings
    manager = around.has_fabric_manager if around else None
    for gpu in gpus:
        state = states.get(gpu.bdf)
        if not state or state == "ready" or (state != "failed" and around and around.awaits_partitions):
            continue
        may_join = (around and around.manager_is_starting) or (
            state == FABRIC_SETTLING and manager is not False
        )
        if state != "failed" and may_join:
            text = "cannot tell yet whether it will join the NVLink fabric: its registration has not ended"
            yield UNREADABLE.finding(gpu.label, text, "ask again; journalctl -u nvidia-fabricmanager")
        else:
            state = "not complete" if state == FABRIC_SETTLING else state
            text = f"its registration with the NVLink fabric is {state}, so CUDA fails with error 802"
            yield GPU_FABRIC.finding(gpu.label, text, _START_IT)
    # Before Hopper, NVML does not tell.
    if gpus and around and around.has_fabric_manager is False and not any(states.values()):
        text = f"no fabric manager runs the {around.switch_count} NVSwitches, so CUDA fails with error 802"
        yield GPU_FABRIC.finding(NVIDIA.every_device, text, _START_IT)


def gpudirect(grant: Grant, peers: Peers) -> Iterator[Finding]:
    around: Surroundings | None = grant.surroundings
    if around and not around.has_gpudirect and any(device.bdf for device in peers.devices.get(ADAPTER, ())):
        text = "it has neither nvidia_peermem nor dma-buf, so adapters reach GPUs only through the CPU"
        yield GPUDIRECT.finding(
            HOST, text, "modprobe nvidia_peermem, or use the open kernel module on Linux 5.12+"
        )


def narrow_links(grant: Grant, peers: Peers) -> Iterator[Finding]:
    for gpu in _plain(grant) if grant.surroundings else ():
        yield from narrow_link(gpu, grant.surroundings.lanes[gpu.bdf])
