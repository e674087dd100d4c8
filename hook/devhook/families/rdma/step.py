"""A container that a Slurm step's tasks share, where each task's cgroup has only the adapters near it."""

from collections.abc import Mapping

from devhook.families.allocation import (
    as_other_jobs,
    as_the_steps,
    bound_to_tasks,
    broken_elsewhere,
    unknown_step,
)
from devhook.families.rdma import GRES
from devhook.families.rdma.adapter import adapter_of
from devhook.host import Host
from devhook.model.grant import Scan


def for_whole_step(host: Host, scan: Scan, env: Mapping[str, str]) -> Scan:
    """With the other tasks' adapters as the container's own."""
    others = broken_elsewhere(host, scan.devices, GRES, env, "")
    scan = scan._replace(devices=as_other_jobs(scan.devices, others))
    present = [d for d in scan.devices if d.nodes and not adapter_of(d).elsewhere and d not in others]
    if (steps := bound_to_tasks(host, scan.devices, present, GRES, env)) is None:
        return scan._replace(facts=scan.facts._replace(about_step=(unknown_step("adapters"),)))
    return scan._replace(
        devices=as_the_steps(scan.devices, steps),
        facts=scan.facts._replace(bound_to_tasks=frozenset(device.name for device in steps)),
    )
