"""`why`."""

import re
import sys
from argparse import Namespace
from contextlib import suppress
from datetime import datetime, timedelta

from devhook.cli.printing import print_json
from devhook.errors import DONE, REFUSED, printable
from devhook.model import Json
from devhook.records.history import recent_messages
from devhook.records.messages import KEPT, REFUSALS, RUNNING, WARNINGS

# A container has a hook for its variables and one for each CDI device, which run within this of each other.
_SAME_START = timedelta(seconds=10)
_JOB = re.compile(r"[0-9]{1,10}(_[0-9]{1,10})?(\.[0-9]{1,10})?")


def run(options: Namespace) -> int:
    refusals, warnings = _of(options.id)
    if is_job := bool(_JOB.fullmatch(options.id)):
        nodes, kept = ("", []) if refusals else _from_slurm(options.id)
        refusals += kept
    if "/" in options.id:
        refusals, warnings = _each_once(refusals), _each_once(warnings)
    else:
        since = [record for record in warnings if RUNNING in record["labels"]]
        at_start = _of_last_start([record for record in warnings if RUNNING not in record["labels"]])
        is_last = not options.id and warnings[-1:] == since[-1:]
        refusals, warnings = refusals[-1:], since[-1:] if is_last else at_start + since * bool(options.id)
    if options.json:
        print_json({"refusals": refusals, "warnings": warnings})
        return DONE if refusals or warnings else REFUSED
    # With no id, the question is about the last refusal, and another container's warnings would mislead.
    shown = refusals + warnings if options.id else refusals or warnings
    for record in sorted(shown, key=lambda record: record["time"]):
        what = "Recorded" if record in refusals else f"{record['id']} started with warnings, recorded"
        what = f"{record['id']} was warned while it ran, recorded" if RUNNING in record["labels"] else what
        lines = [f"{what} by uid {record['uid']} at {record['time']}", *record["message"].split("\n")]
        print(*map(printable, lines), sep="\n")
    if not shown:
        which = f" of {printable(options.id)}" if options.id else ""
        print(
            f"devhook: no refusal{which} is recorded, nor a warning; each user's last {KEPT} are kept",
            file=sys.stderr,
        )
        if "/" in options.id:
            print("devhook: records stay on the node; `kubectl get pod -o wide` names it", file=sys.stderr)
        elif is_job:
            where = (
                f"job {options.id} ran on {nodes}"
                if nodes
                else "if that is a Slurm job, find its node with sacct"
            )
            print(printable(f"devhook: the rest stays on the node; {where}, and ask there"), file=sys.stderr)
    return DONE if refusals or warnings else REFUSED


def _from_slurm(name: str) -> tuple[str, list[Json]]:
    from devhook.slurm.comments import kept_refusals

    job, _, step = name.partition(".")
    nodes, kept = kept_refusals(job)
    return nodes, [record for record in kept if step in ("", record["labels"].get("slurm_step"))]


def _of(container: str) -> list[list[Json]]:
    """Returns its refusals and its warnings. A name such as "db" may also be how another's id starts."""
    kinds = [recent_messages(kind, container) for kind in (REFUSALS, WARNINGS)]
    named = [[r for r in records if container in (r["id"], *_known_names(r))] for records in kinds]
    return named if any(named) else [[r for r in each if r["id"].startswith(container)] for each in kinds]


def _job_names(record: Json) -> list[str]:
    job, step = (record["labels"].get(label, "") for label in ("slurm_job", "slurm_step"))
    array, task = (record["labels"].get(f"slurm_array_{part}", "") for part in ("job", "task"))
    names = filter(None, (job, array and f"{array}_{task}"))
    return [each for name in names for each in (name, f"{name}.{step}")]


def _known_names(record: Json) -> list[str]:
    namespace, pod, name = (record["labels"].get(label, "") for label in ("namespace", "pod", "name"))
    return [*_job_names(record), *filter(None, (pod and f"{namespace}/{pod}", name))]


def _each_once(records: list[Json]) -> list[Json]:
    """A pod has several containers, and the kubelet starts each again and again."""
    return list({str(record["problems"]): record for record in records}.values())


def _of_last_start(records: list[Json]) -> list[Json]:
    def is_of_last(record: Json) -> bool:
        last = records[-1]
        with suppress(ValueError, TypeError):
            gap = datetime.fromisoformat(last["time"]) - datetime.fromisoformat(record["time"])
            return (record["id"], record["uid"]) == (last["id"], last["uid"]) and gap < _SAME_START
        return False

    return list({record["message"]: record for record in filter(is_of_last, records)}.values())
