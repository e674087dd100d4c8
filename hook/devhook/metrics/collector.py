"""The metrics. Pod, GPU and job labels are named as dcgm-exporter names them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from devhook import nvml
from devhook.errors import printable
from devhook.health import device_findings, is_healthy
from devhook.inventory import Inventory
from devhook.inventory.nvidia import Gpu
from devhook.inventory.rdma import Adapter
from devhook.metrics.power import learn_idle, readings, split_power
from devhook.policy import Policy
from devhook.records.holders import Holder, current_holders
from devhook.records.refusals import refusal_total
from devhook.records.stores import visible_users

if TYPE_CHECKING:
    from devhook.schemas import Json

GAUGES = {
    "device_healthy": "1 unless `devhook doctor` finds an error in the device or what it needs.",
    "policy_valid": "0 while the policy file has an error, which refuses every request.",
    "rdma_port_active": "1 if the port is active.",
    "container_device": "1 for each device that a running container holds.",
    "gpu_power_watts": "The whole GPU's power, as NVML measures it.",
    "gpu_idle_power_estimate_watts": "Estimate: the part of the GPU's power that it draws when idle.",
    "gpu_unattributed_power_estimate_watts": "Estimate: power above idle, of no known container.",
    "gpu_estimate_unavailable": "1 where a GPU has no power estimate, with the reason.",
    "container_gpu_power_estimate_watts": "Estimate: the container's share of power above idle.",
    "container_gpu_utilization_ratio": "The share of time in which the container used the GPU's SMs.",
    "container_gpu_memory_bytes": "GPU memory that the container's processes use.",
}

# Well inside the 10 s after which Prometheus gives up on the whole scrape.
_NVML_TIME_LIMIT = 5

Labels = dict[str, str]
Sample = tuple[str, Labels, float]


class DeviceCollector(Collector):
    def __init__(
        self, scan: Callable[[], tuple[Inventory, Policy | None]], live: bool, idle_watts: float | None
    ) -> None:
        self.scan = scan
        self.live = live
        self.idle_watts = idle_watts

    def collect(self) -> Iterator[Metric]:
        inventory, policy = self.scan()
        answer: Json = {}
        if self.live and inventory.gpus():
            answer = nvml.ask(inventory.nvml_library(), readings, _NVML_TIME_LIMIT)
            inventory.identify_gpus(answer)
        holders = current_holders(inventory) if self.live else []
        samples = [
            *_device_samples(inventory, policy or Policy({}), holders),
            *self._gpu_samples(inventory, answer, holders),
        ]
        samples.append(("policy_valid", {}, policy is not None))
        values: dict[str, dict[tuple[tuple[str, str], ...], float]] = defaultdict(lambda: defaultdict(float))
        for name, labels, value in samples:
            # Two containers can have the same name, and Prometheus drops a scrape that repeats a series.
            values[name][tuple((key, printable(text)) for key, text in labels.items())] += value
        for name in filter(values.__contains__, GAUGES):
            gauge = GaugeMetricFamily(f"devhook_{name}", GAUGES[name])
            for pairs, value in values[name].items():
                gauge.add_sample(gauge.name, dict(pairs), value)
            yield gauge
        if self.live:
            counter = CounterMetricFamily(
                "devhook_refusals", "Container starts refused since boot.", labels=["uid"]
            )
            for uid in visible_users():
                counter.add_metric([str(uid)], refusal_total(uid))
            yield counter

    def _gpu_samples(self, inventory: Inventory, answer: Json, holders: list[Holder]) -> Iterator[Sample]:
        by_bdf = {reading["bdf"]: reading for reading in answer.get("gpus", ())}
        for bdf in by_bdf.keys() & {gpu.bdf for gpu in inventory.gpus() if gpu.serves_vgpus}:
            # A guest's work is no process on the host, so a busy GPU would look idle.
            by_bdf[bdf] |= {"memory": None, "use": None, "no_samples": "vgpu"}
        learned = learn_idle(list(by_bdf.values()))
        for gpu in inventory.gpus():
            labels = {
                "gpu": "" if gpu.index is None else str(gpu.index),
                "UUID": gpu.uuid,
                "device": gpu.name,
            }
            if reading := by_bdf.get(gpu.bdf):
                idle = self.idle_watts
                if idle is None and reading["uuid"] in learned:
                    idle = learned[reading["uuid"]] / 1000
                yield from _usage_samples(gpu, labels, reading, holders, idle)
            else:
                reason = "gpu_lost" if "gpus" in answer else "no_nvml"
                yield "gpu_estimate_unavailable", {**labels, "reason": reason}, 1


def _device_samples(inventory: Inventory, policy: Policy, holders: list[Holder]) -> Iterator[Sample]:
    findings = device_findings(inventory, policy)
    for device in inventory.everything():
        labels = {"kind": device.kind, "device": device.name, "bdf": device.bdf}
        if not device.foreign and policy.hands_out(device.kind) and not policy.denies(device):
            yield "device_healthy", labels, is_healthy(device, findings)
        if isinstance(device, Adapter):
            for port in device.details(inventory.host)["ports"]:
                yield (
                    "rdma_port_active",
                    {"device": device.name, "bdf": device.bdf, "port": str(port["port"])},
                    port["state"] == "ACTIVE",
                )
    for holder in holders:
        for kind, name, bdf in holder.devices:
            yield "container_device", {"kind": kind, "device": name, "bdf": bdf, **_holder_labels(holder)}, 1


def _holder_labels(holder: Holder) -> Labels:
    labels = {name: holder.labels.get(name, "") for name in ("namespace", "pod", "container")}
    return {
        **labels,
        "hpc_job": holder.labels.get("slurm_job", ""),
        "container_id": holder.id,
        "uid": str(holder.uid),
    }


def _usage_samples(
    gpu: Gpu, labels: Labels, reading: Json, holders: list[Holder], idle: float | None
) -> Iterator[Sample]:
    memory, use = reading["memory"], reading["use"]
    # Root's records come first, so that no user's record can claim a process from them.
    ordered = sorted(holders, key=lambda holder: (holder.uid, -len(holder.cgroup)))
    owners = {
        pid: next((h for h in ordered if h.contains(pid)), None) for pid in {*(memory or ()), *(use or ())}
    }
    sharers = [h for h in holders if h in owners.values() or any(bdf == gpu.bdf for *_, bdf in h.devices)]
    used: dict[Holder, float] = {}
    for holder in sharers:
        own = [pid for pid, owner in owners.items() if owner is holder]
        series = labels | _holder_labels(holder)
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
        yield "container_gpu_power_estimate_watts", labels | _holder_labels(holder), watts
