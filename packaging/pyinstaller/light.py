"""What a start uses of `typing`, `functools`, `contextlib` and `re`, for the modules that archive.py edits.

Loading those four, and what they load, would cost a third of a start.
"""

import _sre  # type: ignore[import-not-found]
from _collections import _tuplegetter  # type: ignore[import-not-found]
from _functools import _lru_cache_wrapper  # type: ignore[import-not-found]
from _functools import partial as partial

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


def lru_cache(maxsize: int | None):  # type: ignore[no-untyped-def]
    return lambda function: _lru_cache_wrapper(function, maxsize, False, tuple)


cache = lru_cache(None)
# Takes what `re` made of a pattern when the build was made.
compiled = cache(
    lambda pattern, flags, code, groups, names, numbers: _sre.compile(
        pattern, flags, list(code), groups, dict(names), numbers
    )
)


class cached_property:
    def __init__(self, function) -> None:  # type: ignore[no-untyped-def]
        self._function = function

    def __get__(self, instance: object, kind: object = None) -> object:
        value = vars(instance)[self._function.__name__] = self._function(instance)
        return value


class suppress:
    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        return kind is not None and issubclass(kind, self._kinds)


class Lazy:
    """A module that is loaded when something of it is first wanted."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> object:
        return getattr(__import__(self._name), attribute)
