"""The devices that one variable can select, by each name that it can give them."""

from collections.abc import Iterable, Sequence

from devhook.model.caller import START
from devhook.model.device import Device
from devhook.model.grant import Terms
from devhook.model.selection import Key

_MAX_LISTED, _MAX_DOUBTS = 32, 4


class Catalog:
    def __init__(
        self, devices: Sequence[Device], idle: Sequence[Device] = (), indices: dict[int, Device] | None = None
    ) -> None:
        self.devices = list(devices)
        if indices is None:
            indices = {device.index: device for device in devices if device.index is not None}
        self.indices = indices
        # What the variable speaks for.
        self.members = [*devices, *idle]
        # Why a selector that matches nothing may still be right.
        self.doubt = doubts(devices)
        self.table: dict[Key, list[Device]] = {index: [device] for index, device in indices.items()}
        self.add(devices)
        self.add([device for device in idle if device.bdf not in self.table])

    def add(self, devices: Iterable[Device]) -> None:
        for device in devices:
            for key in device.keys:
                self.table.setdefault(key, []).append(device)

    def find(self, keys: Iterable[Key]) -> list[Device]:
        return list(dict.fromkeys(device for key in keys for device in self.table.get(key, ())))

    def choices(self) -> str:
        numbers = {device: f"{index} = " for index, device in self.indices.items()}
        usable = [device for device in self.devices if not device.unavailable]
        valid = [numbers.get(device, "") + device.label for device in usable[:_MAX_LISTED]]
        if len(usable) > _MAX_LISTED:
            valid.append(f"and {len(usable) - _MAX_LISTED} more in `devhook list`")
        return ", ".join(valid) or "`devhook list`; this host offers none"


def doubts(devices: Sequence[Device]) -> str:
    return "; ".join(list(dict.fromkeys(device.doubt for device in devices if device.doubt))[:_MAX_DOUBTS])


def wants_idle(terms: Terms, devices: Sequence[Device]) -> bool:
    """Says whether the answer may depend on a function with no device, which takes a scan of the bus."""
    names = {key for selection in terms.selections for key in selection.keys if isinstance(key, str)}
    is_unexplained = bool(names and names.difference(key for device in devices for key in device.keys))
    return terms.purpose != START or is_unexplained or (terms.stance.gives and terms.takes_any)
