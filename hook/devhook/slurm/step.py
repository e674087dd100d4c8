"""A container in a Slurm job, which has only some of the node's devices.

Each task's cgroup may have its own, too. Where tasks share a container, the hook runs in whichever comes
first, and the container must hold them all.
"""

import errno
import re
from collections.abc import Collection, Mapping

from devhook.errors import NODE
from devhook.families.interface import Family
from devhook.host import Host
from devhook.model.caller import FOR_ADMIN, NOBODY
from devhook.model.checks import STEP_ALLOCATION, Finding
from devhook.model.device import Device, not_the_jobs
from devhook.model.grant import ACCELERATOR, NETWORK_ROLES, Choice, Scan, Terms
from devhook.plan.target import Scheduler, Target
from devhook.slurm import MEMLOCK_LINE, SLURMD_MEMLOCK_LINE, denied_nodes
from devhook.slurm.allocation import (
    GPUS,
    NICS,
    broken_elsewhere,
    confined,
    jobs_readings,
    readings,
    resource_of,
)

_GPU_BINDINGS = ("SLURMD_TRES_BIND", "SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND")
_STEP_GPUS, _GPUS_ON_NODE = "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE"
# A job that has one of these was allocated GPUs.
_GPU_SIGNS = (_STEP_GPUS, "SLURM_JOB_GPUS", _GPUS_ON_NODE)
# A GPU's, alone or with that of one of its instances.
_INDEX = re.compile(r"([0-9]{1,9})(:[0-9]+)?")

Devices = tuple[Device, ...]


def in_step(target: Target, env: Mapping[str, str], is_shared: bool) -> Target:
    """Returns the target as a step with these variables has it."""
    advice = target.caller.advice._replace(
        memlock=_memlock_remedy(target),
        # A job's user, cgroup and limits are not its author's to choose.
        fault=NODE,
        for_admin=FOR_ADMIN,
    )
    if env.get("SLURM_STEP_NICS") and env.get("SLURMD_TRES_BIND"):
        # Slurm 22.05 withholds adapters from tasks that it binds to GPUs.
        remedy = "ask for GPUs with --gpus-per-node; or, on Slurm 22.05 alone, add --accel-bind=n to srun"
        advice = advice._replace(allocate=remedy)
    return target._replace(scheduler=(SharedStep if is_shared else Task)(env)).told(
        allocated=frozenset([ACCELERATOR] * any(sign in env for sign in _GPU_SIGNS)),
        per_task=frozenset(
            [ACCELERATOR] * _binds_gpus(env) + [*NETWORK_ROLES] * _has_nics(env) if is_shared else ()
        ),
        advice=advice,
        node_count=int(nodes) if (nodes := env.get("SLURM_JOB_NUM_NODES", "")[:9]).isdecimal() else 0,
    )


def _binds_gpus(env: Mapping[str, str]) -> bool:
    return env.get("SLURM_NTASKS") != "1" and any(map(env.get, _GPU_BINDINGS))


def _has_nics(env: Mapping[str, str]) -> bool:
    return "SLURM_STEP_NICS" in env or "SLURM_JOB_NICS" in env or NICS in env.get("SLURMD_TRES_BIND", "")


def _memlock_remedy(target: Target) -> str:
    if target.spec.sets_memlock:
        return "set no lower one for the container, by --ulimit or in its config.json"
    return f"{MEMLOCK_LINE} in slurm.conf, and {SLURMD_MEMLOCK_LINE} for slurmd"


