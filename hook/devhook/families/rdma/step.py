"""A container that a Slurm step's tasks share, where each task's cgroup has only the adapters near it."""

import errno
from collections.abc import Mapping

from devhook.errors import Finding
from devhook.families.allocation import jobs_readings, of_another_task
from devhook.families.gres import read_resource
from devhook.families.rdma import GRES
from devhook.families.rdma.adapter import adapter_of
from devhook.host import Host
from devhook.model.checks import STEP_ALLOCATION
from devhook.model.device import Device
from devhook.model.grant import Scan


def for_whole_step(host: Host, scan: Scan, env: Mapping[str, str]) -> Scan:
    """With the other tasks' adapters as the container's own."""
    present = [device for device in scan.devices if device.nodes and not adapter_of(device).elsewhere]
    denied = {device for device in present if device.nodes[0].denial == errno.EPERM}
    ours = set(present) - denied
    if not (denied and ours and _may_be_bound(host, env)):
        return scan
    if not (found := jobs_readings(host, scan.devices, GRES, env)):
        return scan._replace(facts=scan.facts._replace(about_step=(_unknown(),)))
    # With none of the job's adapters in this task, Slurm has withheld them from every task.
    steps = {device for reading in found if reading & ours for device in reading}
    if not (others := steps & denied):
        return scan
    return scan._replace(
        devices=tuple(_shared(device) if device in others else device for device in scan.devices),
        facts=scan.facts._replace(bound_to_tasks=frozenset(device.name for device in steps)),
    )


def _may_be_bound(host: Host, env: Mapping[str, str]) -> bool:
    """--accel-bind=n leaves no variable, but parts the adapters only where gres.conf gives their cores."""
    if env.get("SLURM_STEP_NUM_TASKS") == "1":
        return False
    try:
        return GRES in env.get("SLURMD_TRES_BIND", "") or read_resource(host, GRES, env).has_cores
    except OSError:
        return True


def _shared(device: Device) -> Device:
    return device._replace(foreign=None, nodes=of_another_task(device.nodes))


def _unknown() -> Finding:
    text = "Slurm does not say which adapters its other tasks have, so the container is planned for one task"
    return STEP_ALLOCATION.finding("the step", text, "bind no adapters to tasks, or give the step them all")
