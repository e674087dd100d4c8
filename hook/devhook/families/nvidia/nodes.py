"""The driver's nodes. It leaves them to nvidia-modprobe, so a missing one may only need to be made."""

import os

from devhook.families.nvidia import OTHER_ROOTS
from devhook.host import Host
from devhook.host.nodes import character_major, read_node
from devhook.linux.child import SYSTEM_DIRECTORIES
from devhook.model.device import READ_WRITE, Node

PROC = "/proc/driver/nvidia"
MAJOR = 195


class Nodes:
    def __init__(self, host: Host, driver_root: str, surveying: bool) -> None:
        self.host, self._surveying = host, surveying
        self._roots = ("", *(OTHER_ROOTS if driver_root == "/" else [driver_root.rstrip("/")]))

    def made(
        self,
        path: str,
        numbers: str,
        *arguments: str,
        witness: tuple[str, str] | None = None,
        access: int = READ_WRITE,
    ) -> Node:
        remedy = " ".join(["nvidia-modprobe", *arguments])
        node = read_node(self.host, path, numbers, remedy, witness, access=access)
        # The GPU Operator's driver has its nodes in its own root, from where its runtime gives them.
        for root in self._roots[1:] if node.absent and self._surveying else ():
            if not (
                theirs := read_node(self.host, root + path, numbers, remedy, witness, access=access)
            ).fault:
                return theirs._replace(path=path)
        if node.fault and (program := self._modprobe()):
            return node._replace(made_by=(program, *arguments))
        return node

    def _modprobe(self) -> str:
        paths = (
            f"{root}{directory}/nvidia-modprobe" for root in self._roots for directory in SYSTEM_DIRECTORIES
        )
        return next(filter(self.host.stat, paths), "")

    def uvm(self, path: str, minor: int) -> Node:
        major = character_major(self.host, "nvidia-uvm")
        return self.made(
            path, f"{major}:{minor}", "-u", "-c", "0", witness=("/proc/devices", f"{major} nvidia-uvm")
        )

    def capability(self, name: str) -> Node:
        file = f"{PROC}/capabilities/{name}"
        minor = fields(self.host.read(file)).get("DeviceFileMinor", "")
        numbers, witness = (
            f"{character_major(self.host, 'nvidia-caps')}:{minor}",
            (file, f"DeviceFileMinor: {minor}"),
        )
        return self.made(
            f"/dev/nvidia-caps/nvidia-cap{minor}", numbers, "-f", file, witness=witness, access=os.R_OK
        )


def fields(text: str) -> dict[str, str]:
    return {
        key.strip(): value.strip() for key, _, value in (line.partition(":") for line in text.splitlines())
    }
