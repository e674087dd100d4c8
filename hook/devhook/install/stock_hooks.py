"""enroot's own hooks: the one that gives GPUs, and the one that `devhook install` turns off."""

import os
from collections.abc import Mapping

from devhook.families import all_checks
from devhook.linux.child import find_program
from devhook.linux.files import read_attribute
from devhook.model.caller import Caller
from devhook.request import Request

NOTE = "#!/bin/sh\n# Turned off by `devhook install enroot`. `devhook uninstall enroot` puts it back.\n"
RIVAL, _GPU_HOOK = "99-mellanox.sh", "98-nvidia.sh"


def is_active_hook(path: str) -> bool:
    return os.access(path, os.X_OK) and "devhook install" not in read_attribute(path)


def broken_gpu_hook(directory: str) -> tuple[str, str] | None:
    """Returns what is wrong and the remedy, if enroot's hook for GPUs lacks the program that it runs."""
    hook, program = f"{directory}/{_GPU_HOOK}", "nvidia-container-cli"
    if not (is_active_hook(hook) and os.path.isdir("/proc/driver/nvidia")) or find_program(program):
        return None
    text = f"{hook} fails every job that asks for a GPU, since {program} is not installed"
    return text, f"install libnvidia-container-tools, or let devhook give GPUs: chmod a-x {hook}"


def as_they_read(env: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables with the meaning that enroot's NVIDIA hook gives them, and OCI hooks do not."""
    return {
        **env,
        "NVIDIA_DRIVER_CAPABILITIES": env.get("NVIDIA_DRIVER_CAPABILITIES") or "utility",
        "NVIDIA_DISABLE_REQUIRE": "1" if env.get("NVIDIA_DISABLE_REQUIRE") else "",
    }


def with_active_ones(caller: Caller, request: Request) -> Caller:
    """Returns the caller with what the stock hooks do in this start."""
    directories = os.environ.get("ENROOT_SYSCONF_PATH", "/etc/enroot"), os.environ.get("ENROOT_CONFIG_PATH")

    def is_active(hook: str) -> bool:
        return any(is_active_hook(f"{directory}/hooks.d/{hook}") for directory in directories if directory)

    if "MELLANOX_VISIBLE_DEVICES" in request.selections and is_active(RIVAL):
        (check,) = (check for check in all_checks() if check.id == "rdma-set-up")
        text = "it is still active: it takes only indices, and can add another adapter's nodes"
        caller = caller._replace(
            findings=(check.finding(f"enroot's {RIVAL}", text, "devhook install enroot"),)
        )
    return caller._replace(stock_hooks=frozenset(["nvidia"] * is_active(_GPU_HOOK)))
