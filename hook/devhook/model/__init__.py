"""The records that every other part passes around. Nothing here reads or changes anything."""

from typing import Any, TypeVar

Json = dict[str, Any]

T = TypeVar("T")


def narrowed(facts: object, kind: type[T]) -> T:
    """Returns a family's own record, which shared code carries as an object, with its type."""
    assert isinstance(facts, kind)
    return facts
