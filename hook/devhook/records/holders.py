"""Who holds which device now: the grant records whose containers still run."""

from __future__ import annotations

import fcntl
import os
import re
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from devhook.files import ABSENT, list_directory, read_attribute
from devhook.inventory import Inventory
from devhook.linux import process
from devhook.linux.rooted import Root
from devhook.records.stores import read_records, visible_users
from devhook.schemas.stored import GRANT

if TYPE_CHECKING:
    from devhook.schemas import Json

_NS_GET_OWNER_UID = 0xB704


@dataclass(eq=False)
class Holder:
    id: str
    uid: int
    pid: int
    mount_namespace: int
    cgroup: str
    own_cgroup: bool
    labels: dict[str, str]
    # Kind, name and BDF.
    devices: list[tuple[str, str, str]] = field(default_factory=list)

    def contains(self, pid: int) -> bool:
        if self.own_cgroup:
            with suppress(*ABSENT):
                return f"{process.device_cgroup(pid)}/".startswith(f"{self.cgroup}/")
            return False
        return _mount_namespace(pid) == self.mount_namespace and (self.uid == 0 or _belongs_to(pid, self.uid))


def current_holders(inventory: Inventory) -> list[Holder]:
    holders: dict[tuple[int, int], Holder] = {}
    for uid in visible_users():
        for record in read_records(uid, "grants", GRANT):
            if pid := _living_process(record, uid):
                found = (
                    _trusted(record, uid, pid)
                    if uid == process.real_uid()
                    else _checked(record, uid, pid, inventory)
                )
                if found:
                    # A container has a record for its variables, and one for each CDI device.
                    holder = holders.setdefault((uid, pid), found)
                    holder.devices = list(dict.fromkeys(holder.devices + found.devices))
    return sorted(holders.values(), key=lambda holder: (holder.id, holder.pid))


def _living_process(record: Json, uid: int) -> int:
    started = process.start_time(record["pid"])
    if started and started == record["start_time"]:
        return int(record["pid"])
    if not record["labels"].get("slurm_job"):
        return 0
    # pyxis lets enroot's own process go once the job's tasks have joined its namespaces.
    pids = (int(name) for name in list_directory("/proc") if name.isdecimal())
    inside = (
        pid for pid in pids if _mount_namespace(pid) == record["mount_namespace"] and _belongs_to(pid, uid)
    )
    # Those tasks are older than enroot, and a job that gets the namespace's number next is younger.
    return next((pid for pid in inside if 0 < process.start_time(pid) <= record["start_time"]), 0)


def _trusted(record: Json, uid: int, pid: int) -> Holder:
    devices = [(device["kind"], device["name"], device["bdf"]) for device in record["devices"]]
    place = record["mount_namespace"], record["cgroup"], record["own_cgroup"]
    return Holder(record["id"], uid, pid, *place, record["labels"], devices)


def _checked(record: Json, uid: int, pid: int, inventory: Inventory) -> Holder | None:
    """Another user's record is only a hint of where to look. All but its id is taken from the kernel."""
    if not _belongs_to(pid, uid) or _mount_namespace(pid) in (
        _mount_namespace(1),
        _mount_namespace(os.getpid()),
    ):
        return None
    job = _slurm_job(read_attribute(f"/proc/{pid}/cgroup"))
    labels = {"slurm_job": job} if job else {}
    holder = Holder(
        record["id"][:256], uid, pid, _mount_namespace(pid), process.device_cgroup(pid), False, labels
    )
    claimed = {(device["kind"], device["name"]) for device in record["devices"]}
    with suppress(OSError):
        root = Root(os.open(f"/proc/{pid}/root", os.O_PATH))
        try:
            for device in inventory.everything():
                if (device.kind, device.name) in claimed and device.nodes:
                    found = root.stat(device.nodes[0].path)
                    if found and not device.nodes[0].mismatch(found.st_mode, found.st_rdev):
                        holder.devices.append((device.kind, device.name, device.bdf))
        finally:
            os.close(root.fd)
    return holder if holder.devices else None


def _slurm_job(cgroups: str) -> str:
    match = re.search(
        r"(?m)(?:^|:)/(?:system\.slice/[^/]*slurmstepd\.scope|slurm[^/]*/uid_\d+)/job_(\d+)", cgroups
    )
    return match[1] if match else ""


def _mount_namespace(pid: int) -> int:
    try:
        return process.namespace(pid, "mnt")
    except OSError:
        return -1


def _belongs_to(pid: int, uid: int) -> bool:
    if process.status(pid).get("Uid", [""])[0] == str(uid):
        return True
    # A rootless container's processes have subordinate ids, in a namespace that the user owns.
    with suppress(OSError), open(f"/proc/{pid}/ns/user", "rb") as namespace:
        return bool(struct.unpack("I", fcntl.ioctl(namespace, _NS_GET_OWNER_UID, bytes(4)))[0] == uid)
    return False
