"""The most recent refusals, for `devhook why`, and a count of all of them."""

import fcntl
import json
import os
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from devhook.errors import Problem
from devhook.files import read_attribute, write_atomically
from devhook.records import FORMAT, own_directory
from devhook.records.stores import read_records, visible_users
from devhook.schemas.stored import REFUSAL, TALLY

if TYPE_CHECKING:
    from devhook.schemas import Json

KEPT = 256


def record_refusal(container: str, message: str, problems: list[Problem]) -> None:
    record = {
        "format": FORMAT,
        "id": container[:256],
        "time": datetime.now(UTC).isoformat(),
        "message": message,
        "problems": [problem.as_json() for problem in problems],
    }
    with suppress(OSError):
        directory = own_directory("refusals")
        # The container's id is its author's text, and so no part of a file's name.
        write_atomically(f"{directory}/{time.time_ns():020}-{os.getpid()}.json", json.dumps(record), 0o600)
        for name in sorted(name for name in os.listdir(directory) if name.endswith(".json"))[:-KEPT]:
            with suppress(FileNotFoundError):
                os.unlink(f"{directory}/{name}")
        _count()


def _count() -> None:
    directory = own_directory("counts")
    lock = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        total = 0
        with suppress(ValueError, KeyError, TypeError):
            total = int(json.loads(read_attribute(f"{directory}/refusals.json"))["total"])
        write_atomically(
            f"{directory}/refusals.json", json.dumps({"format": FORMAT, "total": total + 1}), 0o600
        )
    finally:
        os.close(lock)


def recent_refusals() -> list["Json"]:
    """Oldest first, each with the uid that recorded it. Root sees every user's."""
    records = [
        {**record, "uid": uid} for uid in visible_users() for record in read_records(uid, "refusals", REFUSAL)
    ]
    now = datetime.now(UTC).isoformat()
    return sorted(
        (record for record in records if record["time"] <= now or record["uid"] == 0), key=lambda r: r["time"]
    )


def refusal_total(uid: int) -> int:
    return sum(record["total"] for record in read_records(uid, "counts", TALLY))
