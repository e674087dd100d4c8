"""The power estimate, for two containers that load one GPU unequally."""

import math
import os
import time

from .outcomes import Failed, Skipped, require
from .rig import devhook, python

SHARE = "container_gpu_power_estimate_watts"
IDLE = "gpu_idle_power_estimate_watts"
UNATTRIBUTED = "gpu_unattributed_power_estimate_watts"
# The reasons that are the GPU's own, and no fault of devhook's.
LIMITS = {"mig", "vgpu", "no_samples", "no_power_reading"}
# The kernel gives its first pid namespace this number.
HOSTS_PID_NAMESPACE = 0xEFFFFFFC


def scrapes(gpu, seconds):
    """The GPU's values again and again, each by its name and its container or reason."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        values = {}
        for metric in devhook("metrics")["metrics"]:
            labels = metric["labels"]
            if labels.get("UUID") == gpu:
                subject = labels.get("container_id") or labels.get("reason")
                values[metric["name"].removeprefix("devhook_"), subject] = metric["value"]
        for reason in LIMITS:
            if ("gpu_estimate_unavailable", reason) in values:
                raise Skipped(f"NVML allows no estimate for this GPU: {reason}")
        yield values
        time.sleep(0.5)


def wait_for_idle(gpu):
    for values in scrapes(gpu, 15):
        if (IDLE, None) in values:
            return
    if ("gpu_estimate_unavailable", "idle_unknown") in values:
        raise Skipped("something else is using the GPU, so its idle power is unknown")
    raise Failed(f"there is no estimate\n{values}")


def power(rig):
    wait_for_idle(rig.gpu)
    with (
        rig.start(python("kernel", "load", "1"), rig.gpu, name="heavy") as heavy,
        rig.start(python("kernel", "load", "0.15"), rig.gpu, name="light") as light,
    ):
        streak, attributed = 0, False
        for values in scrapes(rig.gpu, 40):
            for container in (heavy, light):
                require(container.process.poll() is None, f"a load has ended\n{container.said()}")
            more, less = (values.get((SHARE, each.name), 0) for each in (heavy, light))
            attributed |= more + less > 0
            # NVML's samples are noisy, and one could be right by chance.
            streak = streak + 1 if more > 1.5 * less > 0 else 0
            if streak == 3:
                return summary(values, more, less)
    if not attributed and os.stat("/proc/self/ns/pid").st_ino != HOSTS_PID_NAMESPACE:
        raise Skipped("this is not the host's pid namespace, and no process that NVML names is a container's")
    raise Failed(f"the heavy load should draw clearly more than the light one, and both something\n{values}")


def summary(values, more, less):
    measured, idle, rest = (values[name, None] for name in ("gpu_power_watts", IDLE, UNATTRIBUTED))
    text = f"{measured:.0f} W is {more:.0f} heavy, {less:.0f} light, {idle:.0f} idle, {rest:.0f} unattributed"
    require(math.isclose(more + less + idle + rest, measured), f"the parts do not add up: {text}")
    return text
