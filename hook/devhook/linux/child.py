"""Work that happens in another process: what changes namespaces or identity, may hang, or is a program."""

import errno
import marshal
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from devhook.errors import unexpected
from devhook.linux.files import MAX_DOCUMENT, drain, read_bytes

T = TypeVar("T")

SYSTEM_DIRECTORIES = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
_SIGKILL = 9
# Killed, but perhaps stuck in a driver, where even SIGKILL waits.
_abandoned: set[int] = set()


def run_in_child(
    work: Callable[[], T], time_limit: float | None = None, fork: Callable[[], int] = os.fork
) -> T:
    """Return what `work` returns in a forked child, which must be plain data. Failures raise OSError."""
    return start_in_child(work, fork)(time_limit)


def start_in_child(work: Callable[[], T], fork: Callable[[], int] = os.fork) -> Callable[[float | None], T]:
    """Returns the function that waits for its result."""
    reader, writer = os.pipe()
    pid = fork()
    if pid == 0:
        try:
            with open(writer, "wb") as pipe:
                pipe.write(_outcome(work))
        finally:
            os._exit(0)
    os.close(writer)

    def result(time_limit: float | None) -> T:
        output, _ = _collect(pid, reader, time_limit)
        if not output:
            raise OSError(errno.ECHILD, "the helper process died")
        value: T
        value, failure = marshal.loads(output)
        if failure:
            raise OSError(*failure)
        return value

    return result


def _outcome(work: Callable[[], object]) -> bytes:
    try:
        return marshal.dumps((work(), None))  # type: ignore[arg-type]
    except OSError as error:
        return marshal.dumps((None, (error.errno, error.strerror or str(error), error.filename)))
    except Exception as error:
        return marshal.dumps((None, (errno.EIO, unexpected(error))))


def run_program(argv: list[str], time_limit: float, env: dict[str, str] | None = None) -> tuple[int, str]:
    """The exit status and output of a host program, which by default inherits none of our environment."""
    reader, writer = os.pipe()
    streams: list[tuple[int | str, ...]] = [
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
        (os.POSIX_SPAWN_DUP2, writer, 1),
        (os.POSIX_SPAWN_DUP2, writer, 2),
    ]
    env = env or {"PATH": ":".join(SYSTEM_DIRECTORIES)}
    pid = os.posix_spawn(argv[0], argv, env, file_actions=streams, setpgroup=0)
    os.close(writer)
    output, status = _collect(pid, reader, time_limit)
    return status, output.decode(errors="replace").strip()


def _collect(pid: int, reader: int, time_limit: float | None) -> tuple[bytes, int]:
    try:
        if time_limit is None:
            return drain(reader), os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        deadline = time.monotonic() + time_limit
        return _read_until(deadline, reader), _wait_until(deadline, pid)
    except TimeoutError:
        # A program leads a group, which has whatever it started.
        os.kill(-pid if os.getpgid(pid) == pid else pid, _SIGKILL)
        _abandoned.add(pid)
        raise OSError(errno.ETIMEDOUT, f"no answer within {time_limit:g} s") from None
    finally:
        os.close(reader)
        has_stuck_child()


def has_stuck_child() -> bool:
    """Says whether one that was killed has yet to end. It reaps those that have."""
    for pid in list(_abandoned):
        with suppress(ChildProcessError):  # It is our parent's, or another thread has reaped it.
            if not os.waitpid(pid, os.WNOHANG)[0]:
                continue
        _abandoned.discard(pid)
    return bool(_abandoned)


def _read_until(deadline: float, reader: int) -> bytes:
    import select

    poll, output = select.poll(), bytearray()
    poll.register(reader, select.POLLIN)
    while (left := deadline - time.monotonic()) > 0 and poll.poll(left * 1000):
        if not (chunk := os.read(reader, 32768)):
            return bytes(output)
        if len(output) < MAX_DOCUMENT:
            output += chunk
    raise TimeoutError


def _wait_until(deadline: float, pid: int) -> int:
    # Waiting with a time limit takes a pidfd, and so Linux 5.3.
    pause = 0.0002
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if time.monotonic() >= deadline:
            raise TimeoutError
        time.sleep(pause := min(2 * pause, 0.02))
    return os.waitstatus_to_exitcode(ended[1])


def leave_caller(keeping: tuple[int, ...] = ()) -> None:
    """For a child that outlives its parent, whose caller waits until the files that it gave are closed."""
    os.setsid()
    os.chdir("/")
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            # Those that Python has opened are not inheritable.
            if fd not in keeping and os.get_inheritable(fd):
                os.dup2(nothing, fd)


def find_program(name: str) -> str:
    """A host program's path, or "". PATH is not used: under enroot it is the job's."""
    paths = (f"{directory}/{name}" for directory in SYSTEM_DIRECTORIES)
    return next((path for path in paths if os.access(path, os.X_OK)), "")


def callers_environment() -> dict[str, str]:
    """Our environment, less what Python (a locale) and the packaged build's loader (its libraries) added."""
    entries = (os.fsdecode(entry).partition("=") for entry in read_bytes("/proc/self/environ").split(b"\0"))
    env = {name: value for name, equals, value in entries if name and equals}
    if getattr(sys, "frozen", False):
        env = {name: value for name, value in env.items() if not name.startswith("_PYI_")}
        env.pop("LD_LIBRARY_PATH", None)
        if "LD_LIBRARY_PATH_ORIG" in env:
            env["LD_LIBRARY_PATH"] = env.pop("LD_LIBRARY_PATH_ORIG")
    return env


def own_command() -> list[str]:
    """How to run this very devhook again, with PYTHON* variables switched off."""
    return [sys.executable] if getattr(sys, "frozen", False) else [sys.executable, "-I", "-m", "devhook"]
