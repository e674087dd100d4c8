"""The devices that Slurm says it allocated. Its word only ever selects: cgroups decide what opens."""

import errno
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from devhook.host import Host
from devhook.linux.child import find_program, run_program
from devhook.model import Json
from devhook.model.device import Device

if TYPE_CHECKING:
    from devhook.slurm.gres import Resource

# The names of the resources in gres.conf.
GPUS, NICS = "gpu", "nic"
SLURM_DIRECTORY = "/opt/slurm/bin"
_TIME_LIMIT = 5


def resource_of(host: Host, gres: str, env: Mapping[str, str]) -> "Resource | None":
    """Returns what gres.conf says of this node's resource, or None if that cannot be made out."""
    from devhook.slurm.gres import read_resource

    with suppress(OSError):
        return read_resource(host, gres, env)
    return None


def readings(
    host: Host, devices: Sequence[Device], gres: str, ids: str, env: Mapping[str, str]
) -> list[set[Device]]:
    """Returns each set of devices that the ids may mean. There is none if they do not fit the devices."""
    # Slurm numbers the parts of a divided device in an order of its own.
    if not ids or any(device.part_of for device in devices) or not (resource := resource_of(host, gres, env)):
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
    """Drops the devices that gres.conf leaves out, which open in every job and count in none."""
    resource = resource_of(host, gres, env)
    files = [file for each in resource.files for file in each] if resource else []
    return [device for device in devices if device.nodes and device.nodes[0].path in files] or list(devices)


def jobs_readings(
    host: Host, devices: Sequence[Device], gres: str, env: Mapping[str, str]
) -> list[set[Device]]:
    """Returns the same for all that the job has on this node, its other steps' devices included."""
    ids = host.ask("slurm_job", lambda: _ask_controller(env)).get(gres, "")
    return readings(host, devices, gres, ids, env)


def broken_elsewhere(
    host: Host, devices: Sequence[Device], gres: str, env: Mapping[str, str], ids: str | None
) -> set[Device]:
    """Returns other jobs' devices whose node is missing or stale, so that no cgroup can be asked.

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


def scontrol(arguments: list[str], env: Mapping[str, str], time_limit: float) -> str:
    """Runs it as a job's user would. The answer is empty if it is not here, or does not answer in time."""
    program = find_program("scontrol") or f"{SLURM_DIRECTORY}/scontrol"
    settings = {name: env[name] for name in ("SLURM_CONF", "SLURM_CONF_SERVER") if name in env}
    with suppress(OSError):
        return run_program([program, *arguments], time_limit, settings)[1]
    return ""


def _ask_controller(env: Mapping[str, str]) -> Json:
    job = env.get("SLURM_JOB_ID", "")
    output = scontrol(["-d", "show", "job", job], env, _TIME_LIMIT) if job.isdecimal() else ""
    return ids_on_node(output, job, env.get("SLURMD_NODENAME", ""))


def part_about(job: str, shown: str) -> str:
    """Asked for the last job of an array, scontrol shows all of its jobs."""
    return next((part for part in re.split(r"(?m)^JobId=", shown) if part.startswith(f"{job} ")), "")


def ids_on_node(shown: str, job: str, node: str) -> Json:
    """Returns them by resource."""
    from devhook.formats.hostlist import has_name, spelled_out

    found: dict[str, list[str]] = {}
    for nodes, rest in re.findall(r"(?m)^\s*Nodes=(\S+)(.*)", part_about(job, shown)):
        for gres, ids in re.findall(r"(\w+)[^,(=]*\(IDX:([\d,-]+)\)", rest) if has_name(nodes, node) else ():
            found.setdefault(gres, []).extend(spelled_out(f"[{ids}]"))
    return {gres: ",".join(ids) for gres, ids in found.items()}
