"""JSON and TOML files, with errors that name the file and the cause."""

import json

from devhook.errors import BadInput
from devhook.linux.files import document_name, read_document
from devhook.model import Json


def read_json(path: str) -> Json:
    """Whatever the file holds. Its reader or its schema says whether that is an object."""
    name, text = document_name(path), read_document(path)
    if not text.strip():
        raise BadInput(f"{name}: empty, where a JSON object was expected")
    try:
        document: Json = json.loads(text)
    except json.JSONDecodeError as error:
        cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        cause = "it ends too early" if cut else error.msg.removesuffix(" at")
        raise BadInput(
            f"{name}: not valid JSON: {cause} at line {error.lineno}, column {error.colno}"
        ) from None
    except RecursionError:
        raise BadInput(f"{name}: nested too deeply") from None
    except ValueError:
        raise BadInput(f"{name}: holds a number that is too long") from None
    return document


def load_json(path: str, schema: Json) -> Json:
    """For commands: this loads jsonschema."""
    from devhook.formats.judge import judge

    document = read_json(path)
    judge(document, schema, document_name(path))
    return document


def parse_toml(text: str, name: str) -> Json:
    import tomllib

    try:
        return tomllib.loads(text)
    except RecursionError:
        raise BadInput(f"{name}: nested too deeply") from None
    except ValueError as error:
        raise BadInput(f"{name}: not valid TOML: {error}") from None
