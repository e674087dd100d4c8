"""An ld.so.cache with more libraries in it, in the format that every glibc since 2.2 reads."""

import os
import re
import struct
import sys
from bisect import bisect_left
from functools import lru_cache

from devhook.linux.loader_formats import CACHE_FLAGS, NEW_CACHE, PATH_MAX, Damaged, cache_table

# The count of entries, the size of the strings, the byte order, and the offset of the extensions.
_HEADER = struct.Struct("=20sIIB3xI12x")
# Its flags, the offsets of its name and its path, an unused word, and its hardware capabilities.
_ENTRY = struct.Struct("=IIIIQ")
# An extension's tag, flags, offset and size.
_SECTION = struct.Struct("=IIII")
_FLAGS_32, _HWCAPS_TAG, _EXTENSIONS_MAGIC, _MAX_SECTIONS = 3, 1, 0xEAA42174, 16
_BYTE_ORDER = 2 if sys.byteorder == "little" else 3


def with_libraries(cache: bytes, libraries: list[tuple[str, bool]]) -> bytes:
    """Each library is its path, and whether it is a 32-bit one. Any that it has are passed over."""
    table, size, base = cache_table(cache) if cache else (b"", _ENTRY.size, 0)
    is_new = size == _ENTRY.size
    rows = (
        list(_ENTRY.iter_unpack(table))
        if is_new
        else [(*row, 0, 0) for row in struct.iter_unpack("=III", table)]
    )

    def text(offset: int) -> bytes:
        return cache[base + offset : base + offset + PATH_MAX].partition(b"\0")[0]

    def place_of(name: bytes) -> int:
        """The loader bisects, and the entries run from the last name to the first."""
        ours = _order(name)
        return bisect_left(rows, True, key=lambda row: _order(text(row[1])) <= ours)

    added = []
    for library, is_32_bit in libraries:
        path, flags = os.fsencode(library), _FLAGS_32 if is_32_bit else CACHE_FLAGS
        name = os.path.basename(path)
        at = place_of(name)
        if not any(row[0] == flags and _is_same(text(row[2]), path) for row in rows[at : at + 8]):
            added.append((at, name, path, flags))
    if not added:
        return cache

    # All that follows the table is kept as it is, and moves by as much as the table grows.
    old_end = base + (_HEADER.size + len(table) if is_new and cache else 0)
    new_end = _HEADER.size + _ENTRY.size * (len(rows) + len(added))
    rest, shift = bytearray(cache[old_end:]), new_end - (old_end - base)
    try:
        extensions = _move_extensions(cache, base, rest, old_end, new_end) if is_new and cache else 0
        entries = [_ENTRY.pack(flags, key + shift, value + shift, *more) for flags, key, value, *more in rows]
    except struct.error:
        raise Damaged("is garbled") from None
    rest.append(0)
    for at, name, path, flags in sorted(added, key=lambda each: (-each[0], _order(each[1]))):
        start = new_end + len(rest)
        entries.insert(at, _ENTRY.pack(flags, start + len(path) - len(name), start, 0, 0))
        rest += path + b"\0"
    return b"".join(
        [_HEADER.pack(NEW_CACHE, len(entries), len(rest), _BYTE_ORDER, extensions), *entries, rest]
    )


def _is_same(listed: bytes, path: bytes) -> bool:
    # Where /lib is a link, ldconfig lists /usr/lib's libraries under it.
    return path in (listed, b"/usr" + listed)


# Every search passes the same few entries.
@lru_cache(128)
def _order(name: bytes) -> list[tuple[bool, int]]:
    """glibc compares runs of digits as numbers, and puts them after any other character."""
    return [
        (True, int(part[:18])) if part.isdigit() else (False, part[0])
        for part in re.findall(rb"\d+|\D", name)
    ]


def _move_extensions(cache: bytes, base: int, rest: bytearray, old_end: int, new_end: int) -> int:
    """They name the glibc-hwcaps directories that some entries are in. Returns their new offset, or 0."""
    at = _HEADER.unpack_from(cache, base)[4] - old_end
    if at < 0 or struct.unpack_from("=I", rest, at)[0] != _EXTENSIONS_MAGIC:
        return 0
    for number in range(min(struct.unpack_from("=I", rest, at + 4)[0], _MAX_SECTIONS)):
        section = at + 8 + number * _SECTION.size
        tag, flags, offset, size = _SECTION.unpack_from(rest, section)
        _SECTION.pack_into(rest, section, tag, flags, offset - old_end + new_end, size)
        if tag == _HWCAPS_TAG:
            names = struct.Struct(f"={min(size // 4, 256)}I")
            moved = (name + base - old_end + new_end for name in names.unpack_from(rest, offset - old_end))
            names.pack_into(rest, offset - old_end, *moved)
    return int(at + new_end)
