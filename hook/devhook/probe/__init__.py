"""Uses a job's devices through the job's own libraries. None of this runs in a hook, or with its privileges.

    relay (only under an OCI runtime) --> launch --> worker --> one process for each trial

The worker is this program again, under the image's glibc and with the job's variables. Only a trial's process
loads a device's library. What comes back is a line of text for each trial.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

PASSED, FAILED, UNTRIED = "passed", "failed", "untried"
VERBS, FABRIC, CUDA, HIP, PLUGIN = "verbs", "libfabric", "cuda", "hip", "plugin"
# The step that the probe's own program is at, before any trial.
START = "start"
MAX_TEXT, MAX_LINE = 600, 4096
# The seconds for anything beyond the trials themselves.
PATIENCE = 10

# A container's copy of this program is at the first, or at the second where its /dev is not its own. Every
# container has that directory, and no library reads it. AppArmor would deny the writes there, though.
IN_DEV, IN_PROC = "/dev/.devhook", "/proc/tty"
# In there: the host's loader, whose name PyInstaller must know for one, and the host's glibc.
LOADER, GLIBC = "ld-host.so.2", "glibc"
# What the program needs of glibc beside libc itself. From 2.34, images that are cut to size lack them.
GLIBC_PARTS = ("libdl.so.2", "libpthread.so.0", "libutil.so.1", "libm.so.6")
# The relay reads the first, writes its results to the second, and reads its exit status from the third.
ORDER, REPORT, ANSWER = "order", "report", "answer"


def as_it_is(program: str) -> dict[str, str]:
    """Without these variables, the bootloader starts again with its own libraries in front of all others."""
    return {"_PYI_ARCHIVE_FILE": program, "_PYI_PARENT_PROCESS_LEVEL": "-1"}


class Trial(NamedTuple):
    """What to do with one device."""

    way: str
    # Of these, the first that loads is used.
    libraries: Sequence[str]
    # What the library calls the device.
    name: str = ""
    # Each way has its own.
    options: Mapping[str, str] = {}
    # For a GPU, the trial of the adapter that is to register its memory.
    peer: "Trial | None" = None


class Order(NamedTuple):
    trials: Sequence[Trial]
    env: Mapping[str, str]
    seconds: int
    cwd: str = "."
    # Those of GLIBC_PARTS that the image lacks.
    lent: Sequence[str] = ()


class Result(NamedTuple):
    outcome: str
    # Those that were begun. Unless it has passed, the last is the one that did not.
    steps: tuple[str, ...] = (START,)
    text: str = ""

    def line(self) -> str:
        return f"{self.outcome}\t{','.join(self.steps)}\t{' '.join(self.text.split())[:MAX_TEXT]}\n"


def read_results(report: bytes, count: int) -> list[Result] | None:
    """Returns None unless it has a result for each trial. The job's libraries may have written any of it."""
    rows = [line.split("\t") for line in report.decode(errors="replace").split("\n") if line]
    if len(rows) != count or not all(len(row) == 3 and row[0] in (PASSED, FAILED, UNTRIED) for row in rows):
        return None
    return [Result(outcome, (*steps[:200].split(","),), text[:MAX_TEXT]) for outcome, steps, text in rows]


def relayed_results(report: bytes | None, count: int) -> list[Result]:
    """Takes a relay's report, or None from one that has not ended. Without results, each trial has failed."""
    unheard = Result(FAILED, text=f"its own process {'did not end' if report is None else 'gave no result'}")
    return read_results(report or b"", count) or [unheard] * count