class Task(Scheduler):
    """For a container of one task's own. Its cgroup tells whose a device is, unless the node is broken."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self.env = env

    def share(self, host: Host, family: Family, terms: Terms, scan: Scan) -> Scan:
        if family.role in NETWORK_ROLES:
            # Slurm lists no adapters for tasks that it binds to anything.
            may_have = _has_nics(self.env) or self.env.get("SLURMD_TRES_BIND")
            others = broken_elsewhere(host, scan.devices, NICS, self.env, "" if may_have else None)
            return scan._replace(devices=_with_owners(scan.devices, others)) if others else scan
        if family.role == ACCELERATOR and scan.spare is None and terms.stance.giver != NOBODY:
            return scan._replace(devices=_without_others_gpus(host, scan.devices, self.env))
        return scan


class SharedStep(Task):
    def share(self, host: Host, family: Family, terms: Terms, scan: Scan) -> Scan:
        is_wanted = terms.needed or any(not selection.none for selection in terms.selections)
        if family.role == ACCELERATOR and scan.spare is None and terms.stance.giver != NOBODY:
            devices, findings = _share_gpus(host, scan.devices, terms, self.env)
            return scan._replace(devices=devices, findings=scan.findings + findings * is_wanted)
        is_parted = any(d.unavailable or (d.nodes and d.nodes[0].fault) for d in scan.devices)
        if family.role in NETWORK_ROLES and family.role in terms.caller.per_task and is_wanted and is_parted:
            return _share_adapters(host, scan, self.env)
        return super().share(host, family, terms, scan) if is_wanted else scan

    def adjust(self, family: Family, terms: Terms, scan: Scan, choice: Choice) -> Choice:
        if scan.spare is not None and family.role in terms.caller.per_task:
            return denied_nodes.adjust(terms, scan, choice)
        if _UNKNOWN_ADAPTERS in choice.findings and terms.spec.given.whole_dev and not family.node_directory:
            # Nothing is hidden, so each task has its own, and one that this task is denied may be a fellow's.
            if named := [device for device in choice.named if device.unavailable]:
                return choice._replace(named=tuple(d for d in choice.named if d not in named))
            return choice._replace(findings=tuple(f for f in choice.findings if f != _UNKNOWN_ADAPTERS))
        return choice


def _unknown(things: str, remedy: str) -> Finding:
    text = f"Slurm does not say which {things} its other tasks have, so the container is planned for one task"
    return STEP_ALLOCATION.finding("the step", text, remedy)


_UNKNOWN_ADAPTERS = _unknown("adapters", "bind no adapters to tasks, or give the step them all")


def _is_denied(device: Device) -> bool:
    return bool(device.nodes) and device.nodes[0].denial == errno.EPERM


def _with_owners(devices: Devices, other_jobs: Collection[Device], steps: Collection[Device] = ()) -> Devices:
    """Returns the devices with other jobs' as unavailable, and the other tasks' as the container's own."""
    return tuple(
        device._replace(unavailable=not_the_jobs(device.label))
        if device in other_jobs
        else device._replace(unavailable=None, nodes=denied_nodes.of_another_task(device.nodes))
        if device in steps and _is_denied(device)
        else device
        for device in devices
    )


def _share_adapters(host: Host, scan: Scan, env: Mapping[str, str]) -> Scan:
    others = broken_elsewhere(host, scan.devices, NICS, env, "")
    # One that is unavailable for another reason than the cgroup is no task's.
    present = {
        d for d in scan.devices if d.nodes and d not in others and (_is_denied(d) or not d.unavailable)
    }
    denied, steps = set(filter(_is_denied, present)), set[Device]()
    if denied and present - denied and _may_be_bound(host, env):
        if not (found := jobs_readings(host, scan.devices, NICS, env)):
            return scan._replace(devices=_with_owners(scan.devices, others), findings=(_UNKNOWN_ADAPTERS,))
        # With none of the job's NICs in this task, Slurm has withheld them from every task.
        jobs = {device for reading in found if reading & (present - denied) for device in reading}
        steps = jobs & present if jobs & denied else steps
    return scan._replace(
        devices=_with_owners(scan.devices, others, steps), placed=frozenset(d.id for d in steps)
    )


def _may_be_bound(host: Host, env: Mapping[str, str]) -> bool:
    """--accel-bind=n leaves no variable, but parts the NICs only where gres.conf gives their cores."""
    if env.get("SLURM_STEP_NUM_TASKS") == "1":
        return False
    resource = None if NICS in env.get("SLURMD_TRES_BIND", "") else resource_of(host, NICS, env)
    return resource is None or resource.has_cores


def _without_others_gpus(host: Host, devices: Devices, env: Mapping[str, str]) -> Devices:
    if not any(node.fault for gpu in devices if not gpu.part_of for node in gpu.nodes):
        return devices
    bdfs = {gpu.bdf for gpu in broken_elsewhere(host, devices, GPUS, env, _listed_ids(env))}
    return _counted(_with_owners(devices, [d for d in devices if d.bdf in bdfs])) if bdfs else devices


