"""JSON and TOML files, with errors that name the file and the cause."""

import json

from devhook.errors import BadInput
from devhook.formats.schema import fits
from devhook.linux.files import document_name, read_document
from devhook.model import Json

_NOT_UTF_8 = "it is not in UTF-8, and must be saved so"


def read_json(path: str) -> Json:
    """Returns whatever the file holds. Its schema says whether that is an object."""
    return parse_json(read_document(path), document_name(path))


def parse_json(text: str | bytes, name: str) -> Json:
    if not text.strip():
        raise BadInput(f"{name}: empty, where a JSON object was expected")
    try:
        document: Json = json.loads(text)
    except json.JSONDecodeError as error:
        cut = error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
        cause = "it ends too early" if cut else error.msg.removesuffix(" at")
        cause = _NOT_UTF_8 if "\0" in error.doc[:8] else cause
        raise BadInput(
            f"{name}: not valid JSON: {cause} at line {error.lineno}, column {error.colno}"
        ) from None
    except RecursionError:
        raise BadInput(f"{name}: nested too deeply") from None
    except UnicodeDecodeError as error:
        raise BadInput(f"{name}: not valid {error.encoding} text") from None
    except ValueError:
        raise BadInput(f"{name}: holds a number that is too long") from None
    return document


def load_json(path: str, schema: Json) -> Json:
    conform(document := read_json(path), schema, document_name(path))
    return document


def conform(value: object, schema: Json, name: str) -> None:
    if not fits(value, schema):
        from devhook.formats.judge import explain_mismatch

        raise BadInput(f"{name}: {explain_mismatch(value, schema)}")


def parse_toml(text: str, name: str) -> Json:
    import tomllib

    try:
        return tomllib.loads(text)
    except RecursionError:
        raise BadInput(f"{name}: nested too deeply") from None
    except ValueError as error:
        cause = _NOT_UTF_8 if "\0" in text[:8] else error
        raise BadInput(f"{name}: not valid TOML: {cause}") from None
