"""A container that a Slurm step's tasks share.

With --gpus-per-task, each task's cgroup has its own GPUs, and the hook runs in whichever task comes first.
The container must hold them all.
"""

import errno

from devhook.errors import Finding
from devhook.families.allocation import allocated
from devhook.families.nvidia import STEP_VARIABLE
from devhook.families.nvidia.gpus import Gpu, as_devices
from devhook.model.checks import STEP_ALLOCATION
from devhook.model.grant import Terms

_BINDINGS = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_PER_TASK", "SLURM_TRES_BIND")


def for_whole_step(gpus: list[Gpu], terms: Terms) -> tuple[list[Gpu], tuple[Finding, ...]]:
    """With the other tasks' GPUs as the container's own."""
    denied = {gpu.bdf for gpu in gpus if gpu.nodes and gpu.nodes[0].denial == errno.EPERM}
    ids = terms.env.get(STEP_VARIABLE, "")
    if not denied and not any(gpu.instances for gpu in gpus):
        return gpus, ()
    steps = {device.bdf for device in allocated(as_devices(gpus), ids) or ()}
    ours = {gpu.bdf for gpu in gpus if not gpu.foreign}
    if not (ours and ours <= steps):
        return gpus, _unknown(terms)
    shared = [_of_another_task(gpu) if gpu.bdf in steps & denied else gpu for gpu in gpus]
    counted = [gpu.bdf for gpu in shared if not gpu.foreign]
    return [gpu if gpu.foreign else gpu._replace(number=counted.index(gpu.bdf)) for gpu in shared], ()


def _of_another_task(gpu: Gpu) -> Gpu:
    return gpu._replace(
        foreign=None, nodes=tuple(node._replace(denial=0, of_another_task=True) for node in gpu.nodes)
    )


def _unknown(terms: Terms) -> tuple[Finding, ...]:
    env = terms.env
    is_bound = any(env.get(name) and ("TRES" not in name or "gpu" in env[name]) for name in _BINDINGS)
    if not is_bound or env.get("SLURM_NTASKS") == "1":
        return ()
    text = f"{STEP_VARIABLE} does not say which GPUs its other tasks have, so it is planned for one task's"
    return (
        STEP_ALLOCATION.finding(
            "the step", text, "ask for GPUs with --gpus-per-node in place of --gpus-per-task"
        ),
    )