def _share_gpus(
    host: Host, devices: Devices, terms: Terms, env: Mapping[str, str]
) -> tuple[Devices, tuple[Finding, ...]]:
    is_bound, gpus = _binds_gpus(env), [device for device in devices if not device.part_of]
    devices = _without_others_gpus(host, devices, env)
    ours = {device.bdf for device in devices if not (device.part_of or device.unavailable)}
    if not ours or not (any(map(_is_denied, gpus)) or len(gpus) < len(devices)):
        return devices, ()
    if is_bound and (
        unread := [fault for gpu in gpus if gpu.doubt and not gpu.nodes for fault in gpu.faults]
    ):
        return devices, tuple(unread)  # Whose that one is decides what the other tasks have.
    if not (steps := _steps_gpus(host, devices, ours, env, is_bound)):
        return devices, (*_counted_past(gpus, terms), _unknown("GPUs", denied_nodes.PER_NODE))
    if not (fellows := [gpu for gpu in gpus if gpu.bdf in steps and _is_denied(gpu)]):
        return devices, ()
    return _counted(_with_owners(devices, (), fellows)), ()


def _counted_past(gpus: Collection[Device], terms: Terms) -> list[Finding]:
    """No cgroup says whether a GPU with a broken node is this task's, so no index after it is known."""
    keys = (str(key) for selection in terms.selections for key in selection.keys)
    indices = (int(found[1]) for key in keys if (found := _INDEX.fullmatch(key)))
    last = max(indices, default=0)
    before = (gpu for gpu in gpus if gpu.index is not None and gpu.index < last)
    return [node.finding(gpu.label) for gpu in before for node in gpu.nodes[:1] if node.fault]


def _counted(devices: Devices) -> Devices:
    """Returns the GPUs with indices that count the step's, and not only those of the hook's task."""
    ours = [device.bdf for device in devices if not (device.part_of or device.unavailable)]
    return tuple(d._replace(index=None if d.part_of or d.unavailable else ours.index(d.bdf)) for d in devices)


def _listed_ids(env: Mapping[str, str]) -> str | None:
    """Returns the step's GPU ids: "" if they may be only the first task's, and None if it has none."""
    ids = env.get(_STEP_GPUS, "")
    count = str(ids.count(",") + 1)
    is_whole = env.get(_GPUS_ON_NODE, "" if _binds_gpus(env) else count) == count
    return ids * is_whole if any(sign in env for sign in _GPU_SIGNS) else None


def _steps_gpus(
    host: Host, devices: Devices, ours: set[str], env: Mapping[str, str], is_bound: bool
) -> set[str]:
    """Returns their BDFs, or none if they are not known."""
    # Slurm counts a divided GPU's instances.
    divided = {device.bdf for device in devices if device.part_of}
    units = [device for device in devices if device.part_of or device.bdf not in divided]
    if is_bound and len(ours) > 1 and not divided:
        units = confined(host, units, GPUS, env)
        ours = ours.intersection(device.bdf for device in units) or ours
    own_count = sum(not device.unavailable for device in units)

    def with_ours(found: list[set[Device]], count: int) -> set[str]:
        """Where Slurm's ids can be read in two ways, takes both: a GPU too many opens in no task."""
        bdfs = ({device.bdf for device in reading} for reading in found if len(reading) >= count)
        return {bdf for reading in bdfs if ours <= reading for bdf in reading}

    def listed(count: int) -> set[str]:
        return with_ours(readings(host, devices, GPUS, env.get(_STEP_GPUS, ""), env), count)

    written = env.get(_GPUS_ON_NODE, "")
    if not (written.isdecimal() and len(written) < 5):
        return listed(0) or (set() if is_bound and own_count < len(units) else ours)
    if (count := int(written)) <= own_count:
        return ours
    if divided:
        return set()
    if count == len(units):
        return {device.bdf for device in units}
    # Only a part of a node needs a question to the controller.
    return listed(count) or with_ours(jobs_readings(host, devices, GPUS, env), count)
