"""A container that a Slurm step's tasks share.

With --gpus-per-task, each task's cgroup has its own GPUs, and the hook runs in whichever task comes first.
The container must hold them all.
"""

import errno
from collections.abc import Mapping

from devhook.errors import Finding
from devhook.families.allocation import allocated, ask_controller
from devhook.families.nvidia import STEP_VARIABLE
from devhook.families.nvidia.gpus import Gpu, as_devices
from devhook.host import Host
from devhook.model.checks import STEP_ALLOCATION

_BINDINGS = ("SLURMD_TRES_BIND", "SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND")


def for_whole_step(
    host: Host, gpus: list[Gpu], env: Mapping[str, str]
) -> tuple[list[Gpu], tuple[Finding, ...]]:
    """With the other tasks' GPUs as the container's own."""
    denied = {gpu.bdf for gpu in gpus if gpu.nodes and gpu.nodes[0].denial == errno.EPERM}
    ours = {gpu.bdf for gpu in gpus if not gpu.foreign}
    if not (ours and denied):
        return gpus, ()
    if not (steps := _steps_gpus(host, gpus, ours, env)):
        text = "Slurm does not say which GPUs its other tasks have, so the container is planned for one task"
        remedy = "ask for GPUs with --gpus-per-node in place of --gpus-per-task"
        return gpus, (STEP_ALLOCATION.finding("the step", text, remedy),)
    shared = [_of_another_task(gpu) if gpu.bdf in steps & denied else gpu for gpu in gpus]
    counted = [gpu.bdf for gpu in shared if not gpu.foreign]
    return [gpu if gpu.foreign else gpu._replace(number=counted.index(gpu.bdf)) for gpu in shared], ()


def _steps_gpus(host: Host, gpus: list[Gpu], ours: set[str], env: Mapping[str, str]) -> set[str]:
    """Empty if they are not known. Where tasks are bound, SLURM_STEP_GPUS may have only the first task's."""
    devices = as_devices(gpus)

    def with_ours(ids: str) -> set[str]:
        bdfs = {device.bdf for device in allocated(devices, ids) or ()}
        return bdfs if ours <= bdfs else set()

    listed, written = with_ours(env.get(STEP_VARIABLE, "")), env.get("SLURM_GPUS_ON_NODE", "")
    if not (written.isdecimal() and len(written) < 5):
        is_bound = env.get("SLURM_NTASKS") != "1" and any(env.get(name) for name in _BINDINGS)
        return listed or (set() if is_bound else ours)
    if (count := int(written)) <= len(ours):
        return ours
    if count == len(listed):
        return listed
    if any(gpu.instances for gpu in gpus):
        return set()
    if count == len(gpus):
        return {gpu.bdf for gpu in gpus}
    # Only a part of a node needs a question to the controller. Its answer has the job's other steps too.
    groups = host.ask("slurm_job", lambda: ask_controller(env, "gpu")).get("groups", ())
    return {bdf for ids in groups if len(found := with_ours(ids)) >= count for bdf in found}


def _of_another_task(gpu: Gpu) -> Gpu:
    return gpu._replace(
        foreign=None, nodes=tuple(node._replace(denial=0, of_another_task=True) for node in gpu.nodes)
    )
