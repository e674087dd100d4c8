"""Whether the GPUs have joined the NVLink fabric, without which CUDA fails with error 802."""

import os
import re
import time
from collections.abc import Iterator

from devhook.families.nvidia import FABRIC_SETTLING, GPU_FABRIC
from devhook.families.nvidia.support import NVSWITCHES
from devhook.host import Host
from devhook.linux.process import start_time
from devhook.model import Json
from devhook.model.checks import UNREADABLE
from devhook.model.device import Device
from devhook.model.health import Note

# The kernel keeps 15 characters of a program's name.
_MANAGER = "nv-fabricmanage"
_MANAGERS_CONFIG = "/usr/share/nvidia/nvswitch/fabricmanager.cfg"
_MANAGERS_START_SECONDS = 600
_START_IT = "systemctl start nvidia-fabricmanager; its version must be the driver's"


def registration(host: Host, gpus: list[Device], nvml: Json) -> Iterator[Note]:
    states = {answer["bdf"]: answer.get("fabric") for answer in nvml.get("gpus", ())}
    switches = len(host.entries(NVSWITCHES))
    manager = host.ask("fabric_manager", _find_manager) if switches else {}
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
            yield Note(gpu.bdf, UNREADABLE, text, "ask again; journalctl -u nvidia-fabricmanager")
        else:
            state = "not complete" if state == FABRIC_SETTLING else state
            text = f"its registration with the NVLink fabric is {state}, so CUDA fails with error 802"
            yield Note(gpu.bdf, GPU_FABRIC, text, _START_IT)
    # Before Hopper, NVML does not tell.
    if gpus and is_running is False and not any(states.values()):
        text = f"no fabric manager runs the {switches} NVSwitches, so CUDA fails with error 802"
        yield Note("", GPU_FABRIC, text, _START_IT)


def _find_manager() -> Json:
    host = Host()
    try:
        pids = ("1", *filter(str.isdecimal, host.entries("/proc")))
        managers = [pid for pid in pids if host.read(f"/proc/{pid}/comm") == _MANAGER]
        if not host.read("/proc/1/comm"):
            return {}
    except PermissionError:
        return {}
    now, tick = time.clock_gettime(time.CLOCK_BOOTTIME), os.sysconf("SC_CLK_TCK")
    is_starting = any(now - start_time(pid) / tick < _MANAGERS_START_SECONDS for pid in managers)
    return {"running": bool(managers), "starting": is_starting}
