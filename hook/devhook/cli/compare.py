"""`compare`."""

import json
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence

from devhook.cli.options import open_leniently
from devhook.cli.printing import print_json
from devhook.compare.kinds import LAYER, Difference, Members, count_of, differences, kinds_of, size_of, usual
from devhook.compare.lines import Reader, emit
from devhook.errors import BAD_INPUT, DONE, REFUSED, BadInput, printable, shorten
from devhook.families import FAMILIES
from devhook.formats.hostlist import abridged
from devhook.linux.files import document_name, read_document

_MAX_INPUT = 256 << 20
Kind = list[Members]


def run(options: Namespace) -> int:
    if options.emit:
        if options.files or options.json:
            raise BadInput("--emit describes this node, and takes neither files nor --json")
        print(emit(*open_leniently(options)))
        return DONE
    if options.host or options.policy:
        raise BadInput("--host and --policy go with --emit")
    kinds, damaged = _read(options.files or ["-"])
    odd = [(number, *each) for number, kind in enumerate(kinds, 1) for each in differences(kind)]
    if options.json:
        described = [
            {"hosts": _hosts(kind), "devices": _counts(kind), "expect": _expect(kind)} for kind in kinds
        ]
        rows = [
            {"hosts": list(members.hosts), "kind": number - 1, "differences": [d._asdict() for d in found]}
            for number, members, found in odd
        ]
        print_json({"kinds": described, "odd": rows, "damaged": damaged})
    elif options.expect:
        print(*(_policy(number, kind) for number, kind in enumerate(kinds, 1)), sep="\n", end="")
    else:
        _print_report(kinds, odd)
    return REFUSED if odd and not options.expect else BAD_INPUT if damaged else DONE


def _read(files: list[str]) -> tuple[list[Kind], list[str]]:
    if files == ["-"] and sys.stdin and sys.stdin.isatty():
        raise BadInput(
            "it compares the nodes' lines; try: srun -N64 devhook compare --emit | devhook compare"
        )
    reader, damaged = Reader(), list[str]()
    for file in files:
        if "\0" in (text := read_document(file, _MAX_INPUT))[:8]:
            raise BadInput(f"{document_name(file)}: it is not in UTF-8, and must be saved so")
        damaged += reader.read(text, document_name(file))
    for complaint in damaged:
        print(printable(f"devhook: {complaint}"), file=sys.stderr)
    if not reader.profiles:
        raise BadInput("there is no line of `devhook compare --emit` to compare")
    everyone = (
        Members(profile, list(hosts)) for profile, hosts in zip(reader.profiles, reader.hosts, strict=True)
    )
    return kinds_of(everyone), damaged


def _hosts(kind: Kind) -> list[str]:
    return sorted({host for members in kind for host in members.hosts})


def _counts(kind: Kind) -> dict[str, int]:
    return {family: count_of(facts) for family, facts in kind[0].profile.devices.items()}


def _expect(kind: Kind) -> dict[str, int]:
    keys = (key for family in FAMILIES for key in family.expect)
    counts = {key: usual((m.profile.expect.get(key, 0), len(m.hosts)) for m in kind) for key in keys}
    return {key: count for key, count in counts.items() if count}


def _noun(family: str) -> str:
    return next((each.noun for each in FAMILIES if each.name == family), family)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _summary(kind: Kind) -> str:
    parts = []
    for family, facts in kind[0].profile.devices.items():
        layers = Counter(
            layer for fact, column in facts.items() if fact.startswith(LAYER) for layer in column
        )
        on = ", ".join(f"{count} on {layer}" for layer, count in layers.most_common() if layer)
        parts.append(_counted(count_of(facts), _noun(family)) + f" ({on})" * bool(on))
    return printable(f"{_counted(size_of(kind), 'node')} with {' and '.join(parts) or 'no device'}")


def _policy(number: int, kind: Kind) -> str:
    hosts = json.dumps(abridged(_hosts(kind)))
    values = "".join(f"{key} = {count}\n" for key, count in _expect(kind).items())
    heading = f"# /etc/devhook/policy.d/50-kind-{number}.toml: {_summary(kind)}"
    return f"{heading}\nhosts = {hosts}\n\n[expect]\n{values}"


def _print_report(kinds: list[Kind], odd: Sequence[tuple[int, Members, list[Difference]]]) -> None:
    for number, kind in enumerate(kinds, 1):
        print(printable(f"Kind {number}: {_summary(kind)}: {shorten(','.join(abridged(_hosts(kind))), 200)}"))
    for number, members, found in odd:
        # A few are written out, so that a search for one's name finds it.
        names = members.hosts if len(members.hosts) <= 8 else abridged(members.hosts)
        print(printable(f"Odd: {','.join(names)}, of kind {number}"))
        print(*(printable(f"  {_sentence(difference)}") for difference in found), sep="\n")
    if not odd:
        print("No node is odd.")


def _sentence(difference: Difference) -> str:
    family, device, fact, value, norm = difference
    if fact == "count":
        lacks = f"; it lacks {device}" if device else ""
        return f"it has {_counted(int(value), _noun(family))}, where its kind has {norm}{lacks}"
    subject = f"{_noun(family)} {device}" if device else f"every {_noun(family)}"
    name, _, port = fact.rpartition(" ") if fact[-1:].isdecimal() else (fact, "", "")
    subject += f", port {port}" if port else ""
    if name == "up":
        name, value, norm = "state", *({"0": "down", "1": "active"}.get(each, each) for each in (value, norm))
    return f"{subject}: its {name} is {value or 'missing'}, where its kind has {norm or 'none'}"
