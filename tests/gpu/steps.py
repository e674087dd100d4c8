"""What is tried on the GPU. Each step returns what it saw."""

from .outcomes import require
from .power import power
from .rig import devhook, python

NOBODY = 65534
ABSENT_GPU = "GPU-00000000-0000-0000-0000-000000000000"
# A first compilation is slow, and so is reading PyTorch from a cold disk.
TORCH_SECONDS = 240


def nvidia_smi(rig, uid=0):
    shown = rig.output(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], rig.gpu, uid)
    require(shown.split() == [rig.gpu], f"it should show only {rig.gpu}\n{shown}")
    return "it shows the GPU that was asked for, and no other"


def kernel(rig):
    return rig.output(python("kernel", "cubin"), rig.gpu)


def ptx_jit(rig):
    return rig.output(python("kernel", "ptx"), rig.gpu)


def non_root(rig):
    nvidia_smi(rig, NOBODY)
    return rig.output(python("kernel", "ptx"), rig.gpu, NOBODY)


def refusal(rig):
    with rig.start(["echo", "started"], f"{rig.gpu},{ABSENT_GPU}") as container:
        status = container.wait(60)
    require(status != 0 and not container.read("stdout"), "it started with one of its two GPUs")
    reason = container.read("stderr")
    is_named = "devhook: refusing" in reason and ABSENT_GPU.lower() in reason.lower()
    require(is_named, f"it failed for another reason\n{reason}")
    return "a container that also asks for an absent GPU does not start, and is told why"


def health(rig):
    """A GPU that runs kernels is healthy, so any finding here is a false one."""
    devices = [each for each in devhook("list")["devices"] if each.get("uuid") == rig.gpu]
    findings = [finding["problem"] for each in devices for finding in (*each["faults"], *each["warnings"])]
    require(devices and not findings, f"the monitor's look should find nothing\n{findings}")
    answer = devhook("snapshot")["nvml"]
    require(answer.get("gpus"), f"NVML should answer\n{answer}")
    return f"no finding, and NVML tells {', '.join(sorted(answer['gpus'][0]))}"


def test(rig):
    """At a container's start, and then as a command on the host."""
    with rig.start(["true"], ",".join(rig.gpus), NOBODY, tested=True) as container:
        status = container.wait(180)
    require(status == 0 and "[not-tested]" not in container.read("stderr"), container.said())
    rows = devhook("test")["devices"]
    ran = [row for row in rows if "kernel" in row["passed"] and row["outcome"] == "passed"]
    require(len(ran) == len(rig.gpus), f"`devhook test` should run a kernel on each GPU\n{rows}")
    return f"each GPU passes: {', '.join(ran[0]['passed'])}"


def torch_compile(rig):
    return rig.output(python("pytorch", "compile"), rig.gpu, seconds=TORCH_SECONDS)


def nccl(rig):
    return rig.output(python("pytorch", "nccl"), ",".join(rig.gpus[:2]), seconds=TORCH_SECONDS)


STEPS = {
    "nvidia-smi": nvidia_smi,
    "kernel": kernel,
    "ptx-jit": ptx_jit,
    "non-root": non_root,
    "refusal": refusal,
    "health": health,
    "test": test,
    "power": power,
    "torch-compile": torch_compile,
    "nccl": nccl,
}
