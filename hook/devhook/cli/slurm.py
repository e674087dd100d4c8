"""`slurm prolog` and `slurm health`. Only a faulty device gives status 1, since Slurm drains for that."""

import os
from argparse import Namespace
from contextlib import suppress

from devhook.errors import DONE, REFUSED, BadInput, explain, printable
from devhook.linux.child import run_in_child
from devhook.monitor.draining import judge_node
from devhook.report import journal
from devhook.slurm import control, labels_of

# Node Health Check drains a node whose checks take 30 seconds.
_TIME_LIMIT = 25


def run(options: Namespace) -> int:
    if options.role == "uses":
        return _print_uses()
    try:
        reason, mended, warnings = run_in_child(lambda: _judge(options), _TIME_LIMIT)
    except OSError as error:
        _log("warning", f"devhook: slurm {options.role} does nothing: {explain(error)}")
        return DONE
    for warning in warnings:
        _log("warning", warning)
    if reason:
        print(reason)
        journal.send("error", reason, _context())
    if reason and options.role == "prolog":
        _tell_user(reason)
    try:
        if reason and not options.no_drain:
            control.drain(reason)
        elif mended and options.role == "health" and not options.no_drain and control.resume(mended):
            _log("info", "devhook: the devices are whole again, so the node is resumed")
    except OSError as error:
        _log("warning", f"devhook: cannot tell Slurm: {explain(error)}")
    return REFUSED if reason else DONE


def _print_uses() -> int:
    """Status 1 says that this node would be drained, or its containers fail, if devhook were removed."""
    from devhook.slurm.site import Site, is_node

    for line in (uses := Site().uses() if is_node() else []):
        print(printable(line))
    return REFUSED if uses else DONE


def _judge(options: Namespace) -> tuple[str, tuple[str, ...], list[str]]:
    # Stuck in a driver, this process outlives its time limit, and the caller waits for these to close.
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    try:
        return judge_node(options.expect, os.environ if options.role == "prolog" else None)
    except BadInput as error:
        raise OSError(0, str(error)) from None


def _tell_user(reason: str) -> None:
    """Slurm itself says only that the prolog failed."""
    from devhook.records.messages import record_refusal
    from devhook.slurm.comments import ADMINS, keep

    context = {"node": control.node_name(), **labels_of(os.environ)}
    if (job := context.get("slurm_job", "")).isdecimal():
        text = printable(f"{reason}; so job {job} cannot start on {context['node']}")
        with suppress(OSError):
            control.tell_job(job, text)
        record_refusal({**context, "container": f"job {job}"}, text, [])
        keep(ADMINS, [text], context, os.environ)


def _context() -> dict[str, str]:
    return {"slurm_job": os.environ.get("SLURM_JOB_ID", ""), "node": os.environ.get("SLURMD_NODENAME", "")}


def _log(level: str, message: str) -> None:
    journal.send(level, printable(message), _context())
    journal.echo(printable(message))
