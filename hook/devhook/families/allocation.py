"""The devices that Slurm says it allocated. Its variables only ever select: cgroups decide what opens."""

from collections.abc import Sequence

from devhook.model.device import Device


def allocated(devices: Sequence[Device], ids: str) -> list[Device] | None:
    """Slurm numbers a device as its node is numbered. None if the ids do not fit the devices."""
    by_number = {str(device.nodes[0].minor): device for device in devices if device.nodes}
    wanted = ids.split(",")
    # It numbers the parts of a divided device in an order of its own.
    if any(device.part_of for device in devices) or not all(each in by_number for each in wanted):
        return None
    return [by_number[each] for each in wanted]
