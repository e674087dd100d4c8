"""Docker's daemon.json: read as dockerd reads it, and written back in the style that it had."""

import json
import re
from collections import Counter
from typing import Any, NoReturn

from devhook.errors import BadInput, shorten
from devhook.formats.documents import conform, parse_json
from devhook.formats.schema import TEXT, array, mapping, nullable, record
from devhook.install.changes import Content, content_of
from devhook.model import Json
from devhook.oci.caller import VM_RUNTIMES

DEFAULT, RUNTIMES = "default-runtime", "runtimes"
# dockerd's two names for its own runc. The second is also that of the shim which calls such programs.
STOCK, RUNC_SHIM = "runc", "io.containerd.runc.v2"

_BOM = "\ufeff"
_MAYBE_TEXT, _MAYBE_TEXTS = nullable(TEXT), nullable(array(TEXT))
_SETTINGS = record(
    {
        DEFAULT: _MAYBE_TEXT,
        RUNTIMES: nullable(mapping(record({}))),
        "data-root": _MAYBE_TEXT,
        "hosts": _MAYBE_TEXTS,
    }
)


class Runtime:
    """One of `runtimes`. Within it, dockerd takes a key in any case."""

    def __init__(self, entry: Json, name: str) -> None:
        self._entry, self._name = entry, name
        self.path: str = self._value(entry, "path", TEXT) or ""
        self.arguments: list[str] = self._value(entry, "runtimeArgs", array(TEXT)) or []
        shim, self._options = (
            self._value(entry, "runtimeType", TEXT),
            self._value(entry, "options", record({})),
        )
        by_shim = shim == RUNC_SHIM and (self._value(self._options or {}, "BinaryName", TEXT) or STOCK)
        program: str = self.path or by_shim or ""
        # The program that runs its containers on this kernel, or "" where no hook can serve them.
        self.program = "" if any(word in program.rpartition("/")[2] for word in VM_RUNTIMES) else program

    def point_at(self, program: str) -> None:
        if self.path:
            self._entry[_key(self._entry, "path")] = program
        else:
            options = self._options or {}
            self._entry[_key(self._entry, "options")] = options | {_key(options, "BinaryName"): program}

    def _value(self, table: Json, key: str, schema: Json) -> Any:
        if sum(each.lower() == key.lower() for each in table) > 1:
            raise BadInput(f"{self._name}: {key} is given twice")
        conform(value := table.get(_key(table, key)), nullable(schema), f"{self._name}: {key}")
        return value


class DaemonConfig:
    def __init__(self, path: str, content: Content | None) -> None:
        self.path, self._content = path, content
        self.settings = self._parsed()
        if STOCK in self.runtimes():
            raise BadInput(
                f"{path}: dockerd does not start with a runtime named {STOCK}; give it another name"
            )

    @classmethod
    def at(cls, path: str) -> "DaemonConfig":
        return cls(path, content_of(path))

    def runtimes(self) -> dict[str, Runtime]:
        entries = self.settings.get(RUNTIMES) or {}
        return {name: Runtime(entry, f"{self.path}: {RUNTIMES}.{name}") for name, entry in entries.items()}

    def define(self, name: str, program: str) -> None:
        self.settings[RUNTIMES] = (self.settings.get(RUNTIMES) or {}) | {name: {"path": program}}

    @property
    def is_changed(self) -> bool:
        return self.settings != self._parsed()

    def content(self) -> Content:
        """Returns the very bytes that were read, unless the settings have changed."""
        text, mode, _ = self._content or Content("")
        if self.is_changed:
            indent = re.search(r'\n([ \t]+)"', text)
            written = json.dumps(
                self.settings, indent=indent[1] if indent else 2, ensure_ascii=text.isascii()
            )
            written = f"{written}\n".replace("\n", "\r\n" if "\r\n" in text else "\n")
            text = _BOM * text.startswith(_BOM) + written
        return Content(text, mode)

    def _parsed(self) -> Json:
        def each_once(pairs: list[tuple[str, Any]]) -> Json:
            for key, count in Counter(key for key, _ in pairs).items():
                if count > 1:
                    raise BadInput(f"{self.path}: {shorten(key)} is given twice; keep the one that you mean")
            return dict(pairs)

        def reject(word: str) -> NoReturn:
            raise BadInput(f"{self.path}: not valid JSON: {word} is no value")

        text = self._content.text.removeprefix(_BOM) if self._content else ""
        if not text.strip():
            return {}
        conform(parse_json(text, self.path), _SETTINGS, self.path)
        settings: Json = json.loads(text, object_pairs_hook=each_once, parse_constant=reject)
        return settings


def _key(table: Json, key: str) -> str:
    """Returns it as this table spells it."""
    return next((each for each in table if each.lower() == key.lower()), key)
