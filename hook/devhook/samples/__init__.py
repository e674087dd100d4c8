"""Sample hosts for `--host NAME`. All are simulated; three follow real machines' published PCI layouts."""

from collections.abc import Callable

from devhook.samples.builder import SimulatedHost

VGPU_UUIDS = ("8d1a4c70-52e9-4b6f-a3d8-1c7e90f2b645", "e4b7f219-6a03-4d58-9c21-75d3a8e0c1f4")
TOPOLOGY_FILE = "/etc/nccl/topology.xml"


def six_adapters() -> SimulatedHost:
    host = SimulatedHost("Three ConnectX cards, each with two InfiniBand functions")
    for bus, bridge, numa in (
        ("03", "0000:00:02.0", 0),
        ("81", "0000:80:01.0", 1),
        ("82", "0000:80:02.0", 1),
    ):
        for function in (0, 1):
            host.mellanox(f"0000:{bus}:00.{function}", bridges=[bridge], numa=numa)
    return host


def dual_port() -> SimulatedHost:
    host = SimulatedHost("Two dual-port ConnectX-3 cards")
    for bdf in ("0000:04:00.0", "0000:84:00.0"):
        host.mellanox(bdf, ports=2, driver="mlx4_core")
    return host


def gpu_node() -> SimulatedHost:
    host = SimulatedHost("Two PCI switches, each with two T4 GPUs and one adapter")
    host.nvidia_driver()
    for numa, top in enumerate((0x17, 0xAE)):
        for slot in range(3):
            bdf = f"0000:{top + 3 + slot:02x}:00.0"
            bridges = [f"0000:{top:02x}:00.0", f"0000:{top + 1:02x}:00.0", f"0000:{top + 2:02x}:{slot:02x}.0"]
            (host.gpu if slot < 2 else host.mellanox)(bdf, bridges=bridges, numa=numa)
    return host


def vgpu() -> SimulatedHost:
    host = SimulatedHost("A Quadro RTX 6000 with two vGPUs")
    host.gpu("0000:05:00.0", "Quadro RTX 6000", "10de:1e30")
    for group, uuid in enumerate(VGPU_UUIDS, 70):
        host.mdev("0000:05:00.0", uuid, "nvidia-258", "GRID RTX6000-3Q", group)
    return host


def dgx2() -> SimulatedHost:
    """GPUs and bridges from tests/hwloc/xml/nvidiaDGX2.xml in open-mpi/hwloc at 3b37b02 (BSD-3-Clause).

    That file has no adapters. Ours are invented: one on each GPU pair's switch, at a bus it leaves free.
    """
    host = SimulatedHost("The GPU tree of an NVIDIA DGX-2, with eight invented adapters")
    host.nvidia_driver()
    for root, numa in ((0x2B, 0), (0x4E, 0), (0xAE, 1), (0xD7, 1)):
        for port, switch in (("04", root + 7), ("0c", root + 12)):
            upper = [f"0000:{root:02x}:00.0", f"0000:{root + 1:02x}:00.0", f"0000:{root + 2:02x}:{port}.0"]
            upper.append(f"0000:{switch:02x}:00.0")
            below = f"0000:{switch + 1:02x}"
            for slot, bus in (("00", switch + 2), ("10", switch + 4)):
                bridges = [*upper, f"{below}:{slot}.0"]
                host.gpu(
                    f"0000:{bus:02x}:00.0", "Tesla V100-SXM3-32GB", "10de:1db8", bridges=bridges, numa=numa
                )
            host.mellanox(f"0000:{switch + 3:02x}:00.0", bridges=[*upper, f"{below}:04.0"], numa=numa)
    return host


def aws_p4d() -> SimulatedHost:
    """Addresses from topology/p4d-24xl-topo.xml in aws/aws-ofi-nccl at 2daf7d3 (Apache-2.0)."""
    host = SimulatedHost("An AWS p4d.24xlarge: eight A100 GPUs and four EFA devices")
    host.nvidia_driver()
    switches = []
    for number, bus in enumerate(("10", "20", "90", "a0")):
        nic, *gpus = members = [f"0000:{bus}:{slot}.0" for slot in ("1b", "1c", "1d")]
        path = host.function(nic, "1d0f:efa0", "0x020000", "efa", numa=number // 2)
        host.rdma_device(path, f"efa_{number}", link_layer="Unknown", management=())
        for bdf in gpus:
            host.gpu(bdf, "NVIDIA A100-SXM4-40GB", "10de:20b0", numa=number // 2)
        switches.append((number // 2, members))
    _add_topology_file(host, switches)
    return host


def azure_ndv5() -> SimulatedHost:
    """Addresses from topology/ndv5-topo.xml in Azure/azhpc-images at 8e9d055 (MIT)."""
    host = SimulatedHost("An Azure ND H100 v5: eight GPUs and eight adapters, each on a root of its own")
    host.nvidia_driver()
    switches = []
    for number, domain in enumerate((1, 2, 3, 8, 9, 10, 11, 12)):
        gpu, nic = f"{domain:04x}:00:00.0", f"{0x101 + number:04x}:00:00.0"
        host.gpu(gpu, "NVIDIA H100 80GB HBM3", "10de:2330", numa=number // 4)
        host.mellanox(nic, numa=number // 4)
        switches.append((number // 4, [gpu, nic]))
    _add_topology_file(host, switches)
    return host


def amd_slingshot() -> SimulatedHost:
    host = SimulatedHost("Four AMD GPUs, each on a PCI switch with a Slingshot NIC")
    for numa, top in enumerate((0x01, 0x41, 0x81, 0xC1)):
        switch, below = [f"0000:{top - 1:02x}:01.1", f"0000:{top:02x}:00.0"], f"0000:{top + 1:02x}"
        host.amd_gpu(f"0000:{top + 2:02x}:00.0", bridges=[*switch, f"{below}:00.0"], numa=numa)
        host.cassini(f"0000:{top + 3:02x}:00.0", bridges=[*switch, f"{below}:01.0"], numa=numa)
    return host


def _add_topology_file(host: SimulatedHost, switches: list[tuple[int, list[str]]]) -> None:
    cpus = {0: "", 1: ""}
    for number, (numa, members) in enumerate(switches, 1):
        functions = "".join(f'<pci busid="{bdf}"/>' for bdf in members)
        cpus[numa] += f'<pci busid="ffff:ff:{number:02x}.0">{functions}</pci>'
    body = "".join(f'<cpu numaid="{numa}">{content}</cpu>' for numa, content in cpus.items())
    host.files[TOPOLOGY_FILE] = f'<system version="1">{body}</system>\n'
    host.policy = {"rdma": {"topology_file": TOPOLOGY_FILE}}


SAMPLES: dict[str, Callable[[], SimulatedHost]] = {
    build.__name__.replace("_", "-"): build
    for build in (six_adapters, dual_port, gpu_node, vgpu, dgx2, aws_p4d, azure_ndv5, amd_slingshot)
}
