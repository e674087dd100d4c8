"""Changes to the machine's files, made all or not at all, and remembered so that they can be undone."""

import json
import os
import stat
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from devhook.formats.documents import load_json
from devhook.formats.schema import COUNT, TEXT, array, mapping, nullable, record
from devhook.install.guards import DEFAULT_PREFIX, SCRIPTS, points_at_package
from devhook.linux.files import parents, read_bytes, write_atomically
from devhook.model import Json

LEDGER = "/etc/devhook/installed.json"
# For the ledger and for what is saved aside, which copy files that may hold passwords.
_PRIVATE = 0o600

_CONTENT = record(
    {"text": TEXT, "mode": COUNT, "link": {"type": "boolean"}}, "text", "mode", "link", closed=True
)
_ENTRY = record(
    {"engines": array(TEXT), "before": nullable(_CONTENT), "after": _CONTENT}, "engines", "before", "after"
)
_LEDGER = record(
    {"format": {"type": "integer", "enum": [1]}, "files": mapping(_ENTRY), "directories": array(TEXT)},
    "format",
    "files",
    "directories",
)


class Content(NamedTuple):
    """A file's text and mode, or a link's target."""

    text: str
    mode: int = 0o644
    link: bool = False


# Each path's new content, or None to remove it, in the order in which to act.
Changes = dict[str, Content | None]


def content_of(path: str) -> Content | None:
    if os.path.islink(path):
        return Content(os.readlink(path), link=True)
    with suppress(FileNotFoundError):
        return Content(read_bytes(path).decode(errors="surrogateescape"), stat.S_IMODE(os.stat(path).st_mode))
    return None


def is_ledger_open() -> bool:
    with suppress(OSError):
        return bool(os.stat(LEDGER).st_mode & 0o077)
    return False


class Ledger:
    def __init__(self) -> None:
        saved = load_json(LEDGER, _LEDGER) if os.path.exists(LEDGER) else {"files": {}, "directories": []}
        self.files: dict[str, Json] = saved["files"]
        self.directories: list[str] = saved["directories"]

    def claim(self, engine: str, wanted: dict[str, Content]) -> Changes:
        """Each file in `wanted` may depend on those before it."""
        changes: Changes = {}
        for position, (path, content) in enumerate(wanted.items()):
            current, entry = content_of(path), self.files.get(path)
            if entry is None and current == content:
                continue
            before = (
                entry["before"]
                if entry and self._is_ours(path, current, changes)
                else current and current._asdict()
            )
            dependants = (self.files.get(later, {}).get("engines", ()) for later in list(wanted)[position:])
            self.files[path] = {
                "engines": sorted({engine}.union(*dependants)),
                "before": before,
                "after": content._asdict(),
            }
            if current != content:
                changes[path] = content
        return changes

    def release(self, engine: str, keeping: Collection[str] = ()) -> Changes:
        changes: Changes = {}
        for path, entry in reversed(list(self.files.items())):
            if engine in entry["engines"] and path not in keeping:
                entry["engines"].remove(engine)
            if not entry["engines"]:
                current = content_of(path)
                if current and not current.link and _changed_only_mode(entry):
                    # A package may have upgraded the text since.
                    changes[path] = Content(current.text, entry["before"]["mode"])
                elif current and self._is_ours(path, current, changes):
                    changes[path] = entry["before"] and Content(**entry["before"])
                del self.files[path]
        return changes

    def paths_of(self, engine: str) -> list[str]:
        return [path for path, entry in self.files.items() if engine in entry["engines"]]

    def prefix_of(self, engine: str) -> str | None:
        """The --prefix that it was installed with, if any."""
        below = f"/bin/{engine}" if engine == "apptainer" else SCRIPTS
        prefixes = {path.rpartition(below)[0] for path in self.paths_of(engine) if below in path}
        return min(prefixes - {DEFAULT_PREFIX}, default=None)

    def changed_by_others(self, path: str) -> Content | None:
        current = content_of(path)
        return (
            current
            if current and not current.link and current._asdict() != self.files[path]["after"]
            else None
        )

    def rebase(self, path: str, before: Content | None, after: Content) -> None:
        self.files[path] |= {"before": before and before._asdict(), "after": after._asdict()}

    def forget(self, path: str) -> None:
        del self.files[path]

    def original(self, path: str) -> Content | None:
        before = self.files.get(path, {}).get("before")
        return Content(**before) if before else None

    def owns(self, path: str) -> bool:
        return path in self.files and self._is_ours(path, content_of(path), {})

    def _is_ours(self, path: str, current: Content | None, changes: Changes) -> bool:
        """False where a package has put its own file there. Ours, if edited, is saved aside."""
        written = self.files[path]["after"]["text"]
        if current is None or current.text == written:
            return True
        edited = "devhook" in current.text and (
            points_at_package(written) or not points_at_package(current.text)
        )
        if edited:
            changes[f"{os.path.dirname(LEDGER)}/{os.path.basename(path)}.saved"] = current._replace(
                mode=_PRIVATE
            )
        return edited

    def commit(self, changes: Changes) -> None:
        known = list(self.directories)
        for path in [
            *(path for path, content in changes.items() if content),
            *([LEDGER] if self.files else []),
        ]:
            self.directories += [
                p for p in reversed(parents(path)) if not os.path.exists(p) and p not in self.directories
            ]
        text = json.dumps({"format": 1, "files": self.files, "directories": self.directories}, indent=2)
        ledger: Changes = {LEDGER: Content(text + "\n", _PRIVATE) if self.files else None}
        # A file is in the ledger before it is written and until it is undone, so a crash loses nothing.
        steps = ledger | changes if any(path in self.files for path in changes) else changes | ledger
        done: Changes = {}
        try:
            for path, content in steps.items():
                before = content_of(path)
                if before != content:
                    _put(path, content)
                    done[path] = before
        except BaseException:
            for path, before in reversed(done.items()):
                _put(path, before)
            _prune([directory for directory in self.directories if directory not in known])
            raise
        _prune(self.directories)


def _changed_only_mode(entry: Json) -> bool:
    """Of another package's file, which was turned off by taking away the right to run it."""
    before, after = entry["before"], entry["after"]
    was_turned_off = bool(before and before["mode"] & 0o111) and not after["mode"] & 0o111
    return was_turned_off and "devhook" not in after["text"]


def _put(path: str, content: Content | None) -> None:
    if content is None:
        os.unlink(path)
        return
    for directory in parents(path):
        if not os.path.exists(directory):
            os.mkdir(directory)
            os.chmod(directory, 0o755)
    if content.link:
        temporary = f"{path}.{os.getpid()}.tmp"
        os.symlink(content.text, temporary)
        os.rename(temporary, path)
    else:
        write_atomically(path, content.text, content.mode, durable=True)


def _prune(directories: list[str]) -> None:
    for directory in sorted(directories, reverse=True):
        with suppress(OSError):
            os.rmdir(directory)
