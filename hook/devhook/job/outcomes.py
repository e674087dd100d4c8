"""What a trial's result means: whose fault it is, and what to try."""

from devhook.errors import IMAGE, NODE, REQUEST, shorten
from devhook.job import GPUDIRECT, NOT_TESTED, TEST_FAILED
from devhook.job.trials import Item
from devhook.model.caller import BY_VARIABLE, Advice
from devhook.model.checks import BROKEN, Finding
from devhook.probe import CUDA, FABRIC, FAILED, HIP, PLUGIN, START, VERBS, Result

_ON_THE_HOST = "run `devhook test` on the host; dmesg"
_SANDBOX = "see whether a seccomp profile or SELinux stands in the way; dmesg"
# By way and step, where "" stands for every way. The route's own advice goes in the braces.
_CAUSES = {
    ("", START): (IMAGE, "look at what the image preloads, and at the seccomp profile"),
    (VERBS, "load"): (IMAGE, "add rdma-core's libraries to the image"),
    (VERBS, "list"): (
        IMAGE,
        "add the adapter's provider to the image, from an rdma-core that fits the kernel",
    ),
    (FABRIC, "load"): (IMAGE, "add libfabric to the image, with all that it links"),
    (FABRIC, "list"): (IMAGE, "use a libfabric that has this provider; FI_LOG_LEVEL=warn says more"),
    ("", "open"): (REQUEST, _SANDBOX),
    ("", "register"): (REQUEST, "{advice.memlock}"),
    ("", "port"): (NODE, "check its cable, its switch and the subnet manager"),
    ("", "address"): (REQUEST, "name no GID index, or one that `ibv_devinfo -v` lists; {advice.network}"),
    (VERBS, "connect"): (REQUEST, "{advice.memlock}; for RoCE, {advice.network}"),
    (CUDA, "load"): (
        IMAGE,
        "have `compute` in NVIDIA_DRIVER_CAPABILITIES, and no libcuda of the image's own",
    ),
    (CUDA, "initialise"): (NODE, f"run nvidia-smi on the host; {_SANDBOX}"),
    (CUDA, "list"): (REQUEST, "check CUDA_VISIBLE_DEVICES; run nvidia-smi on the host"),
    (HIP, "load"): (IMAGE, "add ROCm's HIP runtime to the image, with all that it links"),
    (HIP, "initialise"): (IMAGE, f"use a ROCm that knows this GPU; {_SANDBOX}"),
    (HIP, "list"): (REQUEST, "check HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES"),
    ("", "context"): (NODE, "see whether another process holds the GPU; dmesg"),
    ("", "allocate"): (NODE, "see whether another process has the GPU's memory; dmesg"),
    ("", "gpudirect"): (NODE, "modprobe nvidia_peermem, or use a driver and an rdma-core that have dma-buf"),
    (PLUGIN, "load"): (
        IMAGE,
        "add the plugin to the image with all that it links, or correct NCCL_NET_PLUGIN",
    ),
}


def finding_of(item: Item, result: Result, advice: Advice) -> Finding:
    """For a result that is not a pass."""
    step = "".join(result.steps[-1:])
    if result.outcome != FAILED:
        where = f" from the step `{step}` on" * (step not in ("", START))
        return item.device.finding(NOT_TESTED, f"it was not tested{where}: {result.text}", item.remedy)
    assert item.trial
    fault, remedy = _CAUSES.get((item.trial.way, step)) or _CAUSES.get(("", step), (NODE, _ON_THE_HOST))
    check = GPUDIRECT._replace(effect=BROKEN) if step == "gpudirect" else TEST_FAILED.blaming(fault)
    text = f"failed its test at the step `{step}`: {result.text}"
    cause = shorten(f"{item.device.name} {text}", 200)
    # Whoever asks for the test asks for its verdict, however the device came.
    return item.device.finding(check, f"it {text}", remedy.format(advice=advice), cause)._replace(
        origin=BY_VARIABLE
    )
