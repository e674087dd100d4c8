"""Lists of names as Slurm writes them, such as gpu[01-16,20],login1."""

import re
from collections.abc import Iterable

_RANGES = re.compile(r"\[(\d{1,9}(?:-\d{1,9})?(?:,\d{1,9}(?:-\d{1,9})?)*)\]")
_MAX_SPAN = 1024


def _members(names: str) -> list[str]:
    return re.split(r",(?![^\[]*\])", names)


def _spans(ranges: str) -> list[tuple[range, int]]:
    """Each span's numbers, and the width to which they are padded."""
    ends = (span.partition("-") for span in ranges.split(","))
    return [(range(int(first), int(last or first) + 1), len(first)) for first, _, last in ends]


def spelled_out(names: str) -> list[str]:
    """For short lists, in which a name has at most one bracket."""
    found = []
    for member in _members(names):
        head, *rest = _RANGES.split(member, maxsplit=1)
        spans = _spans(rest[0]) if rest else []
        found += [f"{head}{n:0{width}}{rest[1]}" for span, width in spans for n in span[:_MAX_SPAN]] or [head]
    return found


def has_name(names: str, name: str) -> bool:
    """The list may have the shell's patterns too."""
    return any(_matches(member, name) for member in _members(names))


def _matches(pattern: str, name: str) -> bool:
    head, *rest = _RANGES.split(pattern, maxsplit=1)
    if not rest:
        return _fits(name, pattern)
    ranges, tail = rest

    def is_listed(digits: str) -> bool:
        # To the shell, [135] is any one of those digits.
        as_shell = ranges.isdecimal() and len(digits) == 1 and digits in ranges
        number = int(digits)
        return as_shell or any(number in span and digits == f"{number:0{w}}" for span, w in _spans(ranges))

    cuts = ((start, end) for end in range(len(name) + 1) for start in range(end))
    return any(
        name[start:end].isdecimal()
        and _fits(name[:start], head)
        and is_listed(name[start:end])
        and _matches(tail, name[end:])
        for start, end in cuts
    )


def _fits(name: str, pattern: str) -> bool:
    if set(pattern).isdisjoint("*?["):
        return name == pattern
    from fnmatch import fnmatchcase

    return fnmatchcase(name, pattern)


def abridged(names: Iterable[str]) -> list[str]:
    """Returns the names with those that differ only in their last number put together."""
    alike: dict[tuple[str, int, str], set[int]] = {}
    for name in names:
        if match := re.fullmatch(r"(.*?)([0-9]{1,9})([^0-9]*)", name):
            alike.setdefault((match[1], len(match[2]), match[3]), set()).add(int(match[2]))
        else:
            alike[name, 0, ""] = set()
    members = []
    for (head, width, tail), numbers in sorted(alike.items()):
        firsts, lasts = (sorted(n for n in numbers if n + step not in numbers) for step in (-1, 1))
        spans = (dict.fromkeys(f"{end:0{width}}" for end in ends) for ends in zip(firsts, lasts, strict=True))
        ranges = ",".join(map("-".join, spans))
        members.append(f"{head}[{ranges}]{tail}" if len(numbers) > 1 else head + ranges + tail)
    return members
