"""What the hook leaves for `ps`, `metrics` and `why`. This half writes grants, on the success path."""

from __future__ import annotations

import os
import stat

from devhook.files import write_atomically
from devhook.linux import process
from devhook.temporaries import sweep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devhook.container import Container
    from devhook.inventory.model import Device

FORMAT = 1
ROOT_STORE = "/run/devhook"
# What comes before and after a user's uid. The first is there only if the admin has made it, and the last is
# for batch jobs, which have no login session.
USER_STORES = (("/run/devhook-users/", ""), ("/run/user/", "/devhook"), ("/tmp/devhook-", ""))


def stores_of(uid: int) -> list[str]:
    return [ROOT_STORE] if uid == 0 else [f"{before}{uid}{after}" for before, after in USER_STORES]


def own_directory(kind: str) -> str:
    """Made if need be, and checked to be ours alone. The whole store is rid of half-written records."""
    for store in stores_of(process.real_uid()):
        try:
            for path in (store, f"{store}/{kind}"):
                try:
                    os.mkdir(path, 0o700)
                except FileExistsError:
                    found = os.lstat(path)
                    if (
                        not stat.S_ISDIR(found.st_mode)
                        or found.st_uid != os.geteuid()
                        or found.st_mode & 0o022
                    ):
                        raise
            for each_kind in os.listdir(store):
                sweep(f"{store}/{each_kind}")
            return path
        except OSError:
            continue
    raise OSError(0, "there is no directory for records")


def record_grant(container: Container, devices: list[Device], source: str) -> None:
    """A record lapses with its process, and a later start removes it. Failing to write one stops nothing."""
    if not devices:
        return
    # A MIG instance comes with its GPU's node, and holds only its part.
    divided = {device.bdf for device in devices if device.kind == "mig"}
    devices = [device for device in devices if device.kind != "gpu" or device.bdf not in divided]
    try:
        mounts = process.namespace(container.pid, "mnt")
        cgroup = process.device_cgroup(container.pid)
        record = {
            "format": FORMAT,
            "id": container.name[:256],
            "pid": container.pid,
            "start_time": process.start_time(container.pid),
            "mount_namespace": mounts,
            "cgroup": cgroup,
            "own_cgroup": cgroup != process.device_cgroup("self"),
            "labels": {name: value[:256] for name, value in container.labels.items() if value},
            "devices": [{"kind": device.kind, "name": device.name, "bdf": device.bdf} for device in devices],
        }
        directory = own_directory("grants")
        # A Slurm job outlives this pid. Its record goes when the kernel reuses its namespace's number.
        owner = f"job{mounts}" if container.labels.get("slurm_job") else str(container.pid)
        name = "".join(c if c.isascii() and c.isalnum() else "_" for c in source[:80])
        write_atomically(f"{directory}/{owner}-{name}.json", to_json(record), 0o600)
        for entry in os.listdir(directory):
            pid = entry.partition("-")[0]
            if pid.isdecimal() and not os.access(f"/proc/{pid}", os.F_OK):
                os.unlink(f"{directory}/{entry}")
    except OSError:
        pass


def to_json(value: object) -> str:
    """Importing json would add a third to an enroot start."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{to_json(key)}: {to_json(member)}" for key, member in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(to_json, value)) + "]"
    if isinstance(value, str):
        if not value.isprintable() or '"' in value or "\\" in value:
            value = "".join(
                f"\\u{ord(c):04x}" if c < " " or c in '"\\' or "\ud800" <= c < "\ue000" else c for c in value
            )
        return f'"{value}"'
    return str(value).lower()
