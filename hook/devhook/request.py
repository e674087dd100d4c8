"""Variables to selectors."""

from __future__ import annotations

from devhook.errors import BadInput, shorten

MELLANOX = "MELLANOX_VISIBLE_DEVICES"
RDMA = "RDMA_VISIBLE_DEVICES"
NVIDIA = "NVIDIA_VISIBLE_DEVICES"
VFIO = "VFIO_VISIBLE_DEVICES"
VARIABLES = (MELLANOX, RDMA, NVIDIA, VFIO)

MAX_VALUE = 1 << 20
MAX_SELECTORS = 4096

# An index, or the one spelling of a name, BDF or UUID.
Key = int | str


class Selection:
    """One variable's value."""

    def __init__(self, variable: str, value: str) -> None:
        if len(value) > MAX_VALUE:
            raise BadInput(f"{variable}: longer than the limit of {MAX_VALUE >> 20} MiB")
        self.variable = variable
        self.value = value
        self.named: dict[Key, None] = {}
        self.excluded: dict[Key, None] = {}
        words = split_list(value)
        lowered = [word.lower() for word in words]
        self.void = not words or "void" in lowered
        # As in NVIDIA's toolkit, the first of these two decides.
        keyword = next((word for word in lowered if word in ("all", "none")), "")
        self.auto = False
        if not self.void and keyword != "none":
            self._collect(words)
        self.none = keyword == "none"
        self.all = keyword == "all" or (bool(self.excluded) and not self.named and not self.auto)

    def _collect(self, words: list[str]) -> None:
        budget = MAX_VALUE  # Overlapping ranges add no selectors, yet each costs time.
        for word in words:
            if word.lower() == "auto" and self.variable in (MELLANOX, RDMA):
                self.auto = True
            elif word.lower() not in ("all", "none"):
                excluding = word[0] == "^" and len(word) > 1
                keys = _expand(word[1:] if excluding else word)
                budget -= len(keys)
                (self.excluded if excluding else self.named).update(dict.fromkeys(keys))
                if budget < 0 or len(self.named) + len(self.excluded) > MAX_SELECTORS:
                    raise BadInput(f"{self.variable}: more than the limit of {MAX_SELECTORS:,} selectors")

    def __str__(self) -> str:
        return f"{self.variable}={shorten(self.value.strip(), 80)}"


class Request:
    """What a container asks for. It is false when that is nothing."""

    def __init__(self, env: dict[str, str]) -> None:
        self.env = env
        selections = (Selection(variable, env.get(variable, "")) for variable in VARIABLES)
        self.selections = {selection.variable: selection for selection in selections if not selection.void}

    def __bool__(self) -> bool:
        return bool(self.selections)

    def __str__(self) -> str:
        return " ".join(map(str, self.selections.values()))

    def words(self, variable: str) -> list[str]:
        return split_list(self.env.get(variable, "")[:MAX_VALUE])[:MAX_SELECTORS]


def parse_env(entries: list[str]) -> dict[str, str]:
    """The last entry for a name wins, as in the runtimes and enroot."""
    return {name: value for name, equals, value in (entry.partition("=") for entry in entries) if equals}


def split_list(value: str) -> list[str]:
    words = (word.strip("\"'") for word in value.replace(",", " ").split())
    return list(dict.fromkeys(word for word in words if word))


def _expand(word: str) -> list[Key]:
    first, _, last = word.partition("-")
    if _is_number(first) and _is_number(last) and int(first) <= int(last):
        return list(range(int(first), min(int(last), int(first) + MAX_SELECTORS) + 1))
    return [device_key(word)]


def device_key(word: str) -> Key:
    # Time slicing numbers the replicas of one GPU: "uuid::2", or "nvidia0/vgpu2" on GKE.
    for separator in ("::", "/vgpu"):
        device, _, replica = word.rpartition(separator)
        if device and _is_number(replica):
            word = device
    if _is_number(word):
        return int(word)
    gpu, _, instance = word.partition(":")
    if _is_number(gpu) and _is_number(instance):
        return f"{int(gpu)}:{int(instance)}"
    lowered = word.lower()
    if lowered.startswith(("gpu-", "mig-")) or is_uuid(lowered):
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
