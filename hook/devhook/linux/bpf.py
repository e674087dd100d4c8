"""The bpf(2) commands for a cgroup's device filter."""

import ctypes
import errno
import os
import struct

from devhook.linux.syscalls import checked, libc

F_ALLOW_MULTI, F_REPLACE = 2, 4

SYSCALL_NUMBERS = {"x86_64": 321, "aarch64": 280, "ppc64le": 361}
_PROG_LOAD, _OBJ_PIN, _PROG_ATTACH, _PROG_DETACH = 5, 6, 8, 9
_PROG_GET_FD_BY_ID, _OBJ_GET_INFO_BY_FD, _PROG_QUERY = 13, 15, 16
_PROG_TYPE_CGROUP_DEVICE, _CGROUP_DEVICE = 15, 6
_MAX_ATTACHED = 64
# struct bpf_prog_info, up to xlated_prog_insns.
_INFO = "=20xI8xQ"


def _bpf(command: int, name: str, layout: str, *fields: int | bytes) -> tuple[int, bytes]:
    machine = os.uname().machine
    if machine not in SYSCALL_NUMBERS:
        raise OSError(errno.ENOSYS, f"not supported on {machine}", "bpf")
    attr = ctypes.create_string_buffer(struct.pack(layout, *fields), 128)
    numbers = ctypes.c_long(SYSCALL_NUMBERS[machine]), ctypes.c_long(command)
    return checked(libc.syscall(*numbers, attr, ctypes.c_long(len(attr))), f"bpf {name}"), attr.raw


def query(cgroup: int) -> tuple[list[int], int]:
    """The ids of the programs attached to this very cgroup, and the flags that they were attached with."""
    ids = (ctypes.c_uint32 * _MAX_ATTACHED)()
    layout = "=IIIIQI"
    _, attr = _bpf(
        _PROG_QUERY, "query", layout, cgroup, _CGROUP_DEVICE, 0, 0, ctypes.addressof(ids), len(ids)
    )
    *_, flags, _, count = struct.unpack_from(layout, attr)
    return list(ids)[:count], flags


def open_program(program_id: int) -> int:
    return _bpf(_PROG_GET_FD_BY_ID, "open", "=I", program_id)[0]


def instructions(program: int) -> bytes:
    """A program as the verifier left it. Empty if the kernel withholds it."""
    size, _ = _info(program, 0, 0)
    buffer = ctypes.create_string_buffer(size)
    _, address = _info(program, size, ctypes.addressof(buffer))
    return buffer.raw if address else b""


def _info(program: int, size: int, address: int) -> tuple[int, ...]:
    info = ctypes.create_string_buffer(struct.pack(_INFO, size, address), struct.calcsize(_INFO))
    _bpf(_OBJ_GET_INFO_BY_FD, "info", "=IIQ", program, len(info), ctypes.addressof(info))
    return struct.unpack(_INFO, info.raw)


def load(code: bytes) -> int:
    buffer, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(b"Apache-2.0")
    fields = len(code) // 8, ctypes.addressof(buffer), ctypes.addressof(licence), b"devhook"
    return _bpf(_PROG_LOAD, "load", "=IIQQ24x16s", _PROG_TYPE_CGROUP_DEVICE, *fields)[0]


def attach(cgroup: int, program: int, flags: int, replaced: int = 0) -> None:
    _bpf(_PROG_ATTACH, "attach", "=IIIII", cgroup, program, _CGROUP_DEVICE, flags, replaced)


def detach(cgroup: int, program: int) -> None:
    _bpf(_PROG_DETACH, "detach", "=III", cgroup, program, _CGROUP_DEVICE)


def pin(program: int, path: str) -> None:
    name = ctypes.create_string_buffer(os.fsencode(path))
    _bpf(_OBJ_PIN, "pin", "=QI", ctypes.addressof(name), program)
