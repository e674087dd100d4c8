"""The PCIe links between a function and the CPU."""

from contextlib import suppress
from typing import NamedTuple

from devhook.host import Host

# QEMU's, the TI switch that QEMU emulates, VMware's, Amazon's, Google's and Microsoft's.
_EMULATED = ("0x1b36", "0x104c", "0x15ad", "0x1d0f", "0x1ae0", "0x1414")
# Functions with no link of their own say 0, 63 or 255.
_MAX_LANES = 32


class Hop(NamedTuple):
    # The function at its lower end.
    bdf: str
    lanes: int
    # In GT/s, or 0 where it is not known.
    speed: float
    # What both ends can do, or the lower end alone where the upper one is not known, as in a guest.
    best_lanes: int
    best_speed: float
    is_known: bool

    @property
    def is_narrow(self) -> bool:
        """A slot that cannot be seen may well have half of a card's lanes."""
        return self.lanes < (self.best_lanes if self.is_known else self.best_lanes // 2)


def is_emulated(host: Host, bridge: str) -> bool:
    return host.read(f"{bridge}/vendor") in _EMULATED


class Links:
    """Reads each link once, however many functions are below it."""

    def __init__(self, host: Host) -> None:
        self._host, self._hops = host, dict[str, list[Hop]]()

    def above(self, function: str) -> list[Hop]:
        """Returns them from the function's own upwards. A switch's two ports have no link between them."""
        if function not in self._hops:
            port, _, bdf = function.rpartition("/")
            hops = []
            if "." in bdf and ":" in bdf:
                with suppress(OSError):  # These can only warn, so what cannot be read is not judged.
                    hops = self._read(function, port)
                hops += self.above(port.rpartition("/")[0])
            self._hops[function] = hops
        return self._hops[function]

    def _read(self, function: str, port: str) -> list[Hop]:
        if not 0 < (lanes := self._number(function, "current_link_width")) <= _MAX_LANES:
            return []
        own, slot = (self._number(end, "max_link_width") for end in (function, port))
        fastest, speed = (self._number(function, f"{name}_link_speed") for name in ("max", "current"))
        is_known = 0 < slot <= _MAX_LANES and not is_emulated(self._host, port)
        own = own if own <= _MAX_LANES else 0
        if is_known:
            own, fastest = min(own, slot), min(fastest, self._number(port, "max_link_speed"))
        bdf = function.rpartition("/")[2]
        return [Hop(bdf, int(lanes), speed, int(own), fastest if speed else 0, is_known)]

    def _number(self, function: str, name: str) -> float:
        word = self._host.read(f"{function}/{name}").partition(" ")[0]
        return float(word) if word.isascii() and word.replace(".", "", 1).isdecimal() else 0
