"""What every kind of network adapter has: ports, and libraries whose variables name adapters."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

# The second is a port whose driver does not tell, which is taken to be up.
ACTIVE, UNTOLD = "ACTIVE", "UNTOLD"

# The link layer that `auto` takes where another has just as much bandwidth.
PREFERRED_LAYER = "InfiniBand"

# The bridges above a card, from the top, and its NUMA node.
Position = tuple[list[str], int | None]


class Port(NamedTuple):
    number: str
    # Empty where it was not read, since each state is a question to the firmware.
    state: str
    link_layer: str
    # 0 where it is not known.
    gbps: float = 0

    @property
    def active(self) -> bool:
        return self.state in (ACTIVE, UNTOLD)


class Link(NamedTuple):
    ports: tuple[Port, ...] = ()
    # Why the ports could not be read.
    error: str = ""
    # It is a virtual or scalable function, which shares the ports of its card. Read only for `auto`.
    is_secondary: bool = False
    # The family's own record of it.
    facts: object = None

    @property
    def active_ports(self) -> list[Port]:
        return [port for port in self.ports if port.active]


class Selects(NamedTuple):
    """A library's variable that lists adapters, or with a leading ^ those to leave out."""

    variable: str
    # Turns its words into names, each with whether it must match exactly or is a prefix.
    syntax: Callable[[list[str]], list[tuple[str, bool]]]
    # Whether a word is meant as an adapter, given the names of the host's.
    is_adapter: Callable[[str, Collection[str]], bool] = lambda word, known: True

    def allows(self, words: list[str], name: str) -> bool:
        if not words:
            return True
        return any(_matches(entry, name) for entry in self.syntax(words)) != words[0].startswith("^")

    def unmatched(self, words: list[str], usable: Collection[str], known: Collection[str]) -> list[str]:
        """Returns the entries that stand for none of the usable adapters."""
        if not words or words[0].startswith("^"):
            return []
        entries = (
            e for word, e in zip(words, self.syntax(words), strict=True) if self.is_adapter(word, known)
        )
        return list(dict.fromkeys(e[0] for e in entries if not any(_matches(e, name) for name in usable)))


def _matches(entry: tuple[str, bool], name: str) -> bool:
    return name == entry[0] if entry[1] else name.startswith(entry[0])


class Network(NamedTuple):
    """What the link checks and `auto` need to know of one family of adapters."""

    # The command that shows a port, and what brings one up.
    status_command: str
    manager: str
    # Its keys under [expect].
    ports_key: str
    gbps_key: str
    # The variables that must name adapters which the container has, and those that narrow `auto`.
    checked: tuple[Selects, ...]
    guiding: tuple[Selects, ...]
    # Whether jobs use every port that opens. Otherwise a port with no cable is normal.
    uses_every_port: bool = False
    # By name. Empty unless the choice or a count depends on them.
    links: Mapping[str, Link] = {}
    # The admin's word on where the cards sit, and the file that has it.
    topology: Mapping[str, Position] = {}
    topology_file: str = ""
    # What to do where `auto` had to guess.
    guess_remedy: str = "name the adapters"
    # Below a function's directory, the file that names its board. Otherwise its PCI ids do.
    board_file: str = ""
