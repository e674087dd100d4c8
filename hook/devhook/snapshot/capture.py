"""Take a snapshot: do all that devhook can do with a host, and keep what it looked at."""

from __future__ import annotations

import json
import os
import re
import stat
from contextlib import suppress
from typing import TYPE_CHECKING

from devhook.errors import BadInput
from devhook.health import device_findings
from devhook.host import Host, Stat
from devhook.inventory import Inventory, nvidia, pci, rdma, toolkit, vfio
from devhook.plan import make_plan
from devhook.plan.nvidia_support import add_support
from devhook.plan.planning import Planning
from devhook.plan.target import Target
from devhook.policy import Policy
from devhook.request import NVIDIA, Request
from devhook.snapshot import DENIALS, FORMAT, resolve

if TYPE_CHECKING:
    from devhook.schemas import Json

_GPU_FIELDS = ("Model", "GPU UUID", "Device Minor", "GPU Excluded", "Blacklisted")
_DRIVER_FILES = ("nvidia", "libnv", "libcuda", "libvdpau_nvidia")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
# udev can name a device after its MAC address or GUID: enx..., ibx..., rocex...
_ADDRESS_IN_NAME = re.compile(r"(?<=[a-z]x)[0-9a-f]{12,40}")


class Recorder(Host):
    def __init__(self, host: Host) -> None:
        self.host = host
        self.directories: set[str] = set()
        self.snapshot: Json = {"files": {}, "links": {}, "nodes": {}}

    def _note_link(self, path: str) -> str:
        if target := self.host.readlink(path):
            self.snapshot["links"][path] = target
        return target

    def realpath(self, path: str) -> str:
        return resolve(path, self._note_link)

    def readlink(self, path: str) -> str:
        return self._note_link(resolve(path, self._note_link, follow_last=False))

    def read(self, path: str) -> str:
        text = _relevant_text(path, self.host.read(path))
        root, configured, _ = path.partition("/etc/ld.so.conf.d/")
        if configured:
            # A site's other library directories can be named after its servers.
            directories = re.sub(r"#.*", "", text).split()
            text = "\n".join(
                d
                for d in directories
                if any(n.startswith(_DRIVER_FILES) for n in self.host.entries(root + d))
            )
        if text:
            self.snapshot["files"][self.realpath(path)] = text + "\n"
        return text

    def entries(self, path: str) -> list[str]:
        names = [name for name in self.host.entries(path) if _is_relevant_entry(path, name)]
        if path.endswith("/ld.so.conf.d"):
            names = [name for name in self.host.entries(path) if self.read(f"{path}/{name}")]
        for name in names:
            self.stat(f"{path}/{name}")
        self.stat(path)
        return names

    def stat(self, path: str) -> Stat | None:
        found, real = self.host.stat(path), self.realpath(path)
        if found is None:
            return None
        mode, uid, gid, device = found
        if stat.S_ISDIR(mode):
            self.directories.add(real)
        elif stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
            node = {"major": os.major(device), "minor": os.minor(device), "mode": stat.S_IMODE(mode)}
            kind = {"type": "block"} if stat.S_ISBLK(mode) else {}
            self.snapshot["nodes"].setdefault(real, {**node, "uid": uid, "gid": gid, **kind})
        else:
            self.snapshot["files"].setdefault(real, "")
        return found

    def denial(self, path: str, mode: int) -> int:
        code = self.host.denial(path, mode)
        for name in (name for name, denial in DENIALS.items() if denial == code):
            self.snapshot["nodes"][self.realpath(path)]["denied"] = name
        return code

    def is_off_bus(self, function: str) -> bool:
        if gone := self.host.is_off_bus(function):
            self.snapshot.setdefault("off_bus", []).append(function)
        return gone

    def ask_nvml(self, library: str) -> Json:
        self.snapshot["nvml"] = answer = self.host.ask_nvml(library)
        return answer


def _relevant_text(path: str, text: str) -> str:
    """Leave out the parts of a file that could say whose machine this is."""
    if path.endswith("/information"):
        return "\n".join(line for line in text.splitlines() if line.startswith(_GPU_FIELDS))
    if path in toolkit.CONFIGS:
        try:
            return "\n".join(f"{key} = {json.dumps(v)}" for key, v in toolkit.settings(text, path).items())
        except BadInput:
            return "The host's file is not valid."
    if path == f"{nvidia.PROC}/version":
        return "".join(re.findall(r"(?<!\S)\d+(?:\.\d+)+(?!\S)", text)[:1])
    if text.lstrip("\ufeff").startswith("<"):
        return re.sub(r"""(?s)<!--.*?-->|\s(?!busid|numaid|version)\w+=("[^"]*"|'[^']*')""", "", text)
    return text


def _is_relevant_entry(directory: str, name: str) -> bool:
    kernels = directory.startswith(("/sys/", "/proc/", "/dev/"))
    return kernels or directory.endswith("-linux-gnu/nvidia") or name.startswith(_DRIVER_FILES)


def capture(host: Host, policy: Policy) -> Json:
    recorder = Recorder(host)
    _look_at_everything(recorder, policy)
    tree = {
        section: dict(sorted(content.items())) if section in ("files", "links", "nodes") else content
        for section, content in recorder.snapshot.items()
    }
    snapshot = {
        "format": FORMAT,
        "directories": sorted(recorder.directories),
        **tree,
        "policy": policy.settings,
    }
    return _scrubbed(snapshot, keep=set(host.entries("/sys/bus/mdev/devices")))


def _look_at_everything(host: Host, policy: Policy) -> None:
    inventory = Inventory(host, policy.driver_root)
    for device in inventory.everything():
        device.details(host)
        pci.numa_node(host, device.bdf)
    rdma.connection_manager(host)
    rdma.idle_functions(host, inventory.adapters(), mellanox_only=True)
    vfio.control_nodes(host, [*inventory.vfio()])
    if policy.topology_file:
        host.read(policy.topology_file)
    device_findings(inventory, policy)
    channels = [name.removeprefix("channel") for name in host.entries("/dev/nvidia-caps-imex-channels")]
    env = {NVIDIA: "all", "NVIDIA_DRIVER_CAPABILITIES": "all", "NVIDIA_IMEX_CHANNELS": ",".join(channels)}
    env |= {f"NVIDIA_{switch}": "enabled" for switch in ("GDRCOPY", "GDS", "NVSWITCH")}
    env |= {f"NVIDIA_MIG_{role}_DEVICES": "all" for role in ("CONFIG", "MONITOR")}
    target, lenient = Target(), Policy({"nvidia": {"driver_root": policy.driver_root}})
    target.sys_admin = True
    with suppress(BadInput):
        make_plan(Request(env), inventory, lenient, target)
        if gpus := inventory.gpus():
            add_support(Planning(Request(env), inventory, lenient, target), gpus)


def _scrubbed(snapshot: Json, keep: set[str]) -> Json:
    """Number what identifies hardware, in an order that sorts as before. An mdev's UUID is only a name."""
    text = json.dumps(snapshot)
    uuids = sorted({uuid.lower() for uuid in _UUID.findall(text)} - keep)
    stand_ins = {uuid: f"00000000-0000-0000-0000-{number:012x}" for number, uuid in enumerate(uuids, 1)}
    text = _UUID.sub(lambda match: stand_ins.get(match[0].lower(), match[0]), text)
    addresses = sorted(set(_ADDRESS_IN_NAME.findall(text)))
    text = _ADDRESS_IN_NAME.sub(lambda match: f"{addresses.index(match[0]) + 1:012x}", text)
    scrubbed: Json = json.loads(text)
    return scrubbed
