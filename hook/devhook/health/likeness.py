"""Like for like: a device against its siblings and its own past, and a PCIe link against both of its ends.

It reads only what any user can, and quickly, so that a start can do it where no monitor does.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice

from devhook.families.interface import Family
from devhook.host import Host, pci
from devhook.host.pcie import Hop, Links
from devhook.model import Json
from devhook.model.checks import LINK_DEGRADED
from devhook.model.device import Device
from devhook.model.grant import GUEST_DEVICE, NETWORK_ROLES, Scan, Terms
from devhook.model.health import HALF, Note, Trait, Traits

# Siblings are looked for in runs of this many functions, which bounds what one start reads.
_RUN = 32
_RESEAT = "reseat it; lspci -vv -s {bdf}"
_LANES = Trait("lanes", LINK_DEGRADED, "its PCIe link has {value} lanes", _RESEAT, "{} lanes")
# A slot that can be seen says itself how wide the link should be, and may be narrow by design.
_LANES_IN_SLOT = _LANES._replace(takes="")
# An idle GPU lowers its link's speed, and some boards its width too. It is held to itself and its siblings
# as they are at that speed, which here takes the place of the port.
RESTING_LANES = _LANES._replace(name="resting lanes")
_RESTING_SPEED = 5


def past_name(trait: Trait, port: str) -> str:
    """Returns the name under which a trait's best value is remembered."""
    return f"{trait.name} {port}".strip()


