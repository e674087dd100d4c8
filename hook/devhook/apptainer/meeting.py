"""A hook for an engine that has none.

Last of all, Apptainer's own shell reads the scripts in the container's /.singularity.d/env. One more is
mounted there. It writes down the job's variables, calls through a FIFO, and waits for the answer.
"""

import json
import os
import select
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property

from devhook.linux import process, syscalls
from devhook.linux.files import list_directory, read_attribute, read_bytes
from devhook.probe import ANSWER, GLIBC, LOADER, MAX_LINE, ORDER, PATIENCE, REPORT, Order, as_it_is
from devhook.records import stores
from devhook.request import parse_env

PLACE, _SCRIPT = "/.singularity.d/devhook", "/.singularity.d/env/~devhook.sh"
# Apptainer gives its scripts a minute.
LONGEST_TEST = 45
_POLL_SECONDS, _ABANDONED_SECONDS = 0.25, 86400
_STORE, _SIGKILL = "apptainer", 9
_RELAY_ENV = {"LD_PRELOAD": "", "LD_LIBRARY_PATH": f"{PLACE}/{GLIBC}", **as_it_is(f"{PLACE}/devhook")}
_TALK = f"""{{
    echo $$ >{PLACE}/calls
    while IFS=" " read -r word rest; do
        [ "$word" != start ] || {{ printf %s "$rest"; exit 0; }}
        [ "$word" = test ] || exit 1
        {" ".join(map("=".join, _RELAY_ENV.items()))} {PLACE}/{LOADER} {PLACE}/devhook probe </dev/null >&2
        echo done >{PLACE}/calls
    done
}} <{PLACE}/answers; echo "devhook: the process that checks this container has ended" >&2; exit 1"""
_HOOK = f"""# An image that had no scripts would no longer get the variables of --env.
if [ ! -f /.singularity.d/env/99-base.sh ]; then
    [ ! -f /environment ] || . /environment
    . /.inject-apptainer-env.sh
fi
shopt -u expand_aliases
{{ printf '%s\\n' "$__exported_env__"; getallenv; }} >{PLACE}/variables
# A nested Apptainer mounts all that this lists.
APPTAINER_BIND=$(
    talk='{_TALK}' ids=
    [ ! -r /proc/self/uid_map ] || IFS= read -r ids </proc/self/uid_map
    # After a setuid start, no one may look into this process, but its user may look into a child.
    case $UID:$ids in [1-9]*4294967295) [ ! -x /bin/sh ] || talk="LD_PRELOAD= /bin/sh -c '$talk'" ;; esac
    eval "$talk"
) || exit 1
export APPTAINER_BIND SINGULARITY_BIND="$APPTAINER_BIND"
"""


def has_room() -> bool:
    with suppress(OSError):
        return bool(stores.own_directory(_STORE))
    return False


class Meeting:
    """The directory through which one container and devhook talk. `launcher` is to become Apptainer."""

    def __init__(self, launcher: int, probes_files: Mapping[str, str]) -> None:
        self.launcher, self._started = launcher, process.start_time(launcher)
        self._stuck = 0
        top = stores.own_directory(_STORE)
        for name in os.listdir(top):
            with suppress(OSError):
                if os.stat(f"{top}/{name}").st_mtime < time.time() - _ABANDONED_SECONDS:
                    _remove(f"{top}/{name}")
        self._name = f"{launcher}-{os.urandom(4).hex()}"
        self.directory = f"{top}/{self._name}"
        # Root may start it as another user. The directory above keeps everyone else out.
        mask = os.umask(0)
        for directory in (self.directory, f"{self.directory}/{GLIBC}"):
            os.mkdir(directory, 0o755)
        for name, text in {"hook": _HOOK, "variables": "", REPORT: "", ANSWER: "\0"}.items():
            self._write(name, text)
        for name, source in probes_files.items():
            os.mkdir(f"{self.directory}/{name}") if os.path.isdir(source) else self._write(name, "")
        self._calls, self._answers = map(self._open_fifo, ("calls", "answers"))
        os.umask(mask)
        # By their place in the container.
        self.mounts = {_SCRIPT: f"{self.directory}/hook", PLACE: self.directory}
        self.mounts |= {f"{PLACE}/{name}": source for name, source in probes_files.items()}

    def _write(self, name: str, text: str) -> None:
        with open(f"{self.directory}/{name}", "w", encoding="utf-8") as file:
            file.write(text)

    def _open_fifo(self, name: str) -> int:
        os.mkfifo(f"{self.directory}/{name}")
        return os.open(f"{self.directory}/{name}", os.O_RDWR)

    def hear(self, seconds: float = float("inf")) -> str:
        """Returns the container's next call, or "" if Apptainer has ended or the time is up."""
        watched, pause, deadline, call = [self._calls], _POLL_SECONDS, time.monotonic() + seconds, b""
        with suppress(OSError):  # Before Linux 5.3, only looking again tells of its end.
            watched, pause = [self._calls, syscalls.pidfd_open(self.launcher)], 3600
        while not call.endswith(b"\n"):
            if (
                process.start_time(self.launcher) != self._started
                or (left := deadline - time.monotonic()) <= 0
            ):
                return ""
            if self._calls in select.select(watched, [], [], min(pause, left))[0]:
                call += os.read(self._calls, MAX_LINE)
        return call.decode(errors="replace").strip()

    def processes(self, said: str) -> Iterator[int]:
        """Yields the container's, oldest first. The id that it has `said` may be another namespace's."""

        def is_inside(pid: str) -> bool:
            with suppress(OSError):
                return f"/{self._name} {PLACE} " in read_attribute(f"/proc/{pid}/mountinfo")
            return False

        if said.isdecimal() and is_inside(said):
            yield from map(int, filter(is_inside, [*process.status(said).get("PPid", ()), said]))
            return
        pids = map(int, filter(str.isdecimal, list_directory("/proc")))
        # Those that were started after the launcher come first.
        yield from (pid for pid in sorted(pids, key=lambda p: (p < self.launcher, p)) if is_inside(str(pid)))

    @cached_property
    def variables(self) -> dict[str, str]:
        lines = os.fsdecode(read_bytes(f"{self.directory}/variables")).split("\n")
        return parse_env(line.replace("\\u000A", "\n") for line in lines)

    def run_test(self, order: Order, leader: int) -> bytes | None:
        """Returns the probe's report, or None if it does not end. Then `end` will kill process `leader`."""
        self._write(ORDER, json.dumps([order, 0]))
        os.write(self._answers, b"test\n")
        if not self.hear(order.seconds + PATIENCE):
            self._stuck = leader
            return None
        return read_bytes(f"{self.directory}/{REPORT}", MAX_LINE * (len(order.trials) + 1))

    def end(self, users_mounts: str | None) -> None:
        """Lets the container start, or with None ends it. Whoever joins it later finds an empty script."""
        with suppress(OSError):
            self._write("hook", "")
        _remove(self.directory)
        os.write(self._answers, os.fsencode("stop\n" if users_mounts is None else f"start {users_mounts}\n"))
        os.close(self._answers)
        if self._stuck:
            os.kill(self._stuck, _SIGKILL)


def _remove(path: str) -> None:
    """The kernel takes away what the container has mounted on a file that is removed."""
    with suppress(OSError):
        if os.path.islink(path) or not os.path.isdir(path):
            return os.unlink(path)
        for name in os.listdir(path):
            _remove(f"{path}/{name}")
        os.rmdir(path)
