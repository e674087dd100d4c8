"""Which nodes are of one kind, and how each differs from most of its kind."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from devhook.compare.lines import ADDRESS, Profile

T = TypeVar("T")
# By fact: each function's value.
Facts = Mapping[str, tuple[str, ...]]
Cards = Counter[tuple[str, ...]]

LAYER = "link layer"
# A group that differs a little from one this many times as large is not a kind of its own.
_MINORITY = 4
# Odd groups are matched against this many of the largest kinds.
_CANDIDATES = 16
_ROOT_CAUSES = ("model", LAYER, "up ")
# A GPU that is idle does not tell these.
_MAY_BE_UNTOLD = ("lanes", "firmware")


class Members(NamedTuple):
    profile: Profile
    hosts: Sequence[str]


class Difference(NamedTuple):
    family: str
    # "" for a fact of every device of the family.
    device: str
    fact: str
    value: str
    usual: str


class _Group(NamedTuple):
    """Nodes with the same cards on the same kinds of network."""

    members: list[Members]
    size: int
    product: str
    cards: Cards
    models: Cards


def count_of(facts: Facts) -> int:
    return len(next(iter(facts.values()), ()))


def _cards(profile: Profile, *marks: str) -> list[tuple[str, ...]]:
    return [
        (family, *row)
        for family, facts in profile.devices.items()
        for row in zip(*(column for fact, column in facts.items() if fact.startswith(marks)), strict=True)
    ]


def size_of(group: Iterable[Members]) -> int:
    return sum(len(members.hosts) for members in group)


def kinds_of(everyone: Iterable[Members]) -> list[list[Members]]:
    """Returns them largest first. A few nodes that have nearly what many have are of that kind, and odd."""
    alike: dict[tuple[str, tuple[tuple[str, ...], ...]], list[Members]] = {}
    for members in everyone:
        cards = tuple(sorted(_cards(members.profile, "model", "board", LAYER)))
        alike.setdefault((members.profile.product, cards), []).append(members)
    groups = (
        _Group(
            members, size_of(members), product, Counter(cards), Counter(_cards(members[0].profile, "model"))
        )
        for (product, cards), members in alike.items()
    )
    kinds: list[_Group] = []
    for group in sorted(groups, key=lambda group: (-group.size, -group.cards.total())):
        shares = [
            (_share(group, kind), kind) for kind in kinds[:_CANDIDATES] if kind.product == group.product
        ]
        share, nearest = max(shares, key=lambda each: each[0], default=(0, group))
        if share:
            nearest.members.extend(group.members)
        else:
            kinds.append(group)
    return [kind.members for kind in kinds]


def _share(group: _Group, kind: _Group) -> float:
    """Returns how much of a kind's hardware a smaller group has, or 0 if it is a kind of its own."""
    if group.size > 1 and group.size * _MINORITY > kind.size:
        return 0
    # A single node is no kind for having its cards set up in another way.
    own, theirs = (group.models, kind.models) if group.size == 1 else (group.cards, kind.cards)
    shared = (own & theirs).total()
    if group.product and group.size == 1 < kind.size and shared == own.total():
        return (shared + 1) / (theirs.total() + 1)  # It is the same machine, however much it has lost.
    # Several nodes that lack much are likelier to be a smaller model, and so is one of only two.
    least = 1 / 2 if group.size == 1 < kind.size else 3 / 4
    is_near = shared and shared >= least * theirs.total() and shared >= 3 / 4 * own.total()
    return shared / max(own.total(), theirs.total()) if is_near else 0


def usual(weighed: Iterable[tuple[T, int]]) -> T:
    """Returns the commonest value. Of equals it takes the greatest, since most faults take something away."""
    tally: Counter[T] = Counter()
    for value, weight in weighed:
        tally[value] += weight
    return max(tally, key=lambda value: (tally[value], len(str(value)), str(value)))


def differences(kind: Sequence[Members]) -> Iterator[tuple[Members, list[Difference]]]:
    families = sorted({family for members in kind for family in members.profile.devices})
    norms = {
        family: _norm([(m.profile.devices.get(family, {}), len(m.hosts)) for m in kind])
        for family in families
    }
    for members in kind:
        own = members.profile.devices
        if found := [d for family in families for d in _against(family, own.get(family, {}), norms[family])]:
            yield members, found


def _norm(weighed: list[tuple[Facts, int]]) -> Facts:
    """Returns what most have, function by function, among those that have the usual number of them."""
    count = usual((count_of(facts), weight) for facts, weight in weighed)
    alike = [(facts, weight) for facts, weight in weighed if count_of(facts) == count]
    norm, blank = {}, ("",) * count
    for fact in sorted({fact for facts, _ in alike for fact in facts}):
        columns: Counter[tuple[str, ...]] = Counter()
        for facts, weight in alike:
            columns[facts.get(fact, blank)] += weight
        counts_blanks = fact not in _MAY_BE_UNTOLD
        norm[fact] = tuple(
            usual((each[n], weight * (counts_blanks or bool(each[n]))) for each, weight in columns.items())
            for n in range(count)
        )
    return norm


def _names(facts: Facts) -> list[str]:
    columns = (facts.get(fact, ("",) * count_of(facts)) for fact in ("name", ADDRESS))
    return [name or address for name, address in zip(*columns, strict=True)]


def _against(family: str, facts: Facts, norm: Facts) -> Iterator[Difference]:
    count = count_of(facts)
    if count != count_of(norm):
        # Where the rest are in their usual slots, it is known which are missing.
        places = [n for n, address in enumerate(norm.get(ADDRESS, ())) if address in facts.get(ADDRESS, ())]
        missing = [name for n, name in enumerate(_names(norm)) if n not in places and len(places) == count]
        yield Difference(family, ", ".join(missing), "count", str(count), str(count_of(norm)))
        if not missing:
            return
        # The later ones have moved up a name.
        norm = {
            f: tuple(column[n] for n in places) for f, column in norm.items() if f not in ("name", "netdev")
        }
    columns = {
        fact: own
        for fact in norm
        if fact != ADDRESS and (own := facts.get(fact, ("",) * count)) != norm[fact]
    }
    differing: dict[tuple[str, str, str], list[str]] = {}
    for place, name in enumerate(_names(facts) if columns else ()):
        odd = {fact: own[place] for fact, own in columns.items() if own[place] != norm[fact][place]}
        told = [fact for fact, value in odd.items() if value]
        # A port that is down has no rate either, and a function with no driver has nothing.
        causes = [fact for fact in told if fact.startswith(_ROOT_CAUSES)] or told
        for fact in causes or [fact for fact in odd if fact not in _MAY_BE_UNTOLD]:
            differing.setdefault((fact, odd[fact], norm[fact][place]), []).append(name)
    for (fact, value, norm_value), names in differing.items():
        yield Difference(family, "" if len(names) == count else ", ".join(names), fact, value, norm_value)
