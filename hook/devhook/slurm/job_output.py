"""Warnings for a Slurm job's own output, and the turns that keep a large job from flooding it."""

import errno
import os
import pwd
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from devhook.errors import NODE, Problem, printable, shorten
from devhook.linux import process
from devhook.linux.child import run_in_child
from devhook.linux.mount_table import file_system_of
from devhook.slurm.allocation import scontrol

# How many of a step's containers report what one check finds.
VOICES = 3
# Together, well under a second.
_HOME_TIME_LIMIT, _CONTROLLER_TIME_LIMIT = 0.3, 0.5
_MAX_LINES, _MAX_LINE = 8, 480
# A subvolume of btrfs is in no table of mounts.
_LOCAL_FILE_SYSTEMS = {"", "btrfs", "ext3", "ext4", "overlay", "tmpfs", "xfs", "zfs"}
_TURNS_LAST_SECONDS = 86400
# A process that mpirun starts has Slurm's variables from its daemon.
_RANKS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def tell_job(
    warnings: Sequence[Problem],
    text: str,
    tell: Callable[[str], bool],
    context: Mapping[str, str],
    env: Mapping[str, str],
) -> None:
    """What `tell` cannot deliver goes through the controller, since pyxis hides what a hook prints."""
    job, node, is_large = context["slurm_job"], context["node"], _is_large(env)
    warnings = own_share(warnings, env)
    lines = [f"devhook: warning: on {node}, {warning.sentence()}" for warning in warnings[:_MAX_LINES]]
    if is_large or len(warnings) > _MAX_LINES:
        lines.append(f"devhook: there may be more, which `devhook why {job}` shows on each node")
    notice = "\n".join(shorten(printable(line), _MAX_LINE) for line in lines)
    if warnings and not tell(notice if is_large else text) and job.isdecimal():
        scontrol(["notify", job, notice], env, _CONTROLLER_TIME_LIMIT)


def _place(env: Mapping[str, str]) -> tuple[int, int]:
    """Returns this container's number among its step's, and how many they are. pyxis names no task."""
    nodes = _number(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES", ""))
    for rank, count in _RANKS:
        if rank in env:
            return _number(env[rank]), max(nodes, _number(env.get(count, "")))
    return _number(env.get("SLURM_NODEID", "")), nodes


def _is_large(env: Mapping[str, str]) -> bool:
    rank, count = _place(env)
    return max(count, rank + 1) > VOICES


def own_share(warnings: Sequence[Problem], env: Mapping[str, str], topic: str = "") -> Sequence[Problem]:
    """Containers take turns in their user's home. Sharing none, later ones speak only of their devices."""
    if not _is_large(env):
        return warnings
    rank, cluster = _place(env)[0], "".join(filter(str.isalnum, env.get("SLURM_CLUSTER_NAME", "")[:64]))
    numbers = (_number(env.get(f"SLURM_{name}", "")) for name in ("JOB_ID", "RESTART_COUNT", "STEP_ID"))
    step = ".".join((cluster, *map(str, numbers))) + topic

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
