"""Slurm's own commands."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from devhook.linux.child import SYSTEM_DIRECTORIES, callers_environment, run_program
from devhook.slurm.allocation import SLURM_DIRECTORY

# A reason that starts so is devhook's own.
MARK = "devhook: "
_BETWEEN = "\x01"
_TIME_LIMIT, _NOTIFY_TIME_LIMIT = 8, 1


class NodeState(NamedTuple):
    # Such as IDLE and DRAIN.
    flags: set[str]
    reason: str


def _run(name: str, *arguments: str, time_limit: float = _TIME_LIMIT) -> str:
    # slurmd gives its scripts no PATH.
    places = (os.environ.get("PATH", ""), *SYSTEM_DIRECTORIES, SLURM_DIRECTORY)
    paths = (f"{directory}/{name}" for directory in ":".join(places).split(":") if directory)
    if not (program := next((p for p in paths if os.path.isfile(p) and os.access(p, os.X_OK)), "")):
        raise OSError(0, "not found", name)
    status, output = run_program([program, *arguments], time_limit, callers_environment())
    if status:
        raise OSError(0, output or f"exit status {status}", name)
    return output


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename.partition(".")[0]


def _state() -> NodeState:
    shown = _run("scontrol", "show", "node", node_name())
    if not (state := re.search(r"(?<!\w)State=(\S+)", shown)):
        raise OSError(0, "it shows no state for this node", "scontrol")
    # Slurm adds who set the reason, and when.
    reason = re.search(r"(?m)^\s*Reason=(.*?)(?: \[[^\]]*\])?$", shown)
    return NodeState(set(re.findall(r"[A-Z_]+", state[1])), reason[1] if reason else "")


def drain(reason: str) -> None:
    """A node that someone else has taken out of service is left as it is."""
    state = _state()
    # The reason tells nothing here, since Slurm can keep the last one of a node that is back in service.
    is_free = state.flags.isdisjoint(("DRAIN", "DOWN", "FAIL"))
    if is_free or (state.reason.startswith(MARK) and state.reason != reason):
        _run("scontrol", "update", f"nodename={node_name()}", "state=drain", f"reason={reason}")


def resume(mended: tuple[str, ...]) -> bool:
    """Only if the reason starts with one of these."""
    state = _state()
    # An admin's request for a reboot keeps our reason, and resuming would cancel it.
    is_held = any(flag.startswith(("DOWN", "REBOOT")) for flag in state.flags)
    if is_ours := state.reason.startswith(mended) and "DRAIN" in state.flags and not is_held:
        _run("scontrol", "update", f"nodename={node_name()}", "state=resume")
    return is_ours


def tell_job(job: str, text: str, time_limit: float = _NOTIFY_TIME_LIMIT) -> None:
    _run("scontrol", "notify", job, text, time_limit=time_limit)


def about_job(job: str) -> list[list[str]]:
    """Returns the nodes, user id and two comments of each run. There are none if Slurm does not know it."""
    fields = f":0{_BETWEEN},".join(("NodeList", "UserID", "admin_comment", "Comment:0"))
    for command in (
        ("squeue", "-h", "-t", "all", "-O", fields),
        ("sacct", "-nXPD", f"--delimiter={_BETWEEN}", "-o", "NodeList,UID,AdminComment,Comment"),
    ):
        with suppress(OSError):
            rows = (line.split(_BETWEEN) for line in _run(*command, "-j", job).split("\n"))
            if runs := [[*row, "", ""][:4] for row in rows if row[1:] and row[1].isdecimal()]:
                return runs
    return []
