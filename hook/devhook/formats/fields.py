"""Typed access to a JSON object, for a start, which cannot afford to load jsonschema."""

from collections.abc import Callable
from typing import Any, TypeVar

from devhook.errors import BadInput
from devhook.model import Json

T = TypeVar("T")
_REQUIRED: Any = object()
_MAX_COUNT = 2**32 - 1


class Mismatch(Exception):
    """A value of the wrong type. jsonschema is asked to say which."""


def read_typed(reader: Callable[[Any], T], value: object, schema: Callable[[], Json], name: str) -> T:
    try:
        return reader(value)
    except Mismatch:
        from devhook.formats.judge import judge

        judge(value, schema(), name)
        raise BadInput(f"{name}: does not fit its schema") from None


def typed(value: object, kind: type[T]) -> T:
    """By exact type, since to Python true is an integer."""
    if type(value) is not kind:
        raise Mismatch
    return value


def count(value: object, limit: float = _MAX_COUNT) -> int:
    if not 0 <= (number := typed(value, int)) <= limit:
        raise Mismatch
    return number


class Fields:
    """An object's members. Go writes null for an empty list or table."""

    def __init__(self, value: object) -> None:
        self.members: Json = typed(value, dict)

    def text(self, key: str, default: str = _REQUIRED) -> str:
        return typed(self.members.get(key, default), str)

    def flag(self, key: str) -> bool:
        return typed(self.members.get(key, False), bool)

    def count(self, key: str, default: int = _REQUIRED, limit: float = _MAX_COUNT) -> int:
        return count(self.members.get(key, default), limit)

    def number_or(self, key: str, default: int) -> int:
        return typed(self._or(key, default), int)

    def items(self, key: str) -> list[object]:
        return typed(self._or(key, []), list)

    def texts(self, key: str) -> tuple[str, ...]:
        return tuple(typed(item, str) for item in self.items(key))

    def tables(self, key: str) -> list["Fields"]:
        return [Fields(item) for item in self.items(key)]

    def table(self, key: str) -> "Fields":
        return Fields(self._or(key, {}))

    def required_table(self, key: str) -> "Fields":
        return Fields(self.members.get(key))

    def text_table(self, key: str) -> dict[str, str]:
        return {name: typed(value, str) for name, value in self.table(key).members.items()}

    def _or(self, key: str, default: object) -> object:
        value = self.members.get(key)
        return default if value is None else value
