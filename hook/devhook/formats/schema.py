"""Words for writing JSON Schemas, and a quick test of whether a value fits one."""

from typing import Any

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
    """Returns the schema of an object that has every one of these."""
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


_TYPES = {
    dict: {"object"},
    list: {"array"},
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    type(None): {"null"},
}


def fits(value: Any, schema: Json) -> bool:
    """Says whether a value fits a schema that is written in these words.

    Loading jsonschema takes longer than a whole start, so that is asked only why a value does not fit.
    """
    kind, wanted = type(value), schema["type"]
    if _TYPES.get(kind, set()).isdisjoint([wanted] if type(wanted) is str else wanted):
        return False
    if kind is dict:
        known, others = schema.get("properties", {}), schema.get("additionalProperties")
        for key, member in value.items():
            if (rule := known.get(key, others)) is not None and not (rule and fits(member, rule)):
                return False
        return all(key in value for key in schema.get("required", ()))
    if kind is list:
        return all(fits(item, schema["items"]) for item in value)
    if kind is int and not schema.get("minimum", value) <= value <= schema.get("maximum", value):
        return False
    return "enum" not in schema or value in schema["enum"]
