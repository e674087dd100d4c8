"""Write down which devices a container holds."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress

from devhook.linux import process
from devhook.linux.files import write_atomically
from devhook.model.device import Device
from devhook.records import stores


def record_grant(
    name: str, pid: int, labels: Mapping[str, str], devices: Sequence[Device], source: str, witness: int = 0
) -> None:
    """A record lapses with its process, and a later start removes it. Failing to write one stops nothing.

    `witness` is another of the container's processes, for one that cannot be looked into yet.
    """
    if not devices:
        return
    # A part of a device comes with the whole one's node, and holds only its part.
    divided = {key for device in devices for key in device.part_of}
    with suppress(OSError):
        mounts, cgroup = process.namespace(witness or pid, "mnt"), process.device_cgroup(pid)
        record = {
            "format": stores.FORMAT,
            "id": name[:256],
            "pid": pid,
            "start_time": process.start_time(pid),
            "mount_namespace": mounts,
            "cgroup": cgroup,
            "own_cgroup": cgroup != process.device_cgroup("self"),
            "labels": {key: value[:256] for key, value in labels.items() if value},
            "devices": [
                {"kind": d.kind, "name": d.name, "bdf": d.bdf} for d in devices if d.name not in divided
            ],
        }
        directory = stores.own_directory("grants")
        # A Slurm job outlives this pid. Its record goes when the kernel reuses its namespace's number.
        owner = f"job{mounts}" if labels.get("slurm_job") else str(pid)
        suffix = "".join(c if c.isascii() and c.isalnum() else "_" for c in source[:80])
        write_atomically(f"{directory}/{owner}-{suffix}.json", json.dumps(record), 0o600)
        for entry in os.listdir(directory):
            writer = entry.partition("-")[0]
            if writer.isdecimal() and not os.access(f"/proc/{writer}", os.F_OK):
                os.unlink(f"{directory}/{entry}")
