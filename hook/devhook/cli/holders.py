"""`ps`, `why` and `metrics`: commands that read what the hook has recorded."""

import sys
from argparse import Namespace
from collections import Counter

from devhook.cli.common import open_leniently, print_json, print_table
from devhook.errors import DONE, REFUSED, BadInput, printable
from devhook.files import write_atomically
from devhook.host import Host
from devhook.inventory import Inventory
from devhook.records.holders import Holder, current_holders
from devhook.records.refusals import KEPT, recent_refusals


def run_ps(options: Namespace) -> int:
    holders = current_holders(Inventory(Host()))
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
    print_table(["CONTAINER", "UID", "PID", "POD OR JOB", "DEVICES (* shared)"], rows)
    return DONE


def _workload(labels: dict[str, str]) -> str:
    if "slurm_job" in labels:
        return f"job {labels['slurm_job']}"
    return "/".join(labels[name] for name in ("namespace", "pod", "container") if name in labels)


def _as_json(holder: Holder, shared: set[tuple[str, str, str]]) -> object:
    return {
        "id": holder.id,
        "uid": holder.uid,
        "pid": holder.pid,
        "cgroup": holder.cgroup,
        **{name: holder.labels.get(name) for name in ("namespace", "pod", "container", "slurm_job")},
        "devices": [
            {"kind": d[0], "name": d[1], "bdf": d[2] or None, "shared": d in shared} for d in holder.devices
        ],
    }


def run_why(options: Namespace) -> int:
    records = recent_refusals()
    matches = [r for r in records if r["id"] == options.id] or [
        r for r in records if r["id"].startswith(options.id)
    ]
    if options.json:
        print_json({"refusals": matches[-1:]})
    elif matches:
        last = matches[-1]
        lines = [f"Recorded by uid {last['uid']} at {last['time']}", *last["message"].split("\n")]
        print(*map(printable, lines), sep="\n")
    else:
        which = f" of {printable(options.id)}" if options.id else ""
        print(
            f"devhook: no refusal{which} is recorded; each user's last {KEPT} are kept",
            file=sys.stderr,
        )
    return DONE if matches else REFUSED


def run_metrics(options: Namespace) -> int:
    from devhook.metrics import output
    from devhook.metrics.collector import DeviceCollector

    if options.json and (options.listen or options.textfile):
        raise BadInput("--json prints, and so does not go with --listen or --textfile")
    collector = DeviceCollector(lambda: open_leniently(options), options.host is None, options.idle_watts)
    if options.listen:
        # Now, so that bad input stops the server, and no module is left to load after an upgrade.
        output.as_text(collector)
        output.serve(collector, options.listen)
    elif options.textfile:
        write_atomically(options.textfile, output.as_text(collector))
    elif options.json:
        print_json(output.as_json(collector))
    else:
        print(output.as_text(collector), end="")
    return DONE
