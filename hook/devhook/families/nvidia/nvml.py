"""Questions to NVML, asked in a child process, because a sick GPU can hang its caller for good."""

import ctypes
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from devhook.errors import explain
from devhook.families.nvidia import FABRIC_SETTLING, NVML_FAILURE, NVML_VERDICT
from devhook.families.nvidia.queries import condition
from devhook.linux.child import run_in_child
from devhook.model import Json
from devhook.model.selection import normal_bdf

# Power is a reading of this moment, so only recent samples say who drew it.
WINDOW_SECONDS = 5
# The second is well inside the 10 s after which Prometheus gives up on the whole scrape. The third allows
# for a driver that is not kept awake.
TIME_LIMIT, SCRAPE_TIME_LIMIT, MONITORS_TIME_LIMIT = 10, 5, 40
_FABRIC_SECONDS = 6


def ask(library: str, question: Callable[[Any], list[Json]], time_limit: float = TIME_LIMIT) -> Json:
    """{"gpus": the answer}, or {"error": why there is none}."""
    import pynvml

    def session() -> Json:
        # A child that hangs must not hold the runtime's pipes open.
        null = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1, 2):
            os.dup2(null, fd)
        # The binding loads by SONAME, which finds this copy whatever the library path says.
        try:
            ctypes.CDLL(library)
        except OSError as error:
            # The packaged build wraps the loader's reason in a guess of its own.
            return {"error": f"NVML does not load: {error.__cause__ or error}"}
        try:
            pynvml.nvmlInit()
            return {"gpus": question(pynvml)}
        except pynvml.NVMLError as error:
            return {"error": f"{NVML_VERDICT}: {error}"}

    try:
        return run_in_child(session, time_limit)
    except OSError as error:
        return {"error": f"{NVML_FAILURE}: {explain(error)}"}


def each_gpu(nvml: Any) -> Iterator[tuple[Any, Json]]:
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            bdf = normal_bdf(nvml.nvmlDeviceGetPciInfo(handle).busId)
            uuid = nvml.nvmlDeviceGetUUID(handle)
        except nvml.NVMLError:
            continue  # One lost GPU must not take the others with it.
        mig = {"mig_mode": _in_mig_mode(nvml, handle), "migs": list(_migs(nvml, handle))}
        yield handle, {"index": index, "bdf": bdf, "uuid": uuid, "fabric": _fabric(nvml, handle), **mig}


def identities(nvml: Any) -> list[Json]:
    return [gpu for _, gpu in each_gpu(nvml)]


def conditions(time_limit: float) -> Callable[[Any], list[Json]]:
    """Each start of NVML can begin the fabric's registration anew, so one session waits for it to end."""
    last_chance = time.monotonic() + time_limit - 1.5

    def question(nvml: Any) -> list[Json]:
        gpus, long_enough = list(each_gpu(nvml)), time.monotonic() + _FABRIC_SECONDS
        while waiting := [(handle, gpu) for handle, gpu in gpus if gpu["fabric"] == FABRIC_SETTLING]:
            if time.monotonic() > last_chance:
                break
            time.sleep(0.1)
            for handle, gpu in waiting:
                gpu["fabric"] = _fabric(nvml, handle, is_stuck=time.monotonic() > long_enough)
        return [gpu | condition(nvml, handle) for handle, gpu in gpus]

    return question


class _FabricInfo(ctypes.Structure):
    """As in nvml.h. The binding's own has 80 bytes for the UUID, and so misreads all that follows."""

    _fields_ = (
        ("cluster_uuid", ctypes.c_ubyte * 16),
        ("status", ctypes.c_uint),
        ("clique", ctypes.c_uint),
        ("state", ctypes.c_ubyte),
    )


def _fabric(nvml: Any, gpu: Any, is_stuck: bool = False) -> str:
    """How far its registration with the NVLink fabric has come. Empty before Hopper, and with no fabric."""
    info = _FabricInfo()
    try:
        nvml.nvmlDeviceGetGpuFabricInfo(gpu, ctypes.byref(info))
    except (nvml.NVMLError, TypeError):  # The second is an older binding's.
        return ""
    if info.state == nvml.NVML_GPU_FABRIC_STATE_COMPLETED:
        return "failed" if info.status else "ready"
    states = {
        nvml.NVML_GPU_FABRIC_STATE_NOT_STARTED: "not started",
        nvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS: "in progress",
    }
    return FABRIC_SETTLING if info.state in states and not is_stuck else states.get(info.state, "")


def _in_mig_mode(nvml: Any, gpu: Any) -> bool:
    try:
        current, _pending = nvml.nvmlDeviceGetMigMode(gpu)
    except nvml.NVMLError:
        return False  # It has no such mode.
    return bool(current)


def _migs(nvml: Any, gpu: Any) -> Iterator[Json]:
    try:
        slots = nvml.nvmlDeviceGetMaxMigDeviceCount(gpu)
    except nvml.NVMLError:
        return
    for index in range(slots):
        try:
            handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, index)
        except nvml.NVMLError:
            continue  # An empty slot.
        yield {
            "index": index,
            "uuid": nvml.nvmlDeviceGetUUID(handle),
            "gi": nvml.nvmlDeviceGetGpuInstanceId(handle),
            "ci": nvml.nvmlDeviceGetComputeInstanceId(handle),
        }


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
        gpu |= condition(nvml, handle)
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
