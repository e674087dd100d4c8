"""All that devhook knows of Slurm: what a job was allocated, how to tell it things, and draining."""

from collections.abc import Mapping

MEMLOCK_LINE, SLURMD_MEMLOCK_LINE = "PropagateResourceLimitsExcept=MEMLOCK", "LimitMEMLOCK=infinity"
_LABELS = {
    "slurm_job": "SLURM_JOB_ID",
    "slurm_step": "SLURM_STEP_ID",
    "slurm_array_job": "SLURM_ARRAY_JOB_ID",
    "slurm_array_task": "SLURM_ARRAY_TASK_ID",
    "node": "SLURMD_NODENAME",
}


def labels_of(env: Mapping[str, str]) -> dict[str, str]:
    """Returns what records say of the job that has these variables."""
    return {label: env[name] for label, name in _LABELS.items() if env.get(name)}
