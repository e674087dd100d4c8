"""Who holds which device now: the grant records whose containers still run."""

import fcntl
import os
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache

from devhook.linux import process
from devhook.linux.files import ABSENT, list_directory, read_attribute
from devhook.linux.rooted import Root
from devhook.model import Json
from devhook.model.device import Device
from devhook.model.holder import Holder
from devhook.records.reading import read_records, remove_record, visible_users
from devhook.records.schemas import GRANT

_MAX_TRUSTED = 256


def _owner_uid_request(machine: str) -> int:
    """NS_GET_OWNER_UID. Some architectures have a bit for an ioctl that declares no direction."""
    return 0xB704 | (1 << 29 if machine.startswith(("ppc", "mips", "sparc", "alpha")) else 0)


def current_holders(read_devices: Callable[[], Sequence[Device]], on_trust: bool = False) -> list[Holder]:
    """Removes the records of jobs that have ended. Devices are read only to check another user's record.

    `on_trust` takes that record's word for its devices, since one that is broken cannot be checked.
    """
    devices, me = cache(read_devices), process.real_uid()
    found = [(uid, stored) for uid in visible_users() for stored in read_records(uid, "grants", GRANT)]
    firsts = [_first_process(stored.record) for _, stored in found]
    # Read only now, so that it has the tasks of every job whose first process was seen to have gone.
    members = cache(_by_mount_namespace)
    holders: dict[tuple[int, int], Holder] = {}
    for (uid, stored), pid in zip(found, firsts, strict=True):
        record = stored.record
        if not pid and record["labels"].get("slurm_job") and not (pid := _task_of(record, uid, members())):
            remove_record(uid, "grants", stored)
        if pid and (
            holder := _trusted(record, uid, pid)
            if uid == me
            else _checked(record, uid, pid, devices(), on_trust)
        ):
            # A container has a record for its variables, and one for each CDI device.
            first = holders.get((uid, pid), holder)
            holders[uid, pid] = first._replace(devices=tuple(dict.fromkeys(first.devices + holder.devices)))
    return sorted(holders.values(), key=lambda holder: (holder.id, holder.pid))


def owner_of(holders: Sequence[Holder], pid: int) -> Holder | None:
    # Root's records come first, so that no user's record can claim a process from them.
    ordered = sorted(holders, key=lambda holder: (holder.uid, -len(holder.cgroup)))
    return next((holder for holder in ordered if _contains(holder, pid)), None)


def _contains(holder: Holder, pid: int) -> bool:
    if holder.own_cgroup:
        with suppress(*ABSENT):
            return f"{process.device_cgroup(pid)}/".startswith(f"{holder.cgroup}/")
        return False
    return _mount_namespace(pid) == holder.mount_namespace and (
        holder.uid == 0 or _belongs_to(pid, holder.uid)
    )


def _first_process(record: Json) -> int:
    started = process.start_time(record["pid"])
    return record["pid"] if started and started == record["start_time"] else 0


def _by_mount_namespace() -> dict[int, list[int]]:
    members: dict[int, list[int]] = {}
    for pid in map(int, filter(str.isdecimal, list_directory("/proc"))):
        members.setdefault(_mount_namespace(pid), []).append(pid)
    return members


def _task_of(record: Json, uid: int, members: Mapping[int, list[int]]) -> int:
    """pyxis lets enroot's own process go once the job's tasks have joined its namespaces."""
    inside = (pid for pid in members.get(record["mount_namespace"], ()) if _belongs_to(pid, uid))
    # Those tasks are older than enroot, and a job that gets the namespace's number next is younger.
    return next((pid for pid in inside if 0 < process.start_time(pid) <= record["start_time"]), 0)


def _trusted(record: Json, uid: int, pid: int) -> Holder:
    devices = tuple((device["kind"], device["name"], device["bdf"]) for device in record["devices"])
    place = record["mount_namespace"], record["cgroup"], record["own_cgroup"]
    return Holder(record["id"], uid, pid, *place, record["labels"], devices)


def _checked(record: Json, uid: int, pid: int, devices: Sequence[Device], on_trust: bool) -> Holder | None:
    """Another user's record is only a hint of where to look. All but its names is from the kernel."""
    if not _belongs_to(pid, uid) or _mount_namespace(pid) in (
        _mount_namespace(1),
        _mount_namespace(os.getpid()),
    ):
        return None
    job = _slurm_job(read_attribute(f"/proc/{pid}/cgroup"), record["labels"].get("slurm_job", ""))
    said = {"slurm_job": job, "name": record["labels"].get("name", "")[:256]}
    labels = {key: value for key, value in said.items() if value}
    holder = Holder(
        record["id"][:256], uid, pid, _mount_namespace(pid), process.device_cgroup(pid), False, labels
    )
    if on_trust:
        return holder._replace(devices=_trusted(record, uid, pid).devices[:_MAX_TRUSTED])
    claimed = {(device["kind"], device["name"]) for device in record["devices"]}
    held = []
    with suppress(OSError):
        root = Root(os.open(f"/proc/{pid}/root", os.O_PATH))
        try:
            for device in devices:
                if (device.kind, device.name) in claimed and device.nodes:
                    found = root.stat(device.nodes[0].path)
                    if found and not device.nodes[0].mismatch(found.st_mode, found.st_rdev):
                        held.append((device.kind, device.name, device.bdf))
        finally:
            os.close(root.fd)
    return holder._replace(devices=tuple(held)) if held else None


def _slurm_job(cgroups: str, claimed: str) -> str:
    """Slurm's cgroups can be at any depth, but below user@ a user can name cgroups as they please."""
    top = r"(?m)^(?:(?!/user@)[^\n])*/(?:[^/\n]*slurmstepd\.scope|slurm[^/\n]*/uid_\d+)"
    match = re.search(rf"{top}/(?:job_(\d+)|s[0-9A-Z]{{13}}/)", cgroups)
    # From Slurm 26.05 the path has a SLUID, which does not tell the job's id. There the record is believed.
    return (match[1] or (claimed[:20] if claimed.isdecimal() else "")) if match else ""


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
        owner = fcntl.ioctl(namespace, _owner_uid_request(os.uname().machine), bytes(4))
        return bool(struct.unpack("I", owner)[0] == uid)
    return False
