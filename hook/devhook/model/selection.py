"""One variable's value, read as selectors."""

from collections.abc import Callable
from typing import NamedTuple

from devhook.errors import BadInput, shorten

MAX_VALUE = 1 << 20
MAX_SELECTORS = 4096

# An index, or the one spelling of a name, BDF or UUID.
Key = int | str


class Selection(NamedTuple):
    variable: str
    value: str
    named: tuple[Key, ...] = ()
    excluded: tuple[Key, ...] = ()
    all: bool = False
    auto: bool = False
    none: bool = False
    # How it was read, where its author may have meant something else.
    reading: str = ""
    # It is the policy's, for a container that set none.
    is_default: bool = False

    def __str__(self) -> str:
        return f"{self.variable}={shorten(self.value.strip(), 80)}"

    @property
    def keys(self) -> tuple[Key, ...]:
        return self.named + self.excluded

    @property
    def has_cdi_names(self) -> bool:
        """Says whether it has names whose devices only a runtime knows."""
        return any("=" in str(key) for key in self.keys)


def parse_selection(
    variable: str, value: str, takes_auto: bool = False, spell: Callable[[str], str] = str
) -> Selection | None:
    """Returns None for a value that asks for nothing."""
    if len(value) > MAX_VALUE:
        raise BadInput(f"{variable}: longer than the limit of {MAX_VALUE >> 20} MiB")
    words = split_list(value)
    lowered = [word.lower() for word in words]
    if not words or "void" in lowered:
        return None
    # As in NVIDIA's toolkit, the first of these two decides.
    keyword = next((word for word in lowered if word in ("all", "none")), "")
    if keyword == "none":
        reading = (
            "`none` wins, so the rest is ignored and it selects nothing" if len(set(lowered)) > 1 else ""
        )
        return Selection(variable, value, none=True, reading=reading)
    auto = takes_auto and "auto" in lowered
    keywords = ("all", "none", "auto") if auto else ("all", "none")
    named, excluded = _keys(variable, [word for word in words if word.lower() not in keywords], spell)
    everything = keyword == "all" or (bool(excluded) and not named and not auto)
    reading = ""
    if "none" in lowered:
        reading = "`all` comes first, so `none` is ignored"
    elif named and words[0].startswith("^"):
        reading = (
            "^ excludes only the entry that it is on, not the whole list as in NCCL, so the rest is selected"
        )
    return Selection(variable, value, named, excluded, everything, auto and not everything, reading=reading)


def _keys(
    variable: str, words: list[str], spell: Callable[[str], str]
) -> tuple[tuple[Key, ...], tuple[Key, ...]]:
    named: dict[Key, None] = {}
    excluded: dict[Key, None] = {}
    budget = MAX_VALUE  # Overlapping ranges add no selectors, yet each costs time.
    for word in words:
        excluding = word[0] == "^" and len(word) > 1
        keys = _expand(spell(word[1:] if excluding else word))
        budget -= len(keys)
        (excluded if excluding else named).update(dict.fromkeys(keys))
        if budget < 0 or len(named) + len(excluded) > MAX_SELECTORS:
            raise BadInput(f"{variable}: more than the limit of {MAX_SELECTORS:,} selectors")
    return tuple(named), tuple(excluded)


def split_list(value: str) -> list[str]:
    words = (word.strip("\"'") for word in value.replace(",", " ").split())
    return list(dict.fromkeys(word for word in words if word))


def _expand(word: str) -> list[Key]:
    first, _, last = word.partition("-")
    if _is_number(first) and _is_number(last) and int(first) <= int(last):
        return list(range(int(first), min(int(last), int(first) + MAX_SELECTORS) + 1))
    return [device_key(word)]


def device_key(word: str) -> Key:
    # Time slicing numbers the replicas of one device: "name::2".
    device, _, replica = word.rpartition("::")
    if device and _is_number(replica):
        word = device
    if _is_number(word):
        return int(word)
    whole, _, part = word.partition(":")
    if _is_number(whole) and _is_number(part):
        return f"{int(whole)}:{int(part)}"
    if is_uuid(lowered := word.lower()):
        return lowered
    return normal_bdf(lowered) or word


def normal_bdf(text: str) -> str:
    """The kernel's spelling of a PCI address, or "" if this is none."""
    parts = text.lower().split(":")
    if len(parts) == 2:
        parts.insert(0, "0000")
    if len(parts) != 3:
        return ""
    domain, bus, slot = parts
    sized = 4 <= len(domain) <= 8 and len(bus) == 2 and len(slot) == 4
    if not (sized and slot[2] == "." and slot[3] in "01234567" and _is_hex(domain + bus + slot[:2])):
        return ""
    return f"{int(domain, 16):04x}:{bus}:{slot}"


def is_uuid(text: str) -> bool:
    return [len(part) for part in text.split("-")] == [8, 4, 4, 4, 12] and _is_hex(text.replace("-", ""))


def _is_hex(text: str) -> bool:
    return not text.strip("0123456789abcdef")


def _is_number(text: str) -> bool:
    return len(text) <= 64 and text.isascii() and text.isdigit()
