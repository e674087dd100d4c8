"""What the commands share: the host and policy that their options choose, and ways to print."""

import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence

from devhook.documents import load_json
from devhook.errors import BadInput, Problem, printable, shorten
from devhook.host import Host
from devhook.inventory import Inventory
from devhook.policy import Policy, load_policy
from devhook.samples import SAMPLES
from devhook.schemas.stored import SNAPSHOT
from devhook.snapshot import SnapshotHost

_PATH_MAX = 4096
_COLOURS = {"error": 31, "ok": 32, "warning": 33, "faint": 2}


def open_host(options: Namespace) -> Host:
    if options.host is None:
        return Host()
    if options.host in SAMPLES and not os.path.isfile(options.host):
        return SnapshotHost(SAMPLES[options.host]().snapshot())
    if options.host != "-" and not os.path.lexists(options.host):
        raise BadInput(f"{options.host}: no such file, nor one of the samples: {', '.join(SAMPLES)}")
    try:
        return _open_snapshot(options.host)
    except MemoryError:
        pass  # Leaving this block frees what was read, which makes room for the message.
    raise BadInput(f"{options.host}: too large for the memory that is available")


def _open_snapshot(file: str) -> SnapshotHost:
    snapshot = load_json(file, SNAPSHOT)
    if re.search(r"\d{100}", json.dumps(snapshot, ensure_ascii=False)):
        raise BadInput(f"{file}: holds a number that is too long")
    links = snapshot["links"]
    paths = (
        *snapshot.get("directories", ()),
        *snapshot["files"],
        *snapshot["nodes"],
        *links,
        *links.values(),
    )
    for path in paths:
        if len(path) > _PATH_MAX:
            raise BadInput(f"{file}: {shorten(path, 40)}: longer than the {_PATH_MAX} bytes of any real path")
    return SnapshotHost(snapshot)


def open_policy(options: Namespace, host: Host) -> Policy:
    if options.policy is None and isinstance(host, SnapshotHost) and "policy" in host.snapshot:
        return Policy(host.snapshot["policy"], f"the policy in {options.host}")
    return load_policy(options.policy)


def open_inventory(options: Namespace) -> tuple[Inventory, Policy]:
    host = open_host(options)
    policy = open_policy(options, host)
    return Inventory(host, policy.driver_root), policy


def open_leniently(options: Namespace) -> tuple[Inventory, Policy | None]:
    """For commands that matter most when something is broken. A bad policy is reported, and is None."""
    host = open_host(options)
    try:
        policy = open_policy(options, host)
    except BadInput as error:
        print(printable(f"devhook: warning: going on with the default policy: {error}"), file=sys.stderr)
        return Inventory(host), None
    return Inventory(host, policy.driver_root), policy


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
