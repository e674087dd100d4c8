"""A job's last refusal, kept in one of its comments, where `why` finds it from any machine of the cluster."""

import re
from collections.abc import Mapping, Sequence

from devhook.errors import Problem, printable, shorten
from devhook.model import Json
from devhook.records import stores
from devhook.records.messages import now
from devhook.slurm import control
from devhook.slurm.allocation import part_about, scontrol
from devhook.slurm.job_output import own_share

# The job's user may write the first, and only root the second.
USERS, ADMINS = "Comment", "AdminComment"
# Slurm takes 1,024 bytes, and its tools show a comment on one line.
_MAX_BYTES, _BREAK = 1000, " // "
_TIME_LIMIT = 2
_KEPT = re.compile(r"devhook at (\S+) on (\S+?)(?: in step ([0-9]+))?: (.+)")


def keep_refusal(
    summary: str, problems: Sequence[Problem], context: Mapping[str, str], env: Mapping[str, str]
) -> None:
    # One turn for all that is wrong, or each check would bring three more calls to the controller.
    causes = sorted(problems, key=lambda problem: not problem.device) or [Problem("", summary, "", "set-up")]
    if own_share(causes[:1], env, ".refusal"):
        headline = printable(f"devhook: refusing to start {shorten(context['container'], 64)}: {summary}")
        keep(USERS, [headline, *(line for each in problems[:8] for line in each.lines())], context, env)


def keep(field: str, lines: Sequence[str], context: Mapping[str, str], env: Mapping[str, str]) -> None:
    """A comment that anyone else has written is left as it is."""
    job, step = context["slurm_job"], context.get("slurm_step", "")
    if not (job.isdecimal() and (shown := part_about(job, scontrol(["show", "job", job], env, _TIME_LIMIT)))):
        return
    if (present := re.search(rf"(?m)^\s*{field}=(.*\S)", shown)) and not _KEPT.fullmatch(present[1]):
        return
    where = f"{context['node']} in step {step}" if step.isdecimal() else context["node"]
    text = printable(f"devhook at {now()} on {where}: {_BREAK.join(lines)}").encode()
    text = text if len(text) <= _MAX_BYTES else text[: _MAX_BYTES - 3] + b"..."
    # Given the id of an array's last job, or of a heterogeneous job's first, scontrol would change them all.
    array = re.search(r"ArrayJobId=([0-9]+) ArrayTaskId=([0-9]+)\s", shown)
    part = re.search(r"HetJobId=([0-9]+) HetJobOffset=([0-9]+)\s", shown)
    name = "_".join(array.groups()) if array else "+".join(part.groups()) if part else job
    scontrol(["update", f"JobId={name}", f"{field}={text.decode(errors='ignore')}"], env, _TIME_LIMIT)


def kept_refusals(job: str) -> tuple[str, list[Json]]:
    """Returns the nodes on which the job has run, and its refusals in the form of records, oldest first."""
    runs, records = control.about_job(job), []
    for _, user, *comments in runs:
        for uid, comment in zip((0, int(user)), comments, strict=True):
            if kept := _KEPT.fullmatch(comment.strip()):
                time, node, step, text = kept.groups()
                labels = {"slurm_job": job, "node": node} | ({"slurm_step": step} if step else {})
                origin = f"\n  on {node}, as Slurm keeps it"
                said: Json = {"time": time, "message": text.replace(_BREAK, "\n") + origin, "problems": []}
                records.append(
                    {"format": stores.FORMAT, "id": f"job {job}", **said, "labels": labels, "uid": uid}
                )
    nodes = dict.fromkeys(run[0].strip() for run in runs if " " not in run[0].strip())
    return ",".join(filter(None, nodes)), sorted(records, key=lambda record: record["time"])
