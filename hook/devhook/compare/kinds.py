"""Which nodes are of one kind, and how each differs from most of its kind."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from devhook.compare.lines import Profile

T = TypeVar("T")
# A group that differs a little from one this many times as large is not a kind of its own.
_MINORITY = 8
# Odd groups are matched against this many of the largest kinds.
_CANDIDATES = 32
_ROOT_CAUSES = ("model", "link layer", "up ")


class Members(NamedTuple):
    profile: Profile
    hosts: Sequence[str]


class Difference(NamedTuple):
    family: str
    # "" for a fact of the family as a whole.
    device: str
    fact: str
    value: str
    usual: str


def count_of(facts: Mapping[str, list[str]]) -> int:
    return max(map(len, facts.values()), default=0)


def _models(profile: Profile) -> Counter[tuple[str, str]]:
    families = profile.devices.items()
    return Counter(
        (f, model) for f, facts in families for model in facts.get("model") or [""] * count_of(facts)
    )


def _signature(profile: Profile) -> tuple[object, ...]:
    """Nodes with the same cards on another kind of network are another kind."""
    marks = (
        (family, fact, *sorted(values))
        for family, facts in profile.devices.items()
        for fact, values in facts.items()
        if fact.startswith(("model", "board", "link layer"))
    )
    return profile.product, *sorted(marks), *sorted(_models(profile).items())


def size_of(group: Iterable[Members]) -> int:
    return sum(len(members.hosts) for members in group)


def kinds_of(everyone: Iterable[Members]) -> list[list[Members]]:
    """Returns them largest first. A few nodes that have nearly what many have are of that kind, and odd."""
    groups: dict[tuple[object, ...], list[Members]] = {}
    for members in everyone:
        groups.setdefault(_signature(members.profile), []).append(members)
    counted = [(size_of(group), _models(group[0].profile), group) for group in groups.values()]
    kinds: list[tuple[int, Counter[tuple[str, str]], list[Members]]] = []
    for size, models, group in sorted(counted, key=lambda each: (-each[0], -each[1].total())):
        product = group[0].profile.product
        near = [
            ((models & theirs).total() / max((models | theirs).total(), 1), kind)
            for count, theirs, kind in kinds[:_CANDIDATES]
            if kind[0].profile.product == product and _is_stray(size, models, count, theirs)
        ]
        if near:
            max(near, key=lambda each: each[0])[1].extend(group)
        else:
            kinds.append((size, models, group))
    return [group for _, _, group in kinds]


def _is_stray(
    size: int, own: Counter[tuple[str, str]], others: int, theirs: Counter[tuple[str, str]]
) -> bool:
    shared = (own & theirs).total()
    if (size > 1 and size * _MINORITY > others) or (own.total() - shared) * 4 > own.total():
        return False
    # Several nodes that lack much are likelier to be a smaller model, and so is one of only two.
    return shared * (2 if size == 1 < others else 4 / 3) >= theirs.total()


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


def _norm(weighed: list[tuple[dict[str, list[str]], int]]) -> dict[str, list[str]]:
    """Returns what most have, function by function, among those that have the usual number of them."""
    count = usual((count_of(facts), weight) for facts, weight in weighed)
    alike = [(facts, weight) for facts, weight in weighed if count_of(facts) == count]
    norm = {}
    for fact in sorted({fact for facts, _ in alike for fact in facts}):
        columns: Counter[tuple[str, ...]] = Counter()
        for facts, weight in alike:
            columns[_column(facts, fact, count)] += weight
        norm[fact] = [usual((column[n], weight) for column, weight in columns.items()) for n in range(count)]
    return norm


def _column(facts: Mapping[str, list[str]], fact: str, count: int) -> tuple[str, ...]:
    """A checksum stands for every function's value."""
    values = facts.get(fact) or [""]
    return (*values, *values[-1:] * (count - len(values)))


def _against(family: str, facts: dict[str, list[str]], norm: dict[str, list[str]]) -> Iterator[Difference]:
    count = count_of(facts)
    if count != count_of(norm):
        yield Difference(family, "", "count", str(count), str(count_of(norm)))
        return
    differing: dict[tuple[str, str, str], list[str]] = {}
    columns = {fact: _column(facts, fact, count) for fact in norm}
    for place in range(count):
        name = columns["name"][place] if "name" in columns else ""
        odd = [fact for fact in norm if columns[fact][place] != norm[fact][place]]
        # A port that is down has no rate either, and a function with no driver has nothing.
        causes = [f for f in odd if f.startswith(_ROOT_CAUSES) and columns[f][place]]
        causes = causes or [fact for fact in odd if columns[fact][place]] or odd
        for fact in causes:
            where = differing.setdefault((fact, columns[fact][place], norm[fact][place]), [])
            where.append(name if name and name[0] != "#" else f"number {place}")
    for (fact, value, norm_value), names in differing.items():
        yield Difference(family, "" if len(names) == count else ", ".join(names), fact, value, norm_value)
