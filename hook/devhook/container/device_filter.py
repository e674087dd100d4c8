"""More devices for a cgroup v2 filter.

Every attached program must allow an access, so a program of our own would grant nothing. Each one is
read back, given a prefix that allows our nodes, and swapped in.
"""

import errno
import os
import struct

from devhook.linux import bpf

_INSTRUCTION = struct.Struct("=BBhi")
_LOAD_WORD, _AND, _OR_REGISTER, _SHIFT_LEFT, _MOVE = 0x61, 0x57, 0x4F, 0x67, 0xB7
_XOR_REGISTER, _JUMP_IF_EQUAL, _JUMP_UNLESS_EQUAL, _EXIT = 0xAF, 0x15, 0x55, 0x95
_MOVE_32 = 0xBC
_CHARACTER_DEVICE, _MKNOD = 2, 1 << 16
_MINOR_BITS = 20
# Offsets in struct bpf_cgroup_dev_ctx.
_ACCESS_AND_TYPE_FIELD, _MAJOR_FIELD, _MINOR_FIELD = 0, 4, 8
# The kernel's own scratch register, and one that no runtime's filter uses.
_BLINDING_REGISTER, _SPARE_REGISTER = 11, 9


def _op(code: int, to: int = 0, of: int = 0, offset: int = 0, value: int = 0) -> bytes:
    return _INSTRUCTION.pack(code, of << 4 | to, offset, value)


def prefix(devices: list[tuple[int, int]]) -> bytes:
    """Allow reading and writing these character devices; for anything else, fall through with r1 intact."""
    result, context, kind, numbers, minor_part = 0, 1, 2, 4, 5  # Registers.
    code = [
        _op(_LOAD_WORD, numbers, context, offset=_MAJOR_FIELD),
        _op(_SHIFT_LEFT, numbers, value=_MINOR_BITS),
        _op(_LOAD_WORD, minor_part, context, offset=_MINOR_FIELD),
        _op(_OR_REGISTER, numbers, minor_part),
        _op(_LOAD_WORD, kind, context, offset=_ACCESS_AND_TYPE_FIELD),
        _op(_AND, kind, value=_MKNOD | 0xFFFF),
        _op(_JUMP_IF_EQUAL, kind, offset=1, value=_CHARACTER_DEVICE),
        _op(_MOVE, numbers, value=-1),  # A block device, or mknod: match nothing.
    ]
    for major, minor in devices:
        code += [
            _op(_JUMP_UNLESS_EQUAL, numbers, offset=2, value=major << _MINOR_BITS | minor),
            _op(_MOVE, result, value=1),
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
    # ppc64le's verifier adds these to zero a register's upper half, and the kernel will not load them.
    rows = [(*row[:4], 0) if row[0] == _MOVE_32 and row[4] == 1 else row for row in rows]
    used = {register for row in rows for register in row[1:3]}
    if _BLINDING_REGISTER in used:
        if _SPARE_REGISTER in used:
            raise OSError(errno.EPERM, "net.core.bpf_jit_harden has made it unreadable", "the device filter")
        # It also writes `r = 0` as `r ^= r`, which the verifier takes for reading an unset register.
        rows = [(_MOVE, r[1], 0, 0, 0) if r[0] == _XOR_REGISTER and r[1] == r[2] else r for r in rows]
    rename = {_BLINDING_REGISTER: _SPARE_REGISTER}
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
