"""A simulated GPU server with all that the monitor reads, and the faults of a public trace to put on it."""

import os
import shutil
import time
from typing import NamedTuple

from devhook.samples.builder import SimulatedHost

from .driver import install_libraries, nvml_reports
from .hosts import EMPTY_GID, entry

RECORD, BASELINE = "/run/devhook/health.json", "/var/lib/devhook/baseline.json"
LINK_LOCAL = "fe80:0000:0000:0000:ba59:9fff:fed4:0001"
AER = "Undefined 0\nDLP {0}\nTOTAL_ERR_FATAL {0}"


def set_link(host, path, lanes=16, speed=32, best_lanes=16):
    speeds = {"current_link_speed": f"{speed} GT/s PCIe", "max_link_speed": "32.0 GT/s PCIe"}
    host.write(path, current_link_width=lanes, max_link_width=best_lanes, **speeds)


def with_links(host):
    """Each function and each bridge above it has sixteen lanes at full speed, and no errors."""
    for path in host.functions.values():
        while "." in os.path.basename(path):
            set_link(host, path)
            host.write(path, aer_dev_fatal=AER.format(0))
            host.link(f"/sys/bus/pci/devices/{os.path.basename(path)}", path)
            path = os.path.dirname(path)
    return host


def with_details(host, name, board="MT_0000000838"):
    """What a healthy ConnectX has beside its state."""
    place, is_roce = entry(host, name), host.files[f"{entry(host, name)}/ports/1/link_layer"] == "Ethernet\n"
    host.write(place, board_id=board)
    host.write(f"{place}/ports/1/counters", link_downed=0, symbol_error=0, link_error_recovery=0)
    host.write(f"{place}/ports/1/pkeys", **{"0": "0xffff", "1": "0x8001", "2": "0x0000"})
    address = f"{'0000:' * 5}ffff:0a00:0001"
    gids = [LINK_LOCAL] * 2 + [address] * 2 if is_roce else [LINK_LOCAL]
    for index, gid in enumerate((*gids, EMPTY_GID, EMPTY_GID)):
        host.write(f"{place}/ports/1/gids", **{str(index): gid})
    for index in range(len(gids)):
        host.write(
            f"{place}/ports/1/gid_attrs/types", **{str(index): "RoCE v2" if index % 2 else "IB/RoCE v1"}
        )


def server(pairs=4, link_layer="InfiniBand"):
    """A GPU and an adapter on each switch, and a slower Ethernet card whose second port has no cable."""
    host = SimulatedHost()
    host.nvidia_driver()
    for top in range(0x10, 0x10 + 0x10 * pairs, 0x10):
        switch, below = [f"0000:{top:02x}:00.0", f"0000:{top + 1:02x}:00.0"], f"0000:{top + 2:02x}"
        host.gpu(f"0000:{top + 3:02x}:00.0", "NVIDIA H100", "10de:2330", bridges=[*switch, f"{below}:00.0"])
        bridges = [*switch, f"{below}:01.0"]
        with_details(host, host.mellanox(f"0000:{top + 4:02x}:00.0", 1, link_layer, bridges=bridges))
    for function, state in enumerate(("4: ACTIVE", "1: DOWN")):
        name = host.mellanox(f"0000:f1:00.{function}", 1, "Ethernet", bridges=["0000:f0:00.0"], state=state)
        with_details(host, name, "MT_0000000884")
        host.write(f"{entry(host, name)}/ports/1", rate="25 Gb/sec (1X EDR)")
    for node in host.nodes.values():
        node["mode"] = 0o666
    host.write(
        "/sys/class/dmi/id", product_uuid="0a0a0a0a-0000-4000-8000-00000000000a", product_name="Stand-in"
    )
    return with_links(host)


GPU, ADAPTER = "0000:23:00.0", "0000:24:00.0"


