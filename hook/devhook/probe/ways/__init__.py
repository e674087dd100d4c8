"""The ways to use a device, and what they need to call C. Each yields a step's name, and then takes it.

None frees anything: its process ends. All are for 64-bit machines.
"""

import ctypes
import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any

Steps = Iterator[str]
# One page, so that no limit on locked memory fails it that would let any other program through.
PAGE = 4096


class Failed(Exception):
    """The text is the library's own, as far as it has one."""


class Untried(Exception):
    pass


class Library:
    def __init__(self, names: Sequence[str]) -> None:
        errors = {}
        for name in names:
            try:
                self._loaded = ctypes.CDLL(name, use_errno=True)
                return
            except OSError as error:
                errors[name] = str(error)
        # What is wrong with one that is there says more than that another is not.
        damaged = (text for name, text in errors.items() if not text.startswith(f"{name}: cannot open"))
        raise Failed(next(damaged, errors[next((name for name in names if ".so" in name), names[0])]))

    def has(self, function: str) -> bool:
        return hasattr(self._loaded, function)

    def call(self, function: str, *arguments: object, returns: Any = ctypes.c_int) -> Any:
        if not self.has(function):
            raise Failed(f"the library has no {function}")
        return _call(self._loaded[function], arguments, returns)


def call_at(place: int, *arguments: object, returns: Any = ctypes.c_int) -> Any:
    """Calls the function that the pointer at this address leads to, as a header's inline function would."""
    return _call(ctypes.CFUNCTYPE(returns, use_errno=True)(pointer_at(place)), arguments, returns)


def _call(function: Any, arguments: Sequence[object], returns: Any) -> Any:
    """A number goes as 64 bits, and any of ctypes' objects by its address."""
    function.restype = returns
    ctypes.set_errno(0)
    return function(*map(_argument, arguments))


def _argument(value: Any) -> object:
    if isinstance(value, int):
        return ctypes.c_uint64(value)
    return value if value is None or isinstance(value, bytes) else ctypes.byref(value)


def pointer_at(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def struct(name: str, /, **fields: Any) -> Any:
    """Fields have their names in C. One whose name starts with an underscore stands for those not needed."""
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


def only(names: Collection[str]) -> str:
    return f"only {', '.join(names)}" if names else "no device"


def last_error() -> str:
    return os.strerror(code) if (code := ctypes.get_errno()) else "it gave no reason"


class Page:
    """Its first half is random, and its second is where that is to arrive."""

    HALF = PAGE // 2

    def __init__(self) -> None:
        self._memory = ctypes.create_string_buffer(2 * PAGE)
        self.source = -(-ctypes.addressof(self._memory) // PAGE) * PAGE
        self.target = self.source + self.HALF
        self.sent = os.urandom(self.HALF)
        ctypes.memmove(self.source, self.sent, self.HALF)

    def compare(self, expected: bytes = b"") -> None:
        found = ctypes.string_at(self.target, self.HALF)
        if found != (expected := expected or self.sent):
            wrong = sum(a != b for a, b in zip(found, expected, strict=True))
            raise Failed(f"{wrong} of {self.HALF} bytes are wrong")
