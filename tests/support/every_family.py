"""One host with a device or two of every family, and each way in which a container can come by one."""

import os
from typing import NamedTuple

from devhook.samples import VGPU_UUIDS
from devhook.samples.builder import SimulatedHost

from .oci import Bundle


class Kit(NamedTuple):
    variable: str
    name: str
    # Its own first, and last one that the family's devices share, if they do.
    nodes: tuple


KITS = {
    "rdma": Kit("RDMA_VISIBLE_DEVICES", "mlx5_0", ("/dev/infiniband/uverbs0", "/dev/infiniband/rdma_cm")),
    "nvidia": Kit("NVIDIA_VISIBLE_DEVICES", "nvidia0", ("/dev/nvidia0", "/dev/nvidia-uvm", "/dev/nvidiactl")),
    "vfio": Kit("VFIO_VISIBLE_DEVICES", VGPU_UUIDS[0], ("/dev/vfio/70", "/dev/vfio/vfio")),
    "amd": Kit("AMD_VISIBLE_DEVICES", "renderD129", ("/dev/dri/renderD129", "/dev/kfd")),
    "cxi": Kit("CXI_VISIBLE_DEVICES", "cxi0", ("/dev/cxi0",)),
}
WAYS = ("variable", "pod", "pod and variable", "--device", "volume", "defaults")
# No image here has a library, which is not what these tests are about.
QUIET = 'checks.verbs-provider = "ignore"\nchecks.cxi-library = "ignore"\n'


def host_with_every_family():
    host = SimulatedHost()
    host.nvidia_driver()
    host.gpu("0000:1a:00.0")
    host.mellanox("0000:1c:00.0")
    host.mellanox("0000:c0:00.0", link_layer="Ethernet", management=())
    host.function("0000:05:00.0", "8086:56c0", "0x038000", "i915")
    host.mdev("0000:05:00.0", VGPU_UUIDS[0], "i915-1", "small", 70)
    host.amd_gpu("0000:43:00.0")
    host.cassini("0000:44:00.0")
    for node in host.nodes.values():
        node["mode"] = 0o666
    return host


def bundle_with(machine, family, way, policy="", **env):
    """A container that comes by the family's device in this way, with each of its nodes that the host has."""
    variable, name, nodes = KITS[family]
    machine.set_policy(QUIET + policy + f'\ndefaults.{variable} = "{name}"' * (way == "defaults"))
    bundle = Bundle(machine, **env, **({variable: name} if "variable" in way else {})).run_as(1000)
    bundle.process["capabilities"]["ambient"] = bundle.process["capabilities"]["inheritable"] = [
        "CAP_IPC_LOCK"
    ]
    present = [node for node in nodes if os.path.exists(machine.path(node))]
    if way not in ("variable", "defaults"):
        bundle.grant(*present)
    if way == "volume":
        bundle.linux["devices"] = []
        for node in present:
            bundle.bind(node, "dev")
    return bundle.in_pod() if "pod" in way else bundle
