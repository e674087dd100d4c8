"""NVIDIA GPUs and their MIG instances."""

from functools import cache
from typing import TYPE_CHECKING

from devhook.errors import IMAGE, NODE, REFUSE
from devhook.families.interface import Family, Setting, Steps
from devhook.model.checks import Check
from devhook.model.grant import ACCELERATOR

if TYPE_CHECKING:
    from devhook.families.reports import Reports

VARIABLE = "NVIDIA_VISIBLE_DEVICES"
GRES = "gpu"
STEP_VARIABLE = "SLURM_STEP_GPUS"
# A job that has one of these was allocated GPUs.
SLURM_SIGNS = {STEP_VARIABLE, "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE"}
ENROOT_HOOK = "98-nvidia.sh"
# Where the GPU Operator and GKE put the driver, if it is not among the host's own files.
OTHER_ROOTS = ("/run/nvidia/driver", "/usr/local/nvidia", "/home/kubernetes/bin/nvidia")

# How an error starts that is NVML's own answer.
NVML_VERDICT = "NVML says"
WAKE_THE_DRIVER = (
    "systemctl start nvidia-persistenced, without which NVML starts slowly; dmesg | grep -i nvrm"
)
# Registration with the NVLink fabric is under way, and has not been watched for long enough to call it stuck.
FABRIC_SETTLING = "settling"

CUDA_VERSION = Check("cuda-version", IMAGE)
GPU_SET_UP = Check("gpu-set-up", NODE)
GPU_FABRIC = Check("gpu-fabric", NODE, REFUSE, drains=True)
GPUDIRECT = Check("gpudirect", NODE)


def _spell(word: str) -> str:
    # GKE names a replica "nvidia0/vgpu2", where the device plugin says "UUID::2".
    word = word.replace("/vgpu", "::")
    return word.lower() if word.lower().startswith(("gpu-", "mig-")) else word


@cache
def _steps() -> Steps:
    from devhook.families.nvidia import choice, compat, requirements, scan

    return Steps(
        read=scan.read,
        choose=choice.choose,
        withholds=choice.withholds,
        shared_needs=choice.shared_needs,
        read_image=compat.read_compat,
        files_for_image=compat.with_compat,
        checks=(choice.expected_gpus, requirements.cuda_version),
    )


def _reports() -> "Reports":
    from devhook.families.nvidia.reports import REPORTS

    return REPORTS


NVIDIA = Family(
    name="nvidia",
    noun="GPU",
    variables=(VARIABLE,),
    kinds={"gpu": "GPU", "mig": "MIG"},
    node_prefixes=("/dev/nvidia",),
    numbered_nodes={"/dev/nvidia": ""},
    steps=_steps,
    reports=_reports,
    role=ACCELERATOR,
    settings={
        "mode": Setting("auto", ("auto", "inject", "verify", "off")),
        "libraries": Setting(True),
        "driver_root": Setting("/", is_path=True),
    },
    expect=("nvidia",),
    checks=(CUDA_VERSION, GPU_SET_UP, GPU_FABRIC, GPUDIRECT),
    gres=GRES,
    job_variable="SLURM_JOB_GPUS",
    spell=_spell,
    # The third is how containerd's --gpus calls it.
    oci_hooks=("nvidia-container-runtime-hook", "nvidia-container-toolkit", "nvidia-container-cli"),
    enroot_hooks=(ENROOT_HOOK,),
)
