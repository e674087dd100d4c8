"""What devhook writes now and reads later. A change that old files do not fit needs a new format number."""

from devhook.schemas import COUNT, FLAG, TEXT, array, mapping, published, record, whole

_FORMAT = {"type": "integer", "enum": [1]}
_BIG = {"type": "integer", "minimum": 0}

PROBLEM = whole(subject=TEXT, problem=TEXT, remedy=TEXT)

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
REFUSAL = published(
    "devhook refusal record", whole(format=_FORMAT, id=TEXT, time=TEXT, message=TEXT, problems=array(PROBLEM))
)
TALLY = whole(format=_FORMAT, total=COUNT)
IDLE = whole(format=_FORMAT, milliwatts=mapping(COUNT))

_NODE = record(
    {
        "type": {"type": "string", "enum": ["char", "block"]},
        "major": {**COUNT, "maximum": 2**12 - 1},
        "minor": {**COUNT, "maximum": 2**20 - 1},
        "mode": {**COUNT, "maximum": 0o7777},
        "uid": COUNT,
        "gid": COUNT,
        "denied": {"type": "string", "enum": ["cgroup", "mode"]},
    },
    "major",
    "minor",
    "mode",
    closed=True,
)
_MIG = whole(index=COUNT, uuid=TEXT, gi=COUNT, ci=COUNT)
_GPU = {"index": COUNT, "bdf": TEXT, "uuid": TEXT, "migs": array(_MIG)}
_NVML = record({"error": TEXT, "gpus": array(record({**_GPU, "mig_mode": FLAG}, *_GPU))})
SNAPSHOT = published(
    "devhook host snapshot",
    record(
        {
            "format": _FORMAT,
            "description": TEXT,
            "directories": array(TEXT),
            "files": mapping(TEXT),
            "links": mapping(TEXT),
            "nodes": mapping(_NODE),
            "off_bus": array(TEXT),
            "nvml": _NVML,
            "policy": {"type": "object"},
        },
        "format",
        "files",
        "links",
        "nodes",
        closed=True,
    ),
)
