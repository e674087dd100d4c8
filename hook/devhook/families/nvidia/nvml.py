"""Questions to NVML, asked in a child process, because a sick GPU can hang its caller for good."""

from __future__ import annotations

import ctypes
import os

from devhook.errors import explain
from devhook.linux.child import run_in_child
from devhook.request import normal_bdf

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from devhook.schemas import Json

TIME_LIMIT = 10


def ask(library: str, question: Callable[[Any], list[Json]], time_limit: float = TIME_LIMIT) -> Json:
    """{"gpus": the answer}, or {"error": why there is none}."""
    if not library:
        return {"error": "the driver's libnvidia-ml is not installed"}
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
            # The bundle wraps the loader's reason in a guess of its own.
            return {"error": f"NVML does not load: {error.__cause__ or error}"}
        try:
            pynvml.nvmlInit()
            return {"gpus": question(pynvml)}
        except pynvml.NVMLError as error:
            return {"error": f"NVML says: {error}"}

    try:
        return run_in_child(session, time_limit)
    except OSError as error:
        return {"error": f"NVML failed: {explain(error)}"}


def each_gpu(nvml: Any) -> Iterator[tuple[Any, Json]]:
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            bdf = normal_bdf(nvml.nvmlDeviceGetPciInfo(handle).busId)
            uuid = nvml.nvmlDeviceGetUUID(handle)
        except nvml.NVMLError:
            continue  # One lost GPU must not take the others with it.
        mig = {"mig_mode": _in_mig_mode(nvml, handle), "migs": list(_migs(nvml, handle))}
        yield handle, {"index": index, "bdf": bdf, "uuid": uuid, **mig}


def identities(nvml: Any) -> list[Json]:
    return [gpu for _, gpu in each_gpu(nvml)]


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
