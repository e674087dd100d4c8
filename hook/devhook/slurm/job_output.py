"""Warnings for a Slurm job's own output, by way of the controller, since pyxis hides what a hook prints."""

import errno
import os
import pwd
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from devhook.errors import NODE, Problem, printable, shorten
from devhook.linux import process
from devhook.linux.child import run_in_child
from devhook.linux.mount_table import file_system_of
from devhook.slurm.allocation import scontrol

# How many of a step's nodes report what one check finds.
VOICES = 3
# Together, well under a second.
_HOME_TIME_LIMIT, _CONTROLLER_TIME_LIMIT = 0.3, 0.5
_MAX_LINES, _MAX_LINE = 8, 480
# A subvolume of btrfs is in no table of mounts.
_LOCAL_FILE_SYSTEMS = {"", "btrfs", "ext3", "ext4", "overlay", "tmpfs", "xfs", "zfs"}
_TURNS_LAST_SECONDS = 86400


def tell_job(warnings: Sequence[Problem], context: Mapping[str, str], env: Mapping[str, str]) -> None:
    job, node = context["slurm_job"], context["node"]
    nodes = _number(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES", ""))
    rank = _number(env.get("SLURM_NODEID", ""))
    is_large = max(nodes, rank + 1) > VOICES
    if not job.isdecimal():
        return
    if is_large:
        cluster = "".join(filter(str.isalnum, env.get("SLURM_CLUSTER_NAME", "")[:64]))
        step, run = _number(context.get("slurm_step", "")), _number(env.get("SLURM_RESTART_COUNT", ""))
        warnings = _this_nodes_share(warnings, f"{cluster}.{job}.{run}.{step}", rank)
    lines = [f"devhook: warning: on {node}, {warning.sentence()}" for warning in warnings[:_MAX_LINES]]
    if is_large or len(warnings) > _MAX_LINES:
        lines += [f"devhook: there may be more, which `devhook why {job}` shows on each node"] * bool(lines)
    if lines:
        text = "\n".join(shorten(printable(line), _MAX_LINE) for line in lines)
        scontrol(["notify", job, text], env, _CONTROLLER_TIME_LIMIT)


def _this_nodes_share(warnings: Sequence[Problem], step: str, rank: int) -> list[Problem]:
    """The nodes take turns in their user's home. Sharing none, later ones speak only of their devices."""

    def in_turn() -> set[str]:
        home = _home()
        is_heard = rank < VOICES or file_system_of(home) not in _LOCAL_FILE_SYSTEMS
        return _take_turns(home, step, {w.check for w in warnings if is_heard or _is_of_one_device(w)})

    try:
        granted = run_in_child(in_turn, _HOME_TIME_LIMIT)
    except OSError as error:
        # A home that is slow may be so because every node has something to say.
        is_crowded = error.errno == errno.ETIMEDOUT
        return [w for w in warnings if rank < VOICES or (_is_of_one_device(w) and not is_crowded)]
    return [warning for warning in warnings if warning.check in granted]


def _home() -> str:
    try:
        return pwd.getpwuid(process.real_uid()).pw_dir
    except KeyError:
        raise OSError(errno.ENOENT, "the user has no home") from None


def _is_of_one_device(warning: Problem) -> bool:
    return warning.fault == NODE and bool(warning.device)


def _take_turns(home: str, step: str, checks: set[str]) -> set[str]:
    """The checks for which this node is among the first to ask."""
    os.makedirs(directory := f"{home}/.cache/devhook", 0o700, exist_ok=True)

    def takes(name: str) -> bool:
        with suppress(FileExistsError):
            os.close(os.open(f"{directory}/{name}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            return True
        return False

    granted = {check for check in checks if any(takes(f"{step}.{check}.{turn}") for turn in range(VOICES))}
    with suppress(OSError):  # Another node is at it too.
        for entry in os.scandir(directory) if granted else ():
            if entry.stat().st_mtime < time.time() - _TURNS_LAST_SECONDS:
                os.unlink(entry)
    return granted


def _number(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) < 11 else 0
