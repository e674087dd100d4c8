"""What `doctor` asks of a host with GPUs, beyond each GPU's being whole."""

from collections.abc import Iterator

from devhook.families.nvidia import (
    NVIDIA,
    NVML_FAILURE,
    NVML_VERDICT,
    WAKE_THE_DRIVER,
)
from devhook.families.nvidia.scan import host_of
from devhook.families.nvidia.toolkit import read_limits
from devhook.host import Host
from devhook.job import GPUDIRECT
from devhook.job.needs.network import NO_PEER_MEMORY, has_peer_memory
from devhook.model.checks import DEGRADED, HOST, UNREADABLE, Finding
from devhook.model.grant import ADAPTER, Observation, Peers


def examine(host: Host, seen: Observation, peers: Peers) -> Iterator[Finding]:
    facts, mode = host_of(seen.scan), seen.terms.settings["mode"]
    error = facts.nvml.get("error", "")
    # What NVML itself does or says is the look's to judge.
    if seen.held and error and not error.startswith((NVML_VERDICT, NVML_FAILURE)):
        check = UNREADABLE if facts.has_nvml else UNREADABLE.meaning(DEGRADED)
        remedy = WAKE_THE_DRIVER if facts.has_nvml else "set nvidia.driver_root"
        yield check.finding(NVIDIA.every_device, f"cannot tell whether it answers: {error}", remedy)
    gpus = [d for d in seen.held if d.kind == "gpu" and d.facts and not d.by_name_only]
    if gpus and facts.mismatch:
        yield facts.mismatch
    if gpus and not has_peer_memory(host) and any(device.bdf for device in peers.devices.get(ADAPTER, ())):
        yield GPUDIRECT.finding(HOST, *NO_PEER_MEMORY)
    if mode == "inject" or (mode != "off" and seen.scan.devices):
        read_limits(host)
