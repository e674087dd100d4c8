"""The published schemas, judged by jsonschema."""

from devhook.formats.judge import Validator
from devhook.schemas import published_schemas

SCHEMAS = published_schemas()


def conforms(document, schema):
    return Validator(schema).is_valid(document)