class Likeness:
    def __init__(
        self, host: Host, family: Family, terms: Terms, scan: Scan, more: Mapping[str, Traits] | None = None
    ) -> None:
        """`more` has the traits that only the monitor's look reads."""
        self._host, self._read, self._more = host, family.steps().read_traits, more or {}
        self._rests, self.links = family.role not in NETWORK_ROLES, Links(host)
        self._board = scan.network.board_file if scan.network else ""
        # The first device on each function stands for it.
        firsts = {device.key: device for device in reversed(scan.devices)}
        self.owners = {key: self._owner(device) for key, device in reversed(firsts.items())}

        def is_set_aside(device: Device) -> bool:
            """Such as one that manages a switch. A guest's devices are all left to be named."""
            return device.by_name_only and family.role != GUEST_DEVICE

        self.functions = {
            key: firsts[key]
            for key, owner in self.owners.items()
            if key == owner and not (is_set_aside(firsts[key]) or terms.denies(firsts[key]))
        }
        self._order = [device for device in self.functions.values() if device.path]
        self._runs = {device.key: place // _RUN for place, device in enumerate(self._order)}
        self._groups: dict[str, list[Device]] = {}
        self._traits: dict[str, Traits] = {}
        self._usual: dict[str, Traits] = {}
        self.models: dict[str, str] = {}

    def _owner(self, device: Device) -> str:
        """A virtual function has its physical function's link and ports."""
        try:
            return (device.path and self._host.link_name(f"{device.path}/physfn")) or device.key
        except OSError:
            return ""

    def notes(self, devices: Sequence[Device], known: Mapping[str, Json]) -> list[Note]:
        found = []
        for key in dict.fromkeys(device.key for device in devices):
            if function := self.functions.get(self.owners.get(key, "")):
                best = known[function.key]["best"] if function.key in known else {}
                found += [note._replace(key=key) for note in self._judge(function, best)]
        return found

    def traits(self, device: Device) -> Traits:
        if device.key not in self._traits:
            traits = self._traits[device.key] = dict(self._more.get(device.key, {}))
            with suppress(OSError):  # These can only warn, so what cannot be read is not compared.
                traits |= self._read(self._host, device)
            for hop in self.links.above(pci.owner(device.path)[1])[:1]:
                if self._is_resting(hop):
                    traits[RESTING_LANES, f"{hop.speed} {hop.best_lanes}"] = hop.lanes
                else:
                    traits[_LANES_IN_SLOT if hop.is_known else _LANES, ""] = hop.lanes
        return self._traits[device.key]

    def _is_resting(self, hop: Hop) -> bool:
        return self._rests and hop.speed <= _RESTING_SPEED < hop.best_speed

    def siblings(self, device: Device) -> list[Device]:
        """Returns the same function of the same board at the same depth of the tree, itself included.

        A card's second port, and a card on another part of the tree, often has another use.
        """
        if device.key not in self._groups and device.key in self._runs:
            run, groups = self._runs[device.key], dict[tuple[str, str, int], list[Device]]()
            for other in self._order[run * _RUN : (run + 1) * _RUN]:
                self.models[other.key] = model = self._model(other)
                group = groups.setdefault((model or other.key, other.bdf[-1], other.path.count("/")), [])
                group.append(other)
                self._groups[other.key] = group
        return self._groups.get(device.key, [device])

    def _model(self, device: Device) -> str:
        try:
            board = self._board and self._host.read(f"{device.path}/{self._board.format(name=device.name)}")
            return board or pci.model(self._host, device.path)
        except OSError:
            return ""

    def _judge(self, device: Device, best: Mapping[str, float]) -> Iterator[Note]:
        """Yields one note at most for each port, one for the PCIe link, and one for each other trait."""
        own, group, told = self.traits(device), self.siblings(device), set[str]()
        is_usual = self._is_usual(own, group)
        if note := next(self._poor_links(device), None):
            yield note
            own = {
                part: value
                for part, value in own.items()
                if part[0] not in (_LANES, _LANES_IN_SLOT, RESTING_LANES)
            }
        for (trait, port), value in own.items() if best or not is_usual else ():
            before = best.get(past_name(trait, port), 0)
            if port and port in told:
                continue
            if isinstance(value, int | float) and value < before:
                forget = f"; if that is meant: devhook monitor --forget {device.key}"
                yield _note(device, trait, port, value, "before", before, forget)
                told.add(port)
            elif trait.takes and not is_usual and (odd := self._oddity(trait, port, value, group)):
                yield _note(device, trait, port, odd[0], "its siblings", odd[1])
                told.add(port)

    def _is_usual(self, own: Traits, group: list[Device]) -> bool:
        """Says whether most of the group are just like it, and reads no more of them than that takes."""
        if self._usual.get(group[0].key) != own:
            alike = (other for other in group if self.traits(other) == own)
            if next(islice(alike, len(group) // 2, None), None) is None:
                return False
            self._usual[group[0].key] = own
        return True

    def _oddity(
        self, trait: Trait, port: str, value: float | str | frozenset[str], group: list[Device]
    ) -> tuple[object, object] | None:
        """Returns what it has or lacks, and what it should have, if enough of its siblings differ."""
        values = [traits[trait, port] for traits in map(self.traits, group) if (trait, port) in traits]
        enough = (len(values) + 1) // 2 if trait.takes == HALF else len(values) // 2 + 1
        if isinstance(value, frozenset):
            members = [member for each in values if isinstance(each, frozenset) for member in each - value]
            lacking = sorted({member for member in members if members.count(member) >= enough})
            return (" and ".join(lacking), "") if lacking else None
        if isinstance(value, str):
            return next(((value, v) for v in values if v != value and values.count(v) >= enough), None)
        higher = sorted(v for v in values if isinstance(v, int | float) and v > value)
        return (value, higher[-enough]) if len(higher) >= enough else None

    def _poor_links(self, device: Device) -> Iterator[Note]:
        for hop in self.links.above(pci.owner(device.path)[1]):
            link = "its PCIe link" if hop.bdf == device.bdf else f"the PCIe link of {hop.bdf}, above it,"
            remedy = _RESEAT.format(bdf=hop.bdf)
            if hop.is_narrow and not self._is_resting(hop):
                text = f"{link} has {hop.lanes} lanes, and can have {hop.best_lanes}"
                yield Note(device.key, LINK_DEGRADED, text, remedy)
            elif hop.is_known and hop.speed < hop.best_speed and not self._rests:
                text = f"{link} runs at {hop.speed:g} GT/s, and can run at {hop.best_speed:g}"
                yield Note(device.key, LINK_DEGRADED, text, remedy)


def _note(
    device: Device, trait: Trait, port: str, value: object, unlike: str, norm: object, advice: str = ""
) -> Note:
    value, norm = (f"{each:g}" if isinstance(each, float) else each for each in (value, norm))
    text = f"{trait.text.format(port=port, value=value)}, unlike {unlike}"
    text += f" ({trait.norm.format(norm)})" if trait.norm else ""
    return Note(device.key, trait.check, text, trait.remedy.format(bdf=device.key) + advice)
