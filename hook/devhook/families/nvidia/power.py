"""GPU metrics, and each container's estimated share of a GPU's power, which NVML measures only as a whole."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from devhook.families.nvidia.gpus import gpu_of
from devhook.families.nvidia.scan import host_of
from devhook.families.reports import Meter, Sample
from devhook.model import Json
from devhook.model.caller import METRICS
from devhook.model.grant import Observation
from devhook.model.holder import Holder

GAUGES = {
    "gpu_power_watts": "The whole GPU's power, as NVML measures it.",
    "gpu_idle_power_estimate_watts": "Estimate: the part of the GPU's power that it draws when idle.",
    "gpu_unattributed_power_estimate_watts": "Estimate: power above idle, of no known container.",
    "gpu_estimate_unavailable": "1 where a GPU has no power estimate, with the reason.",
    "container_gpu_power_estimate_watts": "Estimate: the container's share of power above idle.",
    "container_gpu_utilization_ratio": "The share of time in which the container used the GPU's SMs.",
    "container_gpu_memory_bytes": "GPU memory that the container's processes use.",
}


class Split(NamedTuple):
    idle: float
    shares: dict[Holder, float]
    unattributed: float


def split_power(watts: float, idle: float, use: Mapping[Holder, float], others_use: float) -> Split:
    """Share what is above idle by utilisation. The parts add up to `watts`."""
    idle = min(idle, watts)
    total = sum(use.values()) + others_use
    shares = {owner: (watts - idle) * (part / total) if total else 0.0 for owner, part in use.items()}
    return Split(idle, shares, (watts - idle) * (others_use / total if total else 1))


def samples(seen: Observation, meter: Meter) -> Iterator[Sample]:
    gpus = [device for device in seen.scan.devices if device.kind == "gpu"]
    answer = host_of(seen.scan).nvml if gpus and seen.terms.purpose == METRICS else {}
    by_bdf = {reading["bdf"]: reading for reading in answer.get("gpus", ())}
    for bdf in by_bdf.keys() & {gpu.bdf for gpu in gpus if gpu_of(gpu).serves_vgpus}:
        # A guest's work is no process on the host, so a busy GPU would look idle.
        by_bdf[bdf] = {**by_bdf[bdf], "memory": None, "use": None, "no_samples": "vgpu"}
    unused = (r for r in by_bdf.values() if r["milliwatts"] and r["memory"] == {} and not r["use"])
    lowest = meter.lowest_idle({reading["uuid"]: reading["milliwatts"] for reading in unused})
    for gpu in gpus:
        labels = {
            "gpu": "" if gpu.index is None else str(gpu.index),
            "UUID": gpu_of(gpu).uuid,
            "device": gpu.name,
        }
        if reading := by_bdf.get(gpu.bdf):
            idle = meter.idle_watts
            if idle is None and reading["uuid"] in lowest:
                idle = lowest[reading["uuid"]] / 1000
            yield from _usage(labels, reading, meter, idle)
        else:
            yield (
                "gpu_estimate_unavailable",
                {**labels, "reason": "gpu_lost" if "gpus" in answer else "no_nvml"},
                1,
            )


def _usage(labels: dict[str, str], reading: Json, meter: Meter, idle: float | None) -> Iterator[Sample]:
    memory, use = reading["memory"], reading["use"]
    owners = {pid: meter.owner_of(pid) for pid in {*(memory or ()), *(use or ())}}
    used: dict[Holder, float] = {}
    for holder in meter.holders:
        own = [pid for pid, owner in owners.items() if owner == holder]
        if not own and all(bdf != reading["bdf"] for *_, bdf in holder.devices):
            continue
        series = labels | holder.metric_labels()
        if memory is not None and None not in (sizes := [memory.get(pid, 0) for pid in own]):
            yield "container_gpu_memory_bytes", series, sum(sizes)
        if use is not None:
            used[holder] = sum(use.get(pid, 0) for pid in own)
            yield "container_gpu_utilization_ratio", series, used[holder] / 100
    if reading["milliwatts"] is not None:
        yield "gpu_power_watts", labels, reading["milliwatts"] / 1000
    if reading["milliwatts"] is None or use is None or idle is None:
        reason = reading["no_samples"] or (
            "no_power_reading" if reading["milliwatts"] is None else "idle_unknown"
        )
        yield "gpu_estimate_unavailable", {**labels, "reason": reason}, 1
        return
    split = split_power(reading["milliwatts"] / 1000, idle, used, sum(use.values()) - sum(used.values()))
    yield "gpu_idle_power_estimate_watts", labels, split.idle
    yield "gpu_unattributed_power_estimate_watts", labels, split.unattributed
    for holder, watts in split.shares.items():
        yield "container_gpu_power_estimate_watts", labels | holder.metric_labels(), watts
