"""JSON Schemas, and a quick check against them that leaves jsonschema to explain what it rejects."""

from __future__ import annotations

from devhook.errors import BadInput

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Json = dict[str, Any]

DIALECT = "https://json-schema.org/draft/2020-12/schema"
TEXT = {"type": "string"}
FLAG = {"type": "boolean"}
COUNT = {"type": "integer", "minimum": 0, "maximum": 2**32 - 1}

_TYPES = {dict: "object", list: "array", str: "string", int: "integer", bool: "boolean", type(None): "null"}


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


def validate(value: object, schema: Json, name: str) -> None:
    if not conforms(value, schema):
        from devhook.schemas.explain import explain_mismatch

        raise BadInput(f"{name}: {explain_mismatch(value, schema)}")


def conforms(value: object, schema: Json) -> bool:
    """jsonschema's verdict for the keywords that our schemas use, without the cost of importing it."""
    kind = _TYPES.get(type(value), "other")
    allowed = schema.get("type", kind)
    if kind != allowed and not (isinstance(allowed, list) and kind in allowed):
        return False
    if "enum" in schema:
        return value in schema["enum"]
    if isinstance(value, dict):
        known, others = schema.get("properties", {}), schema.get("additionalProperties", True)
        for key, member in value.items():
            rule = known.get(key, others)
            if rule is False or (rule is not True and not conforms(member, rule)):
                return False
        return all(key in value for key in schema.get("required", ()))
    if isinstance(value, list):
        return all(conforms(item, schema.get("items", {})) for item in value)
    if kind == "integer":
        return bool(schema.get("minimum", value) <= value <= schema.get("maximum", value))
    return True
