"""A container that a Slurm step's tasks share.

With --gpus-per-task, each task's cgroup has its own GPUs, and the hook runs in whichever task comes first.
The container must hold them all.
"""

import errno
from collections.abc import Mapping

from devhook.errors import Finding
from devhook.families.allocation import broken_elsewhere, confined, jobs_readings, of_another_task, readings
from devhook.families.nvidia import GRES, SLURM_SIGNS, STEP_VARIABLE
from devhook.families.nvidia.gpus import Gpu, as_devices
from devhook.host import Host
from devhook.model.checks import STEP_ALLOCATION
from devhook.model.device import Device, not_the_jobs

_BINDINGS = ("SLURMD_TRES_BIND", "SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND")


def for_whole_step(
    host: Host, gpus: list[Gpu], env: Mapping[str, str]
) -> tuple[list[Gpu], tuple[Finding, ...]]:
    """With the other tasks' GPUs as the container's own."""
    gpus = _less_other_jobs(host, gpus, env)
    denied = {gpu.bdf for gpu in gpus if gpu.nodes and gpu.nodes[0].denial == errno.EPERM}
    ours = {gpu.bdf for gpu in gpus if not gpu.foreign}
    if not ours or not (denied or any(gpu.instances for gpu in gpus)):
        return gpus, ()
    if _is_bound(env) and (
        unread := [fault for gpu in gpus if gpu.doubt and not gpu.nodes for fault in gpu.faults]
    ):
        return gpus, tuple(unread)  # Whose that one is decides what the other tasks have.
    if not (steps := _steps_gpus(host, gpus, ours, env)):
        text = "Slurm does not say which GPUs its other tasks have, so the container is planned for one task"
        remedy = "ask for GPUs with --gpus-per-node in place of --gpus-per-task"
        return gpus, (STEP_ALLOCATION.finding("the step", text, remedy),)
    return _counted([_of_another_task(gpu) if gpu.bdf in steps & denied else gpu for gpu in gpus]), ()


def _counted(gpus: list[Gpu]) -> list[Gpu]:
    ours = [gpu.bdf for gpu in gpus if not gpu.foreign]
    return [gpu._replace(number=None if gpu.foreign else ours.index(gpu.bdf)) for gpu in gpus]


def _less_other_jobs(host: Host, gpus: list[Gpu], env: Mapping[str, str]) -> list[Gpu]:
    if not any(node.fault for gpu in gpus for node in gpu.nodes):
        return gpus
    ids = env.get(STEP_VARIABLE, "")
    count = str(ids.count(",") + 1)
    if env.get("SLURM_GPUS_ON_NODE", "" if _is_bound(env) else count) != count:
        ids = ""  # They may be only the first task's.
    found = broken_elsewhere(host, as_devices(gpus), GRES, env, ids if env.keys() & SLURM_SIGNS else None)
    others = {device.bdf: not_the_jobs(device.label) for device in found}
    return (
        _counted([gpu._replace(foreign=others.get(gpu.bdf, gpu.foreign)) for gpu in gpus]) if others else gpus
    )


def _is_bound(env: Mapping[str, str]) -> bool:
    return env.get("SLURM_NTASKS") != "1" and any(env.get(name) for name in _BINDINGS)


def _steps_gpus(host: Host, gpus: list[Gpu], ours: set[str], env: Mapping[str, str]) -> set[str]:
    """Empty if they are not known. Where tasks are bound, SLURM_STEP_GPUS may have only the first task's."""
    devices = as_devices(gpus)
    # Slurm counts a divided GPU's instances.
    units = [device for device in devices if device.part_of or not device.facts.instances]
    is_bound = _is_bound(env)
    if is_bound and len(ours) > 1 and len(units) == len(devices):
        units = confined(host, units, GRES, env)
        ours = ours.intersection(device.bdf for device in units) or ours
    own_count = sum(not device.foreign for device in units)

    def with_ours(found: list[set[Device]], count: int) -> set[str]:
        """Where Slurm's ids can be read in two ways, both: a GPU too many opens in no task."""
        bdfs = ({device.bdf for device in reading} for reading in found if len(reading) >= count)
        return {bdf for reading in bdfs if ours <= reading for bdf in reading}

    def listed(count: int) -> set[str]:
        return with_ours(readings(host, devices, GRES, env.get(STEP_VARIABLE, ""), env), count)

    written = env.get("SLURM_GPUS_ON_NODE", "")
    if not (written.isdecimal() and len(written) < 5):
        return listed(0) or (set() if is_bound and own_count < len(units) else ours)
    if (count := int(written)) <= own_count:
        return ours
    if any(gpu.instances for gpu in gpus):
        return set()
    if count == len(units):
        return {device.bdf for device in units}
    # Only a part of a node needs a question to the controller.
    return listed(count) or with_ours(jobs_readings(host, devices, GRES, env), count)


def _of_another_task(gpu: Gpu) -> Gpu:
    return gpu._replace(foreign=None, nodes=of_another_task(gpu.nodes))
