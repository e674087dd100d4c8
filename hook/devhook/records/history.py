"""What has been recorded of refusals, warnings and idle power."""

import json
from contextlib import suppress

from devhook.linux import process
from devhook.linux.files import write_atomically
from devhook.model import Json
from devhook.records import stores
from devhook.records.messages import now
from devhook.records.reading import read_records, visible_users
from devhook.records.schemas import IDLE, MESSAGE, TALLY


def recent_messages(kind: str) -> list[Json]:
    """Oldest first, each with the uid that recorded it. Root sees every user's."""
    records = [
        {"labels": {}, **record, "uid": uid}
        for uid in visible_users()
        for record in read_records(uid, kind, MESSAGE)
    ]
    latest = now()
    return sorted(
        (r for r in records if r["time"] <= latest or r["uid"] == 0), key=lambda record: record["time"]
    )


def refusal_total(uid: int) -> int:
    return sum(record["total"] for record in read_records(uid, "counts", TALLY))


def lowest_idle(idle_now: dict[str, int]) -> dict[str, int]:
    """The fewest milliwatts that each device has drawn with no process on it, kept between runs."""
    known: dict[str, int] = {}
    for record in read_records(process.real_uid(), "idle", IDLE):
        known |= record["milliwatts"]
    lowest = known | {uuid: min(drawn, known.get(uuid, drawn)) for uuid, drawn in idle_now.items()}
    if lowest != known:
        with suppress(OSError):
            text = json.dumps({"format": stores.FORMAT, "milliwatts": lowest})
            write_atomically(f"{stores.own_directory('idle')}/power.json", text, 0o600)
    return lowest
