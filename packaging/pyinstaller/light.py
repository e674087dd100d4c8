"""Takes the place of `typing` in the packaged build, where archive.py has already written out each record.

Loading `typing`, and making the records with it, would cost a sixth of a start.
"""

from _collections import _tuplegetter  # type: ignore[import-not-found]

TYPE_CHECKING = False
field = _tuplegetter


class Any:
    """Stands for every name that only a type checker reads."""

    def __class_getitem__(cls, ignored: object) -> type:
        return cls


BinaryIO = Callable = NoReturn = Tuple = Any


def TypeVar(name: str) -> type:
    return Any


class NamedTuple(tuple[object, ...]):
    __slots__ = ()
    _fields: tuple[str, ...]

    def _replace(self, /, **changes: object) -> "NamedTuple":
        changed = tuple.__new__(type(self), map(changes.pop, self._fields, self))
        if changes:
            raise ValueError(f"no such fields: {list(changes)}")
        return changed

    def _asdict(self) -> dict[str, object]:
        return dict(zip(self._fields, self, strict=True))
