"""The two binary formats that the dynamic loader reads, for a 64-bit machine. Any bytes may come in."""

import os
import struct
import sys
from collections.abc import Callable
from typing import NamedTuple

MACHINE = os.uname().machine

_TRIPLETS = {"x86_64": "x86_64-linux-gnu", "aarch64": "aarch64-linux-gnu", "ppc64le": "powerpc64le-linux-gnu"}
# This machine's comes first, since a host can have another's libraries too. A snapshot may be of any.
TRIPLETS = [_TRIPLETS[machine] for machine in sorted(_TRIPLETS, key=lambda machine: machine != MACHINE)]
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
_DT_NEEDED, _DT_STRTAB, _DT_STRSZ, _DT_SONAME, _DT_RPATH, _DT_RUNPATH = 1, 5, 10, 14, 15, 29
_DT_VERDEF, _DT_VERNEED = 0x6FFFFFFC, 0x6FFFFFFE
_MAX_COPIES, _MAX_NAME, _MAX_PATHS = 64, 512, 16384
_NAMES = sys.getfilesystemencoding(), "surrogateescape"
PATH_MAX = 4096


class Damaged(Exception):
    """Its text completes a sentence that starts with the file's path."""


class Content(NamedTuple):
    """An open file. `at` takes a start and a size, and returns less at the file's end."""

    size: int
    at: Callable[[int, int], bytes]

    def part(self, start: int, size: int) -> bytes:
        if start + size > self.size:
            raise Damaged("is cut short")
        return self.at(start, size)


class Segment(NamedTuple):
    role: int
    start: int
    address: int
    size: int


class Links(NamedTuple):
    """What a library's dynamic section asks of the loader, and offers it."""

    soname: str
    needed: tuple[str, ...]
    rpath: str
    # None without one. Even an empty one puts the RPATH out of force.
    runpath: str | None
    # Each symbol version that it needs, with the library that is to define it.
    versions: tuple[tuple[str, str], ...]
    # Those that it defines. With none, it passes for any.
    defined: frozenset[str]


def library_segments(file: Content) -> list[Segment]:
    """Empty for another machine's file, which the loader passes over. What stops the loader is Damaged."""
    head = file.at(0, 1024)
    if len(head) < _ELF_HEADER_SIZE or not head.startswith(b"\x7fELF"):
        raise Damaged("is not a library")
    kind, machine, table, count = struct.unpack_from("=16xHH12xQ16xH", head)
    if head[4:6] != _CLASS_AND_BYTE_ORDER or _ELF_MACHINE not in (0, machine):
        return []
    if kind != _ET_DYN:
        raise Damaged("is not a library")
    size = count * _SEGMENT_HEADER_SIZE
    # patchelf can move the table to the end of a sound file.
    headers = head[table : table + size] if table + size <= len(head) else file.part(table, size)
    rows = struct.iter_unpack("=I4xQQ8xQ16x", headers)
    segments = [Segment(*row) for row in rows if row[0] in (_PT_LOAD, _PT_DYNAMIC, _PT_NOTE)]
    if any(each.role == _PT_LOAD and each.start + each.size > file.size for each in segments):
        raise Damaged("is cut short")
    if not any(each.role == _PT_DYNAMIC for each in segments):
        raise Damaged("is not a library")
    return segments


def read_notes(file: Content) -> bytes:
    segments = [each for each in library_segments(file) if each.role == _PT_NOTE]
    return b"".join(file.at(each.start, min(each.size, 4096)) for each in segments[:8])


def read_links(file: Content) -> Links | None:
    if not (segments := library_segments(file)):
        return None

    def offset(address: int) -> int:
        for each in segments:
            if each.role == _PT_LOAD and 0 <= address - each.address < each.size:
                return each.start + address - each.address
        raise Damaged("is not a library")

    dynamic = next(each for each in segments if each.role == _PT_DYNAMIC)
    tags, needed = dict[int, int](), []
    for tag, value in struct.iter_unpack("=QQ", file.part(dynamic.start, min(dynamic.size & ~15, 16384))):
        if not tag:
            break
        tags[tag] = value
        if tag == _DT_NEEDED:
            needed.append(value)
    strings = file.part(offset(tags.get(_DT_STRTAB, 0)), tags.get(_DT_STRSZ, 0))

    def text(at: int, limit: int = _MAX_NAME) -> str:
        return strings[at : max(strings.find(b"\0", at, at + limit), 0)].decode(*_NAMES)

    wanted, defined = (
        file.at(offset(tags[t]), 8192) if t in tags else b"" for t in (_DT_VERNEED, _DT_VERDEF)
    )
    return Links(
        text(tags[_DT_SONAME]) if _DT_SONAME in tags else "",
        tuple(map(text, needed[:256])),
        text(tags[_DT_RPATH], _MAX_PATHS) if _DT_RPATH in tags and _DT_RUNPATH not in tags else "",
        text(tags[_DT_RUNPATH], _MAX_PATHS) if _DT_RUNPATH in tags else None,
        tuple((text(library), text(name)) for library, name in _needed_versions(wanted)),
        frozenset(map(text, _defined_versions(defined))),
    )


def _needed_versions(table: bytes) -> list[tuple[int, int]]:
    """It is a chain of libraries, each with a chain of versions. A weak one need not be there."""
    found: list[tuple[int, int]] = []
    at, step = 0, 1
    while step and at + 16 <= len(table):
        library, first, step = struct.unpack_from("=4xIII", table, at)
        place, more = at + first, 1
        while more and place + 16 <= len(table) and len(found) < 256:
            flags, name, more = struct.unpack_from("=4xH2xII", table, place)
            found += [] if flags & 2 else [(library, name)]
            place += max(more, 16)
        at += max(step, 16)
    return found


def _defined_versions(table: bytes) -> list[int]:
    found, at, step = [], 0, 1
    while step and at + 20 <= len(table):
        first, step = struct.unpack_from("=12xII", table, at)
        found.append(int.from_bytes(table[at + first : at + first + 4], sys.byteorder))
        at += max(step, 20)
    return [] if step else found  # A list that is cut off tells nothing.


def read_section(file: Content, name: bytes) -> tuple[int, int]:
    """Returns where a library's section starts and ends, or zeros."""
    if not library_segments(file):
        return 0, 0
    table, count, names = struct.unpack_from("=40xQ12xHH", file.part(0, _ELF_HEADER_SIZE))
    if names >= count:
        return 0, 0
    rows = list(struct.iter_unpack("=I20xQQ24x", file.part(table, count * 64)))
    strings = file.part(rows[names][1], min(rows[names][2], 1 << 20))
    found = (row for row in rows if strings.startswith(name + b"\0", row[0]))
    return next(((start, start + size) for _, start, size in found), (0, 0))


def cached_paths(cache: bytes, name: str) -> list[str]:
    """Where an ld.so.cache says that this machine's copies of a library are, best first."""
    table, size, strings = cache_table(cache)
    # Searching for the name, and then for entries that point to it, spares unpacking every entry.
    wanted, at, places = name.encode(errors="surrogatepass") + b"\0", strings - 1, list[int]()
    for _ in range(_MAX_COPIES):
        if (at := cache.find(wanted, at + 1)) < 0:
            break
        key, place = struct.pack("=I", at - strings), -1
        while len(places) < _MAX_COPIES * size and (place := table.find(key, place + 1)) >= 0:
            places.append(place)
    paths = []
    for index in sorted(place // size for place in places if place % size == 4)[:_MAX_COPIES]:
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
