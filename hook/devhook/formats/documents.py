"""JSON documents: read, and held to a schema."""

from __future__ import annotations

import json

from devhook.errors import BadInput
from devhook.files import document_name, read_document
from devhook.schemas import validate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devhook.schemas import Json


def load_json(path: str, schema: Json) -> Json:
    name = document_name(path)
    text = read_document(path)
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
    validate(document, schema, name)
    return document
