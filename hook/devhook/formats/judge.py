"""jsonschema's verdict on a document, in one line."""

import difflib
from typing import Any

import jsonschema

from devhook.errors import shorten
from devhook.model import Json

# As in the runtimes' own parsers, 1.0 is not an integer.
_BASE = jsonschema.Draft202012Validator
Validator: Any = jsonschema.validators.extend(  # type: ignore[no-untyped-call]
    _BASE, type_checker=_BASE.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)
)


def explain_mismatch(value: object, schema: Json) -> str:
    """Returns "" if it fits."""
    try:
        error = next(Validator(schema).iter_errors(value), None)
    except RecursionError:
        return "nested too deeply"
    if error is None:
        return ""
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error.absolute_path)
    if error.validator == "additionalProperties":
        known = list(error.schema["properties"])
        key = next(key for key in error.instance if key not in known)
        close = difflib.get_close_matches(key[:100], known, n=1)
        hint = f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(known)}"
        return f"unknown key {shorten(f'{place}.{key}'[1:])}; {hint}"
    shown = repr(error.instance)
    message: str = error.message.replace(shown, shorten(shown, 60), 1)
    return f"{shorten(place[1:])}: {message}" if place else message
