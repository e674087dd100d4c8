"""The BPF prefix and system call numbers, for what the container tests cannot reach on one machine."""

import errno
import os
import struct

import pytest

from devhook.container.device_filter import prefix, reloadable
from devhook.linux import bpf

BLOCK, CHARACTER, MKNOD, READ, WRITE = 1, 2, 1, 2, 4


def allows(code, kind, access, major, minor):
    """Interprets the few instructions that the prefix uses. Falling off its end is False."""
    context, registers, position = [access << 16 | kind, major, minor], {}, 0
    while position < len(code):
        op, both, offset, value = struct.unpack_from("=BBhi", code, position)
        to, position = both & 15, position + 8
        assert to != 1, "the runtime's program needs its context"
        if op == 0x95:
            return bool(registers[0])
        if op in (0x15, 0x55):
            position += 8 * offset * ((registers[to] == value) == (op == 0x15))
        elif op in (0x61, 0xB7):
            registers[to] = context[offset // 4] if op == 0x61 else value
        else:
            now = registers[to]
            registers[to] = (
                now & value if op == 0x57 else now << value if op == 0x67 else now | registers[both >> 4]
            )
    return False


@pytest.mark.parametrize(
    ("request_", "allowed"),
    [
        ((CHARACTER, READ | WRITE, 231, 4), True),
        ((CHARACTER, READ, 511, 2**20 - 1), True),
        ((CHARACTER, MKNOD, 231, 4), False),
        ((BLOCK, READ, 231, 4), False),
        ((CHARACTER, READ, 231, 5), False),
        ((CHARACTER, READ, 511, 4), False),
    ],
)
def test_prefix_allows_exactly_the_planned_nodes(request_, allowed):
    assert allows(prefix([(231, 4), (511, 2**20 - 1)]), *request_) == allowed


def test_blinded_program_that_uses_the_spare_register_is_refused():
    with pytest.raises(OSError, match="bpf_jit_harden"):
        reloadable(struct.pack("=BBhi", 0xBF, 11 << 4 | 9, 0, 0))


def test_zero_extending_moves_of_ppc64le_become_plain_moves():
    def program(immediate):
        rows = (0x61, 1 << 4 | 2, 0, 0), (0xBC, 2 << 4 | 2, 0, immediate), (0xB4, 0, 0, 1), (0x95, 0, 0, 0)
        return b"".join(struct.pack("=BBhi", *row) for row in rows)

    assert reloadable(program(1)) == program(0)


@pytest.mark.parametrize(
    ("machine", "number"), [("x86_64", 321), ("aarch64", 280), ("ppc64le", 361), ("s390x", None)]
)
def test_each_architecture_calls_its_own_number(monkeypatch, machine, number):
    calls = []
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "", "", "", machine)))
    monkeypatch.setattr(bpf.libc, "syscall", lambda first, *_: calls.append(first.value) or 0)
    try:
        bpf.detach(3, 4)
    except OSError as error:
        assert error.errno == errno.ENOSYS

    assert calls == [number] * bool(number)
