"""What devhook writes now and reads later. A change that old files do not fit needs a new format number."""

from devhook.formats.schema import COUNT, FLAG, TEXT, array, mapping, published, record, whole

_FORMAT = {"type": "integer", "enum": [1]}
_BIG = {"type": "integer", "minimum": 0}

# Older records lack the last two.
PROBLEM = record(
    dict.fromkeys(("subject", "problem", "remedy", "check", "fault"), TEXT), "subject", "problem", "remedy"
)

GRANT = published(
    "devhook grant record",
    whole(
        format=_FORMAT,
        id=TEXT,
        pid=COUNT,
        start_time=_BIG,
        mount_namespace=_BIG,
        cgroup=TEXT,
        own_cgroup=FLAG,
        labels=mapping(TEXT),
        devices=array(whole(kind=TEXT, name=TEXT, bdf=TEXT)),
    ),
)
# A refusal, or the warnings of one start.
_MESSAGE = {"format": _FORMAT, "id": TEXT, "time": TEXT, "message": TEXT, "problems": array(PROBLEM)}
MESSAGE = record({**_MESSAGE, "labels": mapping(TEXT)}, *_MESSAGE)
# The refusals, and by a check's id and what came of it, its findings.
TALLY = record({"format": _FORMAT, "total": COUNT, "findings": mapping(COUNT)}, "format", "total")
IDLE = whole(format=_FORMAT, milliwatts=mapping(COUNT))
