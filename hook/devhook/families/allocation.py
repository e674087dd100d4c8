"""The devices that Slurm says it allocated. Its word only ever selects: cgroups decide what opens."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from devhook.linux.child import find_program, run_program
from devhook.model import Json
from devhook.model.device import Device

SLURM_DIRECTORY = "/opt/slurm/bin"
_TIME_LIMIT = 5


def allocated(devices: Sequence[Device], ids: str) -> list[Device] | None:
    """Slurm numbers a device as its node is numbered. None if the ids do not fit the devices."""
    by_number = {str(device.nodes[0].minor): device for device in devices if device.nodes}
    wanted = ids.split(",")
    # It numbers the parts of a divided device in an order of its own.
    if any(device.part_of for device in devices) or not all(each in by_number for each in wanted):
        return None
    return [by_number[each] for each in wanted]


def ask_controller(env: Mapping[str, str], gres: str) -> Json:
    """The job's ids of a resource on each group of its nodes. With no answer, there are no groups."""
    job, output = env.get("SLURM_JOB_ID", ""), ""
    if job.isdecimal():
        program = find_program("scontrol") or f"{SLURM_DIRECTORY}/scontrol"
        settings = {name: env[name] for name in ("SLURM_CONF", "SLURM_CONF_SERVER") if name in env}
        with suppress(OSError):
            output = run_program([program, "-d", "show", "job", job], _TIME_LIMIT, settings)[1]
    lines = (line for line in output.splitlines() if line.lstrip().startswith("Nodes="))
    groups = (",".join(re.findall(rf"\b{gres}(?::[^,(]*)?\(IDX:([\d,-]+)\)", line)) for line in lines)
    return {"groups": [_spelled_out(group) for group in groups if group]}


def _spelled_out(ranges: str) -> str:
    ends = re.findall(r"(\d{1,4})(?:-(\d{1,4}))?", ranges)
    return ",".join(
        str(number) for first, last in ends for number in range(int(first), int(last or first) + 1)
    )
