"""The simulated hosts and jobs that the release was recorded on, and that later code is put through."""

from devhook.samples import VGPU_UUIDS
from devhook.samples.builder import SimulatedHost
from tests.support.driver import install_libraries, nvml_reports
from tests.support.enroot import Enroot
from tests.support.oci import Bundle

from .comparison import answer

STOCK_HOOK = "/etc/enroot/hooks.d/99-mellanox.sh"
STOCK_TEXT = "#!/bin/sh\n# A stand-in for the stock hook.\n"
ENGINES = ("podman", "crio", "enroot")
IDLE_WATTS = 10


def adapters():
    """Whole, without its umad node, down, denied by policy, and with two ports."""
    host = SimulatedHost()
    for bus, state in enumerate(("4: ACTIVE", "4: ACTIVE", "1: DOWN", "4: ACTIVE"), 3):
        host.mellanox(f"0000:{bus:02x}:00.0", state=state)
    host.mellanox("0000:84:00.0", ports=2, driver="mlx4_core", numa=1)
    host.remove("/dev/infiniband/umad1")
    return host


def mig():
    """A whole GPU, one with two MIG instances, and an adapter."""
    host = SimulatedHost()
    host.nvidia_driver()
    for bdf in ("0000:1a:00.0", "0000:1b:00.0"):
        host.gpu(bdf, "NVIDIA A100-SXM4-40GB", "10de:20b0")
    for instance in (1, 2):
        host.mig(1, instance)
    host.mellanox("0000:1c:00.0")
    return host


def vgpus():
    """Two mdevs, one of them with iommufd, and a vGPU on a virtual function."""
    host = SimulatedHost()
    host.nvidia_driver()
    host.gpu("0000:05:00.0", "Quadro RTX 6000", "10de:1e30")
    for number, uuid in enumerate(VGPU_UUIDS):
        host.mdev("0000:05:00.0", uuid, "nvidia-258", "GRID RTX6000-3Q", 70 + number, iommufd=bool(number))
    host.gpu("0000:41:00.0", "NVIDIA L40S", "10de:26b9")
    host.vgpu_function("0000:41:00.4", "0000:41:00.0", 1147, 72)
    return host


def topology():
    """Only the topology file says that the first GPU is beside the second adapter."""
    host = SimulatedHost()
    host.nvidia_driver()
    switches = ""
    for number, (gpu, adapter) in enumerate((("0001", "0102"), ("0002", "0101")), 1):
        host.gpu(f"{gpu}:00:00.0")
        host.mellanox(f"010{number}:00:00.0")
        functions = "".join(f'<pci busid="{domain}:00:00.0"/>' for domain in (gpu, adapter))
        switches += f'<pci busid="ffff:ff:0{number}.0">{functions}</pci>'
    host.files["/etc/nccl/topology.xml"] = f'<system version="1"><cpu numaid="0">{switches}</cpu></system>\n'
    return host


def with_driver(machine, host):
    if host.nvml:
        install_libraries(machine)
        nvml_reports(machine, host, IDLE_WATTS)
    return machine


def start_pod(machine):
    """On the `mig` host, with the whole GPU and the adapter from device plugins. Returns its pid."""
    pod = Bundle(machine, NVIDIA_VISIBLE_DEVICES="0", MELLANOX_VISIBLE_DEVICES="mlx5_0").in_pod("team")
    pod.grant("/dev/nvidia0", "/dev/nvidiactl", "/dev/nvidia-uvm")
    pod.grant(*(f"/dev/infiniband/{name}" for name in ("uverbs0", "umad0", "issm0", "rdma_cm")))
    pod.linux["cgroupsPath"] = f"/{pod.name}"
    return pod.start()


def start_job(machine):
    """A user's Slurm job with the adapter, through enroot's contract. Returns its pid."""
    return Enroot(machine).spawn(MELLANOX_VISIBLE_DEVICES="0", SLURM_JOB_ID="77").pid


def load_gpu(machine, pid):
    nvml_reports(machine, mig(), watts=70, processes=[(pid, 1 << 30, 50)])


def refuse(machine):
    """Returns the container's id."""
    bundle = Bundle(machine, MELLANOX_VISIBLE_DEVICES="mlx5_9")
    assert bundle.run().returncode != 0
    return bundle.name


def live_answers(machine):
    """From each command that reports on a live machine, which is the `mig` host with its driver."""
    machine.devhook("metrics", check=True)  # It learns the idle power.
    pid = start_pod(machine)
    load_gpu(machine, pid)
    refuse(machine)
    machine.write(STOCK_HOOK, STOCK_TEXT, 0o755)
    examples = f"{machine.repo}/examples"
    commands = {
        **{name: [name] for name in ("list", "ps", "why", "metrics")},
        "check": ["check", f"--pid={pid}"],
        "doctor": ["doctor", "--engine=none"],
        "plan": ["plan", "NVIDIA_VISIBLE_DEVICES=1:0", "RDMA_VISIBLE_DEVICES=all", "--user=1000:1000"],
        "cdi": ["cdi", "--output=/run/cdi"],
        "prestart": ["prestart", "--dry-run", f"--state={examples}/state.json", "--host=six-adapters"],
        **{f"{verb} {engine}": [verb, engine] for engine in ENGINES for verb in ("install", "uninstall")},
    }
    return {name: answer(machine, *argv) for name, argv in commands.items()}
