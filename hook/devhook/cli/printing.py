"""Ways to print."""

import json
import os
import sys
from collections.abc import Iterable, Sequence

from devhook.errors import Problem, printable
from devhook.model import Json
from devhook.model.device import Device

_COLOURS = {"error": 31, "ok": 32, "warning": 33, "faint": 2}


def identity(device: Device) -> Json:
    return {"kind": device.kind, "name": device.name, "bdf": device.bdf or None, "index": device.index}


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [
        list(header),
        *([printable("-" if cell in (None, "") else str(cell)) for cell in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_problems(problems: Iterable[Problem]) -> None:
    for problem in problems:
        print(*problem.lines(), sep="\n")


def paint(text: str, colour: str) -> str:
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m"
