"""More devices for a cgroup v2 filter.

Every attached program must allow an access, so a program of our own would grant nothing. Each one is
read back, given a prefix that allows our nodes, and swapped in.
"""

from __future__ import annotations

import errno
import os
import struct

from devhook.linux import bpf

_INSTRUCTION = struct.Struct("=BBhi")
_LOAD_WORD, _AND, _OR_REGISTER, _SHIFT_LEFT, _MOVE = 0x61, 0x57, 0x4F, 0x67, 0xB7
_XOR_REGISTER, _JUMP_IF_EQUAL, _JUMP_UNLESS_EQUAL, _EXIT = 0xAF, 0x15, 0x55, 0x95
_CHARACTER_DEVICE, _MKNOD = 2, 1 << 16
_MINOR_BITS = 20
# The kernel's own scratch register, and one that no runtime's filter uses.
_BLINDING_REGISTER, _SPARE_REGISTER = 11, 9


def _op(code: int, destination: int = 0, source: int = 0, offset: int = 0, value: int = 0) -> bytes:
    return _INSTRUCTION.pack(code, source << 4 | destination, offset, value)


def prefix(devices: list[tuple[int, int]]) -> bytes:
    """Allow reading and writing these character devices; for anything else, fall through with r1 intact."""
    code = [
        _op(_LOAD_WORD, 4, 1, offset=4),  # r4 = major << 20 | minor
        _op(_SHIFT_LEFT, 4, value=_MINOR_BITS),
        _op(_LOAD_WORD, 5, 1, offset=8),
        _op(_OR_REGISTER, 4, 5),
        _op(_LOAD_WORD, 2, 1, offset=0),  # r2 = access << 16 | type
        _op(_AND, 2, value=_MKNOD | 0xFFFF),
        _op(_JUMP_IF_EQUAL, 2, offset=1, value=_CHARACTER_DEVICE),
        _op(_MOVE, 4, value=-1),  # A block device, or mknod: match nothing.
    ]
    for major, minor in devices:
        code += [
            _op(_JUMP_UNLESS_EQUAL, 4, offset=2, value=major << _MINOR_BITS | minor),
            _op(_MOVE, 0, value=1),
            _op(_EXIT),
        ]
    return b"".join(code)


def reloadable(code: bytes) -> bytes:
    """With bpf_jit_harden=2 the kernel hides constants behind a register that programs may not name."""
    if not code:
        raise OSError(
            errno.EPERM, "the kernel withholds it (see net.core.bpf_jit_harden)", "the device filter"
        )
    rows = [
        (op, both & 15, both >> 4, offset, value)
        for op, both, offset, value in _INSTRUCTION.iter_unpack(code)
    ]
    used = {register for row in rows for register in row[1:3]}
    if _BLINDING_REGISTER not in used:
        return code
    if _SPARE_REGISTER in used:
        raise OSError(errno.EPERM, "net.core.bpf_jit_harden has made it unreadable", "the device filter")
    rename = {_BLINDING_REGISTER: _SPARE_REGISTER}
    # It also writes `r = 0` as `r ^= r`, which the verifier takes for reading an unset register.
    rows = [(_MOVE, row[1], 0, 0, 0) if row[0] == _XOR_REGISTER and row[1] == row[2] else row for row in rows]
    return b"".join(_op(op, rename.get(to, to), rename.get(of, of), *rest) for op, to, of, *rest in rows)


def extend(directory: str, devices: list[tuple[int, int]]) -> list[int]:
    """Returns the new programs, open."""
    cgroup = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    ids, flags = bpf.query(cgroup)
    programs = []
    for old in map(bpf.open_program, ids):
        new = bpf.load(prefix(devices) + reloadable(bpf.instructions(old)))
        _swap(cgroup, old, new, flags)
        programs.append(new)
    return programs


def _swap(cgroup: int, old: int, new: int, flags: int) -> None:
    if not flags & bpf.F_ALLOW_MULTI:
        bpf.attach(cgroup, new, flags)  # With room for one program, attaching replaces it.
        return
    try:
        bpf.attach(cgroup, new, flags | bpf.F_REPLACE, old)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.E2BIG):
            raise
        # Before Linux 5.6. In this order the cgroup is never without a filter.
        bpf.attach(cgroup, new, flags)
        bpf.detach(cgroup, old)
