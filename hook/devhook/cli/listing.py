"""`list`."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence

from devhook.cli.options import open_inventory
from devhook.cli.printing import identity, print_json, print_problems, print_table
from devhook.cli.tree import print_tree
from devhook.errors import DONE, REFUSE, WARN, BadInput
from devhook.families import FAMILIES, family_named
from devhook.families.reports import reports_of
from devhook.host import pci
from devhook.model import Json
from devhook.plan.survey import Verdict, survey_host


def run(options: Namespace) -> int:
    survey = survey_host(*open_inventory(options))
    if survey.failures:
        raise BadInput(survey.failures[0].text)
    rows = list(map(_describe, survey.verdicts))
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
                f for verdict in survey.verdicts for f in verdict.findings if f.level == level
            ):
                print(f"\n{heading}")
                print_problems(found)
    return DONE


def _describe(verdict: Verdict) -> Json:
    device = verdict.device
    return {
        **identity(device),
        "status": verdict.status,
        "numa": device.numa,
        "pci_path": pci.branch(device.path),
        **reports_of(family_named(verdict.grant.family)).describe(device, verdict.details),
        "nodes": [node.as_json() for node in device.nodes],
        "faults": [finding.as_json() for finding in verdict.findings if finding.level == REFUSE],
        "warnings": [finding.as_json() for finding in verdict.findings if finding.level == WARN],
    }


def _print_blocks(rows: list[Json]) -> None:
    for number, block in enumerate(_blocks(rows)):
        print(end="\n" if number else "")
        if isinstance(block, str):
            print(block)
        else:
            print_table(list(map(str, block[0])), block[1:])


def _blocks(rows: list[Json]) -> Iterator[str | Sequence[Sequence[object]]]:
    """Paragraphs, and tables whose first row is their header."""
    for family in FAMILIES:
        reports = reports_of(family)
        for table in reports.tables:
            cells = [
                [*(_cell(row, field) for field in table.columns.values()), _nodes(row), row["status"]]
                for row in rows
                if row["kind"] in table.kinds
            ]
            if cells:
                yield [[*table.columns, "NODES", "STATUS"], *cells]
        yield from reports.postscript([row for row in rows if row["kind"] in family.kinds])


def _cell(row: Json, field: str | Callable[[Json], object]) -> object:
    value = row.get(field) if isinstance(field, str) else field(row)
    return " ".join(value) if isinstance(value, list) else value


def _nodes(row: Json) -> str:
    names = (node["path"].rpartition("/")[2] for node in row["nodes"])
    paths = (node["path"].removeprefix("/dev/") for node in row["nodes"])
    return " ".join(path if name.isdecimal() else name for name, path in zip(names, paths, strict=True))
