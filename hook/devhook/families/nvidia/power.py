"""Each container's estimated share of a GPU's power. NVML measures power only for the whole device."""

from __future__ import annotations

import json
import time
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from devhook.files import write_atomically
from devhook.linux import process
from devhook.nvml import each_gpu
from devhook.records import FORMAT, own_directory
from devhook.records.stores import read_records
from devhook.schemas.stored import IDLE

if TYPE_CHECKING:
    from devhook.schemas import Json

Owner = TypeVar("Owner", bound=Hashable)
# Power is a reading of this moment, so only recent samples say who drew it.
WINDOW_SECONDS = 5


@dataclass(frozen=True)
class Split(Generic[Owner]):
    idle: float
    shares: dict[Owner, float]
    unattributed: float


def split_power(watts: float, idle: float, use: Mapping[Owner, float], others_use: float) -> Split[Owner]:
    """Share what is above idle by utilisation. The parts add up to `watts`."""
    idle = min(idle, watts)
    total = sum(use.values()) + others_use
    shares = {owner: (watts - idle) * (part / total) if total else 0.0 for owner, part in use.items()}
    return Split(idle, shares, (watts - idle) * (others_use / total if total else 1))


def readings(nvml: Any) -> list[Json]:
    """Each GPU's power, and its processes' use and memory. What NVML will not give is None."""

    def maybe(function: Any, *arguments: object) -> Any:
        with suppress(nvml.NVMLError):
            return function(*arguments)
        return None

    gpus = []
    for handle, gpu in each_gpu(nvml):
        listings = (nvml.nvmlDeviceGetComputeRunningProcesses, nvml.nvmlDeviceGetGraphicsRunningProcesses)
        compute, graphics = (maybe(listing, handle) for listing in listings)
        memory = None if compute is None else {p.pid: p.usedGpuMemory for p in (*(graphics or ()), *compute)}
        use, reason = None, "mig"
        if not gpu["mig_mode"]:
            use, reason = _utilisation(nvml, handle)
        milliwatts = maybe(nvml.nvmlDeviceGetPowerUsage, handle)
        gpus.append({**gpu, "milliwatts": milliwatts, "memory": memory, "use": use, "no_samples": reason})
    return gpus


def _utilisation(nvml: Any, handle: Any) -> tuple[dict[int, int] | None, str]:
    try:
        samples = nvml.nvmlDeviceGetProcessUtilization(handle, int((time.time() - WINDOW_SECONDS) * 1e6))
    except nvml.NVMLError as error:
        # NOT_FOUND is an answer: no process has been active.
        return ({}, "") if error.value == nvml.NVML_ERROR_NOT_FOUND else (None, "no_samples")
    return {
        s.pid: s.smUtil for s in sorted(samples, key=lambda s: s.timeStamp) if s.pid and s.smUtil <= 100
    }, ""


def learn_idle(gpus: list[Json]) -> dict[str, int]:
    """The lowest milliwatts that each GPU has drawn with no process on it, kept between runs."""
    known: dict[str, int] = {}
    for record in read_records(process.real_uid(), "idle", IDLE):
        known |= record["milliwatts"]
    lowest = dict(known)
    for gpu in gpus:
        drawn: int = gpu["milliwatts"] or 0
        if drawn and gpu["memory"] == {} and not gpu["use"]:
            lowest[gpu["uuid"]] = min(drawn, known.get(gpu["uuid"], drawn))
    if lowest != known:
        with suppress(OSError):
            text = json.dumps({"format": FORMAT, "milliwatts": lowest})
            write_atomically(f"{own_directory('idle')}/power.json", text, 0o600)
    return lowest