class Node:
    """The server as a running machine. Its second GPU and its second adapter are the ones that break."""

    def __init__(self, simulate, host=None):
        self.host = host or server()
        self.machine = simulate(self.host)
        install_libraries(self.machine)
        self.machine.set_policy('checks.verbs-provider = "ignore"\nchecks.memlock = "ignore"\n')
        self.machine.write("/dev/kmsg", "")
        self._undo = []
        self.nvml("")

    def nvml(self, says, every=""):
        nvml_reports(self.machine, self.host)
        lines = self.machine.path("/run/stand-in-nvml").read_text().split("\n")
        said = (f"{line} {every} {says * (GPU.upper() in line)}" for line in lines if line)
        self.machine.path("/run/stand-in-nvml.new").write_text("\n".join(said))
        self.machine.path("/run/stand-in-nvml.new").rename(self.machine.path("/run/stand-in-nvml"))

    def log(self, text, facility=0, age=0):
        """A plain file stands in for the kernel's log."""
        stamp = int((time.clock_gettime(time.CLOCK_BOOTTIME) - age) * 1e6)
        with self.machine.path("/dev/kmsg").open("a") as file:
            print(f"{8 * facility + 4},{stamp % 99999},{stamp},-;{text}", file=file)

    def xid(self, number, rest="pid=7, name=python3, Ch 00000008", **how):
        self.log(f"NVRM: Xid (PCI:{GPU[:-2]}): {number}, {rest}", **how)

    def set(self, bdf, file, value):
        path = self.machine.path(f"{self.host.functions[bdf]}/{file}")
        before = path.read_text()
        self._undo.append(lambda: path.write_text(before))
        path.write_text(f"{value}\n")

    def set_port(self, file, value):
        self.set(ADAPTER, f"infiniband/mlx5_1/ports/1/{file}", value)

    def remove(self, bdf):
        """Takes away all that the kernel has of a function."""
        function = self.host.functions[bdf]
        links = (path for path, target in self.host.links.items() if bdf in target and function not in path)
        for number, path in enumerate((function, *links, f"/proc/driver/nvidia/gpus/{bdf}")):
            if os.path.lexists(place := self.machine.path(path)):
                aside = self.machine.path(
                    f"{'/sys' if path.startswith('/sys') else '/proc/driver'}/.{bdf}-{number}"
                )
                shutil.move(place, aside)
                self._undo.append(lambda aside=aside, place=place: shutil.move(aside, place))

    def mend(self):
        while self._undo:
            self._undo.pop()()
        self.nvml("")
        self.xid(154, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)")

    def look(self):
        self.machine.devhook("monitor", "--once", check=True)

    def age(self, seconds):
        os.utime(self.machine.path(RECORD), (time.time() - seconds,) * 2)


class Fault(NamedTuple):
    device: str
    refuses: bool
    said: str
    cause: object


def _narrow(node):
    node.set(GPU, "current_link_width", 4)


def _no_address(node):
    for index in (2, 3):
        node.set_port(f"gids/{index}", EMPTY_GID)


# The labels are those of stepfun-ai/InfiniteHBD-Trace. Where each shows is model-labelled.
FAULTS = {
    "double-bit ECC": Fault(GPU, True, "uncorrected ECC error", lambda node: node.nvml("ecc 1 1")),
    "GPU unknown error": Fault(GPU, True, "it does not answer", lambda node: node.nvml("fails 999")),
    "link down": Fault(ADAPTER, False, "active", lambda node: node.set_port("state", "1: DOWN")),
    "narrow PCIe link": Fault(GPU, False, "has 4 lanes, and can have 16", _narrow),
    "GPU lost": Fault(GPU, True, "it has left the PCI bus", lambda node: node.remove(GPU)),
    "NIC lost": Fault(ADAPTER, True, "it has left the PCI bus", lambda node: node.remove(ADAPTER)),
    "Xid": Fault(GPU, True, "Xid 119", lambda node: node.xid(119)),
    "GID error": Fault(ADAPTER, False, "no GID for RoCE v1 over IPv4 and RoCE v2 over IPv4", _no_address),
    "slow NIC link": Fault(
        ADAPTER, False, "runs at 50 Gb/s", lambda node: node.set_port("rate", "50 Gb/sec")
    ),
    "nvidia-smi times out": Fault("every GPU", False, "no answer within", lambda node: node.nvml("hang")),
}
