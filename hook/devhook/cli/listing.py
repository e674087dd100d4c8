"""`list`."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence

from devhook.cli.options import open_inventory
from devhook.cli.printing import identity, print_json, print_problems, print_table
from devhook.cli.tree import print_tree
from devhook.errors import DONE, REFUSE, WARN, BadInput
from devhook.families import FAMILIES, family_named
from devhook.host import Host, pci
from devhook.model import Json
from devhook.survey import Judged, Survey


def run(options: Namespace) -> int:
    survey = Survey(*open_inventory(options))
    if survey.failures:
        raise BadInput(survey.failures[0].text)
    rows = [_describe(survey.host, judged) for judged in survey.devices]
    if options.json:
        print_json({"devices": rows})
    elif not rows:
        *others, last = (family.noun for family in FAMILIES)
        print(f"This host has no {', '.join(others)} or {last}.")
    elif options.tree:
        print_tree(rows)
    else:
        _print_blocks(rows)
        for heading, level in (("Not available:", REFUSE), ("Warnings:", WARN)):
            if found := dict.fromkeys(
                p for judged in survey.devices for p in judged.problems if p.level == level
            ):
                print(f"\n{heading}")
                print_problems(found)
    return DONE


def _describe(host: Host, judged: Judged) -> Json:
    device, seen = judged.device, judged.seen
    return {
        **identity(device),
        "status": judged.status,
        "numa": device.numa,
        "pci_path": pci.branch(device.path),
        **family_named(seen.grant.family).reports().describe(host, device, seen.details.get(device.name)),
        "nodes": [node.as_json() for node in device.nodes],
        "faults": [finding.as_json() for finding in judged.problems if finding.level == REFUSE],
        "warnings": [finding.as_json() for finding in judged.problems if finding.level == WARN],
    }


def _print_blocks(rows: list[Json]) -> None:
    for number, block in enumerate(_blocks(rows)):
        print(end="\n" if number else "")
        if isinstance(block, str):
            print(block)
        else:
            print_table(list(map(str, block[0])), block[1:])


def _blocks(rows: list[Json]) -> Iterator[str | Sequence[Sequence[object]]]:
    """Yields paragraphs, and tables whose first row is their header."""
    for table in (table for family in FAMILIES for table in family.reports().tables):
        if own := [row for row in rows if row["kind"] in table.kinds]:
            cells = (
                [*(_cell(row, field) for field in table.columns.values()), _nodes(row), row["status"]]
                for row in own
            )
            yield [[*table.columns, "NODES", "STATUS"], *cells]
            yield from table.postscript(own)


def _cell(row: Json, field: str | Callable[[Json], object]) -> object:
    value = row.get(field) if isinstance(field, str) else field(row)
    return " ".join(value) if isinstance(value, list) else value


def _nodes(row: Json) -> str:
    names = (node["path"].rpartition("/")[2] for node in row["nodes"])
    paths = (node["path"].removeprefix("/dev/") for node in row["nodes"])
    return " ".join(path if name.isdecimal() else name for name, path in zip(names, paths, strict=True))
