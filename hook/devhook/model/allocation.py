"""What a cluster has allocated to a pod's container, as the agent tells the hook."""

from typing import NamedTuple

from devhook.model.device import Device

# The annotation that has it, as JSON.
ALLOCATION = "devhook.io/allocation"


class Allocation(NamedTuple):
    """A device is known by one of its keys, or by the path of its first node."""

    # The keys of the devices that the container was allocated with no node, for some other tool to give.
    promised: tuple[str, ...] = ()
    # The variables that ask for devices, and whose value is not a device plugin's.
    variables: tuple[str, ...] = ()
    # What its pod was allocated, and what the cluster allocates on this node.
    own: tuple[str, ...] = ()
    offered: tuple[str, ...] = ()

    def is_own(self, device: Device) -> bool:
        return _is_among(device, self.own)

    def is_others(self, device: Device) -> bool:
        return _is_among(device, self.offered) and not self.is_own(device)


def _is_among(device: Device, names: tuple[str, ...]) -> bool:
    return any(name in names for name in (*device.keys, *(node.path for node in device.nodes[:1])))
