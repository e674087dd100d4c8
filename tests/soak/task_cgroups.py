"""A cgroup that denies some device nodes, as Slurm makes one for each task."""

import contextlib
import ctypes
import os
import platform
import signal
import struct
import time
from pathlib import Path

from tests.support.syscalls import checked, libc

BPF_SYSCALL = {"x86_64": 321, "aarch64": 280, "ppc64le": 361}
PROG_LOAD, PROG_ATTACH, DEVICE_PROGRAM, DEVICE_HOOK, ALLOW_MULTI = 5, 8, 15, 6, 2
LOAD_WORD, SKIP_IF_OTHER, SET, EXIT = 0x61, 0x55, 0xB7, 0x95
PATIENCE_SECONDS = 30


@contextlib.contextmanager
def task_cgroup(version, denied):
    """Yields the file by which a process joins it. `denied` has each node's major and minor."""
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    controller = "devices" if version == 1 else ""
    own = next(path for _, name, path in rows if name == controller)
    cgroup = Path(f"/sys/fs/cgroup/{controller}/{own}/devhook-test-{os.urandom(4).hex()}")
    cgroup.mkdir()
    try:
        if version == 1:
            for major, minor in denied:
                (cgroup / "devices.deny").write_text(f"c {major}:{minor} rwm")
        else:
            attach_filter(cgroup, denied)
        yield cgroup / "cgroup.procs"
    finally:
        end_processes(cgroup)
        cgroup.rmdir()


def end_processes(cgroup):
    """As Slurm does when the step ends."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (pids := (cgroup / "cgroup.procs").read_text().split()) and time.monotonic() < deadline:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        time.sleep(0.002)


def instruction(operation, to=0, source=0, offset=0, value=0):
    return struct.pack("<BBhi", operation, source << 4 | to, offset, value)


def bpf(command, attributes):
    buffer = ctypes.create_string_buffer(attributes, 128)
    result = libc.syscall(BPF_SYSCALL[platform.machine()], command, buffer, len(buffer))
    checked(result, "bpf")
    return result


def attach_filter(cgroup, denied):
    # Register 1 points at the access, which has the major at byte 4 and the minor at byte 8.
    program = [instruction(LOAD_WORD, 2, 1, 4), instruction(LOAD_WORD, 3, 1, 8)]
    for major, minor in denied:
        program += [instruction(SKIP_IF_OTHER, 2, 0, 3, major), instruction(SKIP_IF_OTHER, 3, 0, 2, minor)]
        program += [instruction(SET, value=0), instruction(EXIT)]
    program += [instruction(SET, value=1), instruction(EXIT)]
    code, licence = ctypes.create_string_buffer(b"".join(program)), ctypes.create_string_buffer(b"MIT")
    addresses = ctypes.addressof(code), ctypes.addressof(licence)
    with contextlib.ExitStack() as stack:
        loaded = bpf(PROG_LOAD, struct.pack("IIQQ", DEVICE_PROGRAM, len(program), *addresses))
        stack.callback(os.close, loaded)
        directory = os.open(cgroup, os.O_DIRECTORY)
        stack.callback(os.close, directory)
        bpf(PROG_ATTACH, struct.pack("4I", directory, loaded, DEVICE_HOOK, ALLOW_MULTI))
