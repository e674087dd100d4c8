"""Words for writing JSON Schemas."""

from devhook.model import Json

DIALECT = "https://json-schema.org/draft/2020-12/schema"
MAX_COUNT = 2**32 - 1
TEXT = {"type": "string"}
FLAG = {"type": "boolean"}
COUNT = {"type": "integer", "minimum": 0, "maximum": MAX_COUNT}


def record(properties: Json, *required: str, closed: bool = False) -> Json:
    schema: Json = {"type": "object", "properties": properties}
    if required:
        schema["required"] = list(required)
    if closed:
        schema["additionalProperties"] = False
    return schema


def whole(**properties: Json) -> Json:
    """An object that has every one of these."""
    return record(properties, *properties)


def array(items: Json) -> Json:
    return {"type": "array", "items": items}


def mapping(values: Json) -> Json:
    return {"type": "object", "additionalProperties": values}


def nullable(schema: Json) -> Json:
    return {**schema, "type": [schema["type"], "null"]}


def published(title: str, schema: Json) -> Json:
    return {"$schema": DIALECT, "title": title, **schema}


def one_of(*values: str) -> Json:
    return {"type": "string", "enum": list(values)}
