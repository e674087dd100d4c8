"""`ps`."""

from argparse import Namespace
from collections import Counter

from devhook.cli.printing import print_json, print_table
from devhook.errors import DONE
from devhook.host import Host
from devhook.inventory import Inventory
from devhook.model.holder import Holder
from devhook.records.holders import current_holders


def run(options: Namespace) -> int:
    holders = current_holders(Inventory(Host()).everything)
    shared = {device for device, count in Counter(d for h in holders for d in h.devices).items() if count > 1}
    if options.json:
        print_json({"containers": [_as_json(holder, shared) for holder in holders]})
        return DONE
    rows = [
        (
            holder.id[:12] if len(holder.id) == 64 else holder.id,
            holder.uid,
            holder.pid,
            _workload(holder.labels),
            " ".join(device[1] + "*" * (device in shared) for device in holder.devices),
        )
        for holder in holders
    ]
    print_table(["CONTAINER", "UID", "PID", "POD, JOB OR NAME", "DEVICES (* shared)"], rows)
    return DONE


def _workload(labels: dict[str, str]) -> str:
    if "slurm_job" in labels:
        return f"job {labels['slurm_job']}"
    pod = "/".join(labels[name] for name in ("namespace", "pod", "container") if name in labels)
    return labels.get("name", pod)


def _as_json(holder: Holder, shared: set[tuple[str, str, str]]) -> object:
    return {
        "id": holder.id,
        "uid": holder.uid,
        "pid": holder.pid,
        "cgroup": holder.cgroup,
        **{name: holder.labels.get(name) for name in ("name", "namespace", "pod", "container", "slurm_job")},
        "devices": [
            {"kind": d[0], "name": d[1], "bdf": d[2] or None, "shared": d in shared} for d in holder.devices
        ],
    }
