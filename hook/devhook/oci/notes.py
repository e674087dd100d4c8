"""What the hook leaves for the runtime's later calls under podman: that it had a part in a container, and
the warnings to show at `start`. podman attaches only just before that, and misses what was written earlier.

install/podman-runtime looks for the same files, so that no other container waits for Python.
"""

import os
from collections.abc import Mapping
from contextlib import suppress

from devhook.linux import process
from devhook.linux.files import list_directory, read_attribute

# Set for the runtime by what stands in front of it, and will therefore see the later calls.
VARIABLE = "DEVHOOK_NOTES"
_WARNINGS = ".warnings"


def directory_for(env: Mapping[str, str]) -> str:
    """podman gives every call the same directory for the runtime's own state."""
    return f"{env.get('XDG_RUNTIME_DIR') or '/run'}/devhook/notes"


class Note:
    def __init__(self, directory: str, container: str) -> None:
        self._directory = directory
        self._path = f"{directory}/{os.path.basename(container)}"

    def write(self, pid: int) -> None:
        """Those of containers that have ended go, an earlier start of this one included."""
        for directory in (os.path.dirname(self._directory), self._directory):
            with suppress(FileExistsError):
                os.mkdir(directory, 0o700)
        for name in list_directory(self._directory):
            if not name.endswith(_WARNINGS):
                Note(self._directory, name)._remove_if_ended()
        if not self.pid:
            # A link is written whole or not at all.
            os.symlink(f"{pid} {process.start_time(pid)}", self._path)

    @property
    def pid(self) -> int:
        """Of the container's first process, or 0 if that has ended or there is no note."""
        try:
            pid, started = map(int, os.readlink(self._path).split())
        except (OSError, ValueError):
            return 0
        return pid if process.start_time(pid) == started else 0

    def add_warnings(self, text: str) -> None:
        with open(self._path + _WARNINGS, "a", encoding="utf-8") as file:
            print(text, file=file)

    def take_warnings(self) -> str:
        if text := read_attribute(self._path + _WARNINGS):
            os.unlink(self._path + _WARNINGS)
        return text

    def _remove_if_ended(self) -> None:
        for path in () if self.pid else (self._path + _WARNINGS, self._path):
            with suppress(FileNotFoundError):
                os.unlink(path)
