"""The runtime that has called the hook, and its quirks."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress

from devhook.formats.schema import TEXT, array, fits, mapping
from devhook.linux import process
from devhook.linux.files import read_attribute
from devhook.model.caller import Pinned
from devhook.oci.config import State
from devhook.oci.runtime_argv import RuntimeCall, option
from devhook.request import parse_env

# The wrapper sets it for the runtime that it becomes: it lasts one start, and no container can write it.
CHOICE_VARIABLE = "DEVHOOK_CHOICE"
VM_RUNTIMES = ("kata", "krun", "runsc")
_JOB, _MAX_NEIGHBOURS = "SLURM_JOB_ID", 64


def callers_argv() -> list[str]:
    return read_attribute(f"/proc/{os.getppid()}/cmdline").split("\0")


def _variable_of(pid: int | str, name: str) -> str:
    entries = read_attribute(f"/proc/{pid}/environ").split("\0")
    return next((entry.partition("=")[2] for entry in entries if entry.startswith(f"{name}=")), "")


def callers_variable(name: str) -> str:
    return _variable_of(os.getppid(), name)


def job_variables(containers: Mapping[str, str]) -> Mapping[str, str]:
    """Returns those of the Slurm job that has called the runtime, if one has.

    The runtime may not have them. Then the job's cgroup has podman, which does, or else Slurm has put them
    in the container's.
    """
    with suppress(OSError):
        cgroup, pids = process.device_cgroup("self"), ["self", str(os.getppid())]
        if "/step_" in cgroup:
            top = "/sys/fs/cgroup" if process.on_cgroup_v2() else "/sys/fs/cgroup/devices"
            pids += read_attribute(f"{top}{cgroup}/cgroup.procs").split()[:_MAX_NEIGHBOURS]
        for pid in pids:
            with suppress(OSError):
                if _variable_of(pid, _JOB):
                    return parse_env(read_attribute(f"/proc/{pid}/environ").split("\0"))
        if _JOB in containers and "/step_" in read_attribute("/proc/self/cgroup"):
            return containers
    return {}


def bundle_directory(state: State, state_path: str) -> str:
    directory = state.bundle
    if directory == "/" and state.under_crun:
        # crun 1.8 loses track of the bundle when a user namespace meets linux.devices.
        directory = os.path.join("/", callers_variable("PWD"), option(callers_argv(), "bundle", "b"))
    # So that a state kept beside its bundle works from anywhere.
    return os.path.join(os.path.dirname(state_path), directory)


def is_vm_runtime(state: State) -> bool:
    """Known by its name, or by passing a thread id for the pid, as Kata does."""
    is_thread = process.status(state.pid).get("Tgid", [str(state.pid)]) != [str(state.pid)]
    return is_thread or any(name in os.path.basename(callers_argv()[0]) for name in VM_RUNTIMES)


def is_for_guests(runtime: str) -> bool:
    """Says whether a runtime's or a handler's name is that of one whose containers have their own kernel."""
    return any(name in runtime for name in (*VM_RUNTIMES, "gvisor"))


def is_restoring() -> bool:
    return RuntimeCall(callers_argv()[1:]).command == "restore"


def wrappers_choice() -> Pinned | None:
    with suppress(PermissionError, ValueError):
        pinned: Pinned = json.loads(callers_variable(CHOICE_VARIABLE) or "{}")
        if fits(pinned, mapping(array(array(TEXT)))) and all(len(pair) == 2 for pair in pinned.values()):
            return pinned
    return None
