"""The devices that Slurm says it allocated. Its word only ever selects: cgroups decide what opens."""

import errno
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from devhook.errors import Finding
from devhook.host import Host
from devhook.linux.child import find_program, run_program
from devhook.model import Json
from devhook.model.checks import STEP_ALLOCATION
from devhook.model.device import Device, Node, not_the_jobs

SLURM_DIRECTORY = "/opt/slurm/bin"
_TIME_LIMIT = 5


def readings(
    host: Host, devices: Sequence[Device], gres: str, ids: str, env: Mapping[str, str]
) -> list[set[Device]]:
    """Each set of devices that the ids may mean. There is none if they do not fit the devices."""
    # Slurm numbers the parts of a divided device in an order of its own.
    if not ids or any(device.part_of for device in devices):
        return []
    from devhook.families.gres import read_resource

    try:
        resource = read_resource(host, gres, env)
    except OSError:
        return []
    by_path = {device.nodes[0].path: device for device in devices if device.nodes}
    listed = ((n, file) for n, files in enumerate(resource.files) for file in files)
    numberings = [{str(n): by_path[file] for n, file in listed if file in by_path}]
    if resource.is_detected or not resource.files:
        # By its version, Slurm counts what it has found in the order of the bus or of the nodes' numbers.
        numberings.append({str(n): device for n, device in enumerate(by_path.values())})
        numberings.append({str(device.nodes[0].minor): device for device in by_path.values()})
    wanted = set(ids.split(","))
    return [{numbering[each] for each in wanted} for numbering in numberings if wanted <= numbering.keys()]


def confined(host: Host, devices: Sequence[Device], gres: str, env: Mapping[str, str]) -> list[Device]:
    """Less those that gres.conf leaves out, which open in every job and count in none."""
    from devhook.families.gres import read_resource

    files: list[str] = []
    with suppress(OSError):  # Reading ids fails on the same error, which then draws a warning.
        files = [file for each in read_resource(host, gres, env).files for file in each]
    return [device for device in devices if device.nodes and device.nodes[0].path in files] or list(devices)


def jobs_readings(
    host: Host, devices: Sequence[Device], gres: str, env: Mapping[str, str]
) -> list[set[Device]]:
    """The same for all that the job has on this node, its other steps' devices included."""
    ids = host.ask("slurm_job", lambda: _ask_controller(env)).get(gres, "")
    return readings(host, devices, gres, ids, env)


def broken_elsewhere(
    host: Host, devices: Sequence[Device], gres: str, env: Mapping[str, str], ids: str | None
) -> set[Device]:
    """Those whose node is missing or stale, so that no cgroup can be asked, and that are not the job's.

    `ids` are the step's: "" if only the controller knows them all, and None if Slurm gave it none.
    """
    present = [device for device in devices if device.nodes and not device.part_of]
    broken = {device for device in confined(host, present, gres, env) if device.nodes[0].fault}
    if not broken:
        return set()
    if ids is None:
        sound = [device for device in present if not device.nodes[0].fault]
        return broken if sound and all(d.nodes[0].denial == errno.EPERM for d in sound) else set()
    found = readings(host, devices, gres, ids, env) or jobs_readings(host, devices, gres, env)
    return broken.difference(*found) if found else set()


def as_other_jobs(devices: Sequence[Device], others: set[Device]) -> tuple[Device, ...]:
    return tuple(d._replace(foreign=not_the_jobs(d.label)) if d in others else d for d in devices)


def bound_to_tasks(
    host: Host, devices: Sequence[Device], present: Sequence[Device], gres: str, env: Mapping[str, str]
) -> set[Device] | None:
    """A step's NICs, if each of its tasks has only some of them. None if Slurm does not say."""
    denied = {device for device in present if device.nodes[0].denial == errno.EPERM}
    ours = set(present) - denied
    if not (denied and ours and _may_be_bound(host, gres, env)):
        return set()
    if not (found := jobs_readings(host, devices, gres, env)):
        return None
    # With none of the job's NICs in this task, Slurm has withheld them from every task.
    steps = {device for reading in found if reading & ours for device in reading}
    return steps & set(present) if steps & denied else set()


def _may_be_bound(host: Host, gres: str, env: Mapping[str, str]) -> bool:
    """--accel-bind=n leaves no variable, but parts the NICs only where gres.conf gives their cores."""
    from devhook.families.gres import read_resource

    if env.get("SLURM_STEP_NUM_TASKS") == "1":
        return False
    try:
        return gres in env.get("SLURMD_TRES_BIND", "") or read_resource(host, gres, env).has_cores
    except OSError:
        return True


def as_the_steps(devices: Sequence[Device], steps: set[Device]) -> tuple[Device, ...]:
    """With the other tasks' devices as the container's own."""
    return tuple(
        d._replace(foreign=None, nodes=of_another_task(d.nodes))
        if d in steps and d.nodes[0].denial == errno.EPERM
        else d
        for d in devices
    )


def unknown_step(things: str) -> Finding:
    text = f"Slurm does not say which {things} its other tasks have, so the container is planned for one task"
    return STEP_ALLOCATION.finding("the step", text, f"bind no {things} to tasks, or give the step them all")


def scontrol(arguments: list[str], env: Mapping[str, str], time_limit: float) -> str:
    """As a job's user runs it. Empty if it is not here, or does not answer in time."""
    program = find_program("scontrol") or f"{SLURM_DIRECTORY}/scontrol"
    settings = {name: env[name] for name in ("SLURM_CONF", "SLURM_CONF_SERVER") if name in env}
    with suppress(OSError):
        return run_program([program, *arguments], time_limit, settings)[1]
    return ""


def _ask_controller(env: Mapping[str, str]) -> Json:
    job = env.get("SLURM_JOB_ID", "")
    output = scontrol(["-d", "show", "job", job], env, _TIME_LIMIT) if job.isdecimal() else ""
    return ids_on_node(output, job, env.get("SLURMD_NODENAME", ""))


def ids_on_node(shown: str, job: str, node: str) -> Json:
    """By resource, from what scontrol shows. Asked for the last job of an array, it shows them all."""
    from devhook.model.hostlist import has_name, spelled_out

    own = next((part for part in re.split(r"(?m)^JobId=", shown) if part.startswith(f"{job} ")), "")
    found: dict[str, list[str]] = {}
    for nodes, rest in re.findall(r"(?m)^\s*Nodes=(\S+)(.*)", own):
        for gres, ids in re.findall(r"(\w+)[^,(=]*\(IDX:([\d,-]+)\)", rest) if has_name(nodes, node) else ():
            found.setdefault(gres, []).extend(spelled_out(f"[{ids}]"))
    return {gres: ",".join(ids) for gres, ids in found.items()}


def of_another_task(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Only a cgroup differs between tasks. A node that is closed to the user stays so."""
    return tuple(n._replace(denial=0, of_another_task=True) if n.denial == errno.EPERM else n for n in nodes)
