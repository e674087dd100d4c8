"""Put a warning on a container's own stderr, where its user looks. A failure only makes the result False."""

import os
import stat
from contextlib import suppress

from devhook.linux import syscalls

_CUT_MARK = b"... (the rest: devhook why)"
_PYXIS_LOG = "/memfd:enroot-log"
# Virtual consoles and serial lines, then pseudo-terminals. Asking a device itself would mean opening it.
_TERMINAL_MAJORS = (4, *range(136, 144))
_LONGEST_WRITE_SECONDS = 0.05
_PIPE_BUF = 4096


def tell_container(pid: int, text: str) -> bool:
    """For an OCI hook, whose parent is the runtime. `pid` is the container's init, before its exec."""
    runtime = os.getppid()
    try:
        # `runc run` copies the container's streams to its own, so they can be merged at either place.
        if _is_merged(pid) or _is_merged(runtime):
            return False
        # Until it has made the terminal that a container asked for, runc gives init /dev/null.
        for owner in (pid, runtime):
            if _takes_text(_stream(owner, 2)):
                return _append_and_close(_open_stderr(owner), text)
        return False
    except OSError:
        return False


def tell_at_start(pid: int, text: str) -> None:
    """For the runtime's `start`, whose stderr is podman's. A container's terminal is podman's stdout."""
    with suppress(OSError):
        is_terminal = stat.S_ISCHR(_stream(pid, 2).st_mode)
        if not is_terminal and not _is_merged(pid) and _append_and_close(_open_stderr(pid), text):
            return
    with suppress(OSError):
        # podman has put its terminal in raw mode.
        _write(2, f"{text}\n".replace("\n", "\r\n")[:-1] if os.isatty(2) else text)


def tell_started(pid: int, text: str, is_refusal: bool) -> bool:
    """For the moment between `start` and the container's exec. A refused one has no output to spoil."""
    with suppress(OSError):
        if _takes_text(_stream(pid, 2)) and (is_refusal or not _is_merged(pid)):
            return _append_and_close(_open_stderr(pid), text)
    return False


def tell_job(pid: int, text: str) -> bool:
    """For an enroot hook, in place of printing: its stderr is the job's already. `pid` is ENROOT_PID.

    A file does not count, since it may be a launcher's log.
    """
    try:
        if os.readlink("/proc/self/fd/2").startswith(_PYXIS_LOG):
            return _tell_pyxis_job(text)
        return not _is_merged(pid) and _write(2, text) and not stat.S_ISREG(os.fstat(2).st_mode)
    except OSError:
        return False


def _tell_pyxis_job(text: str) -> bool:
    """The task's streams are closed to the container's user namespace, but a terminal is inherited."""
    try:
        fd = _open_for_append("/dev/tty")
    except OSError:
        _write(2, text)  # pyxis shows its log if the start fails later.
        return False
    return _append_and_close(fd, text)


def _stream(pid: int, number: int) -> os.stat_result:
    return os.stat(f"/proc/{pid}/fd/{number}")


def _is_merged(pid: int) -> bool:
    """Whether a warning would land in the program's output. On a terminal, a person tells the two apart."""
    stderr = _stream(pid, 2)
    try:
        return not stat.S_ISCHR(stderr.st_mode) and os.path.samestat(stderr, _stream(pid, 1))
    except FileNotFoundError:
        return False  # Its stdout is closed.


def _takes_text(stream: os.stat_result) -> bool:
    if stat.S_ISCHR(stream.st_mode):
        return os.major(stream.st_rdev) in _TERMINAL_MAJORS
    return stat.S_IFMT(stream.st_mode) in (stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFREG)


def _open_stderr(pid: int) -> int:
    """The very same open file if possible: sockets cannot be reopened, and a file's offset must be shared."""
    try:
        pidfd = syscalls.pidfd_open(pid)
        try:
            return syscalls.pidfd_getfd(pidfd, 2)
        finally:
            os.close(pidfd)
    except OSError:
        return _reopen(f"/proc/{pid}/fd/2")  # Before Linux 5.6, or where ptrace is restricted.


def _reopen(link: str) -> int:
    # The link's mode is that of the open file. Root must not write where the container may only read.
    if not os.lstat(link).st_mode & stat.S_IWUSR:
        raise OSError("stderr is not open for writing")
    return _open_for_append(link)


def _open_for_append(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY)


def _append_and_close(fd: int, text: str) -> bool:
    try:
        return _write(fd, text)
    finally:
        os.close(fd)


def _write(fd: int, text: str) -> bool:
    data = _bounded(text)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        return _write_without_waiting(fd, data)
    os.lseek(fd, 0, os.SEEK_END)
    return os.write(fd, data) == len(data)


def _write_without_waiting(fd: int, data: bytes) -> bool:
    """O_NONBLOCK would change the container's own file, so ask for room, and give up if another takes it."""
    import select
    import signal

    if not select.select([], [fd], [], 0)[1]:
        return False
    # SIGTTOU would stop a background job whose terminal has `tostop`. Python already ignores SIGPIPE.
    handlers = {
        signal.SIGALRM: signal.signal(signal.SIGALRM, _give_up),
        signal.SIGTTOU: signal.signal(signal.SIGTTOU, signal.SIG_IGN),
    }
    try:
        signal.setitimer(signal.ITIMER_REAL, _LONGEST_WRITE_SECONDS)
        return os.write(fd, data) == len(data)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _give_up(_number: int, _frame: object) -> None:
    raise TimeoutError


def _bounded(text: str) -> bytes:
    """Whole characters and a last newline, in no more than a pipe takes at once."""
    data = text.encode(errors="replace")
    if len(data) >= _PIPE_BUF:
        data = data[: _PIPE_BUF - len(_CUT_MARK) - 1].decode(errors="ignore").encode() + _CUT_MARK
    return data + b"\n"
