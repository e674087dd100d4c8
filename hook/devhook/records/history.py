"""What has been recorded of refusals, warnings and idle power."""

import json
import re
from collections import Counter
from contextlib import suppress

from devhook.formats.schema import TEXT, record
from devhook.linux import process
from devhook.linux.files import write_atomically
from devhook.model import Json
from devhook.records import stores
from devhook.records.messages import now
from devhook.records.reading import read_records, visible_users
from devhook.records.schemas import IDLE, MESSAGE, TALLY
from devhook.records.stores import MAX_FILES

# A start leaves a record for its variables, and one for its CDI devices.
_OF_ONE_START = 8


def recent_messages(kind: str, name: str = "") -> list[Json]:
    """Returns, oldest first, those that may be of this name, each with its uid. Root sees every user's."""
    # Parsing is most of the cost, and an id or a label that fits the name starts as the name does.
    having = f'"{re.split("[^A-Za-z0-9-]", name)[0]}'.encode()
    records = [
        {"labels": {}, **stored.record, "uid": uid}
        for uid in visible_users()
        for stored in read_records(uid, kind, MESSAGE, having, MAX_FILES if name else _OF_ONE_START)
    ]
    latest = now()
    return sorted((r for r in records if r["time"] <= latest or r["uid"] == 0), key=lambda each: each["time"])


def is_recorded(container: str, *kinds: str) -> bool:
    """Says whether root has a record of one of these kinds for this container."""
    found = (read_records(0, kind, record({"id": TEXT}, "id"), container.encode()) for kind in kinds)
    return any(stored.record["id"] == container for each in found for stored in each)


def tally_of(uid: int) -> tuple[int, Counter[str]]:
    """Returns a user's refusals since boot, and the findings."""
    tallies = [stored.record for stored in read_records(uid, "counts", TALLY)]
    findings = sum((Counter[str](tally.get("findings", {})) for tally in tallies), Counter[str]())
    return sum(tally["total"] for tally in tallies), findings


def lowest_idle(idle_now: dict[str, int]) -> dict[str, int]:
    """Returns the fewest milliwatts that each device has drawn with no process on it, kept between runs."""
    known: dict[str, int] = {}
    for stored in read_records(process.real_uid(), "idle", IDLE):
        known |= stored.record["milliwatts"]
    lowest = known | {uuid: min(drawn, known.get(uuid, drawn)) for uuid, drawn in idle_now.items()}
    if lowest != known:
        with suppress(OSError):
            text = json.dumps({"format": stores.FORMAT, "milliwatts": lowest})
            write_atomically(f"{stores.own_directory('idle')}/power.json", text, 0o600)
    return lowest
