"""The two binary formats that the dynamic loader reads, for a 64-bit machine. Any bytes may come in."""

import os
import struct
import sys

MACHINE = os.uname().machine

TRIPLETS = ("x86_64-linux-gnu", "aarch64-linux-gnu", "powerpc64le-linux-gnu")
# ELF's number for the machine, and ldconfig's flags for its libraries. An unlisted machine accepts any.
_ELF_MACHINE, CACHE_FLAGS = {
    "x86_64": (62, 0x303),
    "aarch64": (183, 0xA03),
    "ppc64le": (21, 0x503),
    "s390x": (22, 0x403),
    "riscv64": (243, 0x1003),
}.get(MACHINE, (0, 0))

_CLASS_AND_BYTE_ORDER = b"\2\1" if sys.byteorder == "little" else b"\2\2"
_ET_DYN, _PT_LOAD, _PT_DYNAMIC, _PT_NOTE = 3, 1, 2, 4
_ELF_HEADER_SIZE, _SEGMENT_HEADER_SIZE = 64, 56
_OLD_CACHE, NEW_CACHE = b"ld.so-1.7.0", b"glibc-ld.so.cache1.1"
_MAX_COPIES = 64
PATH_MAX = 4096


class Damaged(Exception):
    """Its text completes a sentence that starts with the file's path."""


def is_native_library(head: bytes, size: int) -> bool:
    """False for another machine's file, which the loader passes over. What stops the loader is Damaged."""
    if len(head) < _ELF_HEADER_SIZE or not head.startswith(b"\x7fELF"):
        raise Damaged("is not a library")
    kind, machine, table, count = struct.unpack_from("=16xHH12xQ16xH", head)
    if head[4:6] != _CLASS_AND_BYTE_ORDER or _ELF_MACHINE not in (0, machine):
        return False
    if kind != _ET_DYN:
        raise Damaged("is not a library")
    end = table + count * _SEGMENT_HEADER_SIZE
    if end > size:
        raise Damaged("is cut short")
    if end > len(head):
        return True  # patchelf can move the table to the end of a sound file.
    segments = list(struct.iter_unpack("=I4xQ16xQ16x", head[table:end]))
    if any(role == _PT_LOAD and start + length > size for role, start, length in segments):
        raise Damaged("is cut short")
    if not any(role == _PT_DYNAMIC for role, _, _ in segments):
        raise Damaged("is not a library")
    return True


def note_segments(head: bytes) -> list[tuple[int, int]]:
    """The offset and size of each."""
    if len(head) < _ELF_HEADER_SIZE:
        return []
    table, count = struct.unpack_from("=32xQ16xH", head)
    headers = head[table : table + count * _SEGMENT_HEADER_SIZE]
    segments = struct.iter_unpack(
        "=I4xQ16xQ16x", headers[: len(headers) - len(headers) % _SEGMENT_HEADER_SIZE]
    )
    return [(start, length) for role, start, length in segments if role == _PT_NOTE and start < 1 << 62]


def cached_paths(cache: bytes, name: str) -> list[str]:
    """Where an ld.so.cache says that this machine's copies of a library are, best first."""
    table, size, strings = cache_table(cache)
    # Searching for the name, and then for entries that point to it, spares unpacking every entry.
    wanted, keys, at = os.fsencode(name) + b"\0", set[int](), strings - 1
    while len(keys) < _MAX_COPIES and (at := cache.find(wanted, at + 1)) >= 0:
        keys.add(at - strings)
    column = memoryview(table).cast("I")[1 :: size // 4].tolist()
    paths = []
    for index in [index for index, key in enumerate(column) if key in keys][:_MAX_COPIES]:
        flags, _, value = struct.unpack_from("=III", table, index * size)
        path = cache[strings + value : strings + value + PATH_MAX].partition(b"\0")[0]
        if CACHE_FLAGS in (0, flags) and path.startswith(b"/"):
            paths.append(os.fsdecode(path))
    return paths


def cache_table(cache: bytes) -> tuple[bytes, int, int]:
    """The entries, the size of one, and the offset that their strings are counted from."""
    new = 0
    if cache.startswith(_OLD_CACHE):
        old = _entries(cache, count_at=12, start=16, size=12)
        # The combined format has a new cache behind the old table, on a boundary of 8 bytes.
        new = (16 + len(old) + 7) & ~7
        if not cache.startswith(NEW_CACHE, new):
            return old, 12, 16 + len(old)
    if not cache.startswith(NEW_CACHE, new):
        raise Damaged("is garbled")
    return _entries(cache, count_at=new + 20, start=new + 48, size=24), 24, new


def _entries(cache: bytes, count_at: int, start: int, size: int) -> bytes:
    end = start + size * int.from_bytes(cache[count_at : count_at + 4], sys.byteorder)
    if end > len(cache):
        raise Damaged("is cut short")
    return cache[start:end]
