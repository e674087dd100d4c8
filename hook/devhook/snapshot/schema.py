"""The format of a snapshot. A change that old files do not fit needs a new format number."""

from devhook.families import FAMILIES
from devhook.formats.schema import COUNT, TEXT, array, mapping, one_of, published, record
from devhook.health import memory
from devhook.health import record as health_record
from devhook.model import Json
from devhook.snapshot import DENIALS, FORMAT

_NODE = {
    "type": one_of("char", "block"),
    "major": {**COUNT, "maximum": 2**12 - 1},
    "minor": {**COUNT, "maximum": 2**20 - 1},
    "mode": {**COUNT, "maximum": 0o7777},
    "uid": COUNT,
    "gid": COUNT,
    "denied": one_of(*DENIALS),
}


def snapshot_schema() -> Json:
    sections = {
        "format": {"type": "integer", "enum": [FORMAT]},
        "description": TEXT,
        "directories": array(TEXT),
        "files": mapping(TEXT),
        "links": mapping(TEXT),
        "nodes": mapping(record(_NODE, "major", "minor", "mode", closed=True)),
        # The errno of each file or directory that could not be read.
        "errors": mapping({**COUNT, "maximum": 4095}),
        "off_bus": array(TEXT),
        **{topic: schema for family in FAMILIES for topic, schema in family.reports().topics.items()},
        health_record.TOPIC: health_record.SCHEMA,
        memory.TOPIC: memory.SCHEMA,
        "policy": {"type": "object"},
    }
    return published(
        "devhook host snapshot", record(sections, "format", "files", "links", "nodes", closed=True)
    )
