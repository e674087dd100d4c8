"""The emulated machine."""

import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from tests.support.tools import REPO

from . import layout
from .initramfs import build_initramfs
from .kernels import Kernel

PCI_DEVICES = {
    layout.LONE_FUNCTION: "edu",
    layout.SHARED_FUNCTION: "edu,multifunction=on",
    # virtio-pci claims it at boot, which keeps the group that it shares from being viable.
    layout.SHARED_SIBLING: "virtio-rng-pci",
    **dict.fromkeys([*layout.HCA_FUNCTIONS, layout.MDEV_PARENT], "pci-testdev"),
}

KERNEL_OPTIONS = [
    "quiet intel_iommu=on",
    # Under -no-reboot these end QEMU at the first kernel fault.
    "oops=panic panic=-1",
    # With fixed addresses QEMU translates a library's code once, not once per process.
    "norandmaps",
    "mitigations=off init_on_alloc=0 cryptomgr.notests audit=0 apparmor=0",
    # It does nothing until a test loads a policy.
    "security=selinux",
    # A busy host makes the guest's timer look broken.
    "no_timer_check tsc=reliable",
    "systemd.unit=tests.service systemd.show_status=no systemd.log_target=console",
    "systemd.log_level=warning systemd.default_standard_output=null",
]


def run_machine(
    kernel: Kernel,
    cgroup_version: int,
    exchange: Path,
    patience: float,
    reports: str = layout.REPORTS,
    hardware: Sequence[str] = ("-m", "2G"),
) -> str:
    """Run until the guest ends or goes `patience` seconds without adding to `reports`, and say which."""
    with open(exchange / "console", "wb") as console:
        qemu = subprocess.Popen(
            [*_command(kernel, cgroup_version, exchange), *hardware],
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=console,
        )
    try:
        if _ends_in_time(qemu, exchange / reports, patience):
            return f"stopped (QEMU's status: {qemu.returncode})"
        return f"hung (no report for {patience:g} s)"
    finally:
        qemu.kill()
        qemu.wait()


def _ends_in_time(qemu: subprocess.Popen[bytes], reports: Path, patience: float) -> bool:
    size, last_news = 0, time.monotonic()
    while qemu.poll() is None:
        time.sleep(0.1)
        if (new_size := reports.stat().st_size) != size:
            size, last_news = new_size, time.monotonic()
        if time.monotonic() - last_news > patience:
            return False
    return True


def _command(kernel: Kernel, cgroup_version: int, exchange: Path) -> list[str]:
    options = [*KERNEL_OPTIONS, f"systemd.unified_cgroup_hierarchy={int(cgroup_version == 2)}"]
    if cgroup_version == 1:
        # Without this systemd mounts cgroup v2 beside v1.
        options.append("systemd.legacy_systemd_cgroup_controller=1")

    if kernel.is_arm64:
        options.append("console=ttyAMA0")
        # The nearest to Grace's CPU that QEMU 7.2 has.
        command = ["qemu-system-aarch64", "-machine", "virt", "-cpu", "neoverse-n1"]
        command += _share("project", REPO, "readonly=on,multidevs=remap")
    else:
        options.append("console=ttyS0")
        command = ["qemu-system-x86_64", "-machine", "q35"]
        command += ["-device", "intel-iommu,intremap=on,caching-mode=on"]
        for bdf, device in PCI_DEVICES.items():
            command += ["-device", f"{device},addr={bdf.rpartition(':')[2]}"]
    # Software emulation behaves alike everywhere; nested KVM can hang.
    command += ["-accel", "tcg"]
    command += ["-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot"]
    command += _share("host", kernel.root, "readonly=on,multidevs=remap")
    command += _share("modules", kernel.modules, "readonly=on")
    command += _share("exchange", exchange, "readonly=off")
    command += ["-kernel", str(kernel.image), "-initrd", str(build_initramfs(kernel, exchange))]
    return [*command, "-append", " ".join(options)]


def _share(tag: str, folder: Path, options: str) -> list[str]:
    path = str(folder).replace(",", ",,")
    return ["-virtfs", f"local,mount_tag={tag},path={path},security_model=none,{options}"]
