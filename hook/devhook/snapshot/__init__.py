"""A host, replayed from a snapshot."""

import errno
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Sequence

from devhook.host import Host, Stat, resolve
from devhook.linux.kernel_log import Line
from devhook.model import Json

FORMAT = 1
DENIALS = {"cgroup": errno.EPERM, "mode": errno.EACCES}


class StillHost(Host):
    """A host that is taken not to change, so that each path is resolved once."""

    def __init__(self, link: Callable[[str], str]) -> None:
        """`link` returns the target of a link in a real directory, or ""."""
        self._link, self._real = link, {"": "/"}

    def realpath(self, path: str) -> str:
        if path not in self._real:
            directory, _, name = path.rpartition("/")
            # Recursion has its limit, and a snapshot's paths have none.
            is_shallow = directory.count("/") < 64
            start = self.realpath(directory) if is_shallow else resolve(directory, self._link)
            below = f"{start.rstrip('/')}/{name}"
            is_plain = name not in ("", ".", "..") and not self._link(below)
            self._real[path] = below if is_plain else resolve(name, self._link, start)
        return self._real[path]

    def readlink(self, path: str) -> str:
        directory, _, name = path.rpartition("/")
        return self._link(f"{self.realpath(directory).rstrip('/')}/{name}")


class SnapshotHost(StillHost):
    def __init__(self, snapshot: Json) -> None:
        super().__init__(lambda path: snapshot["links"].get(path, ""))
        self.snapshot = snapshot
        self._files: dict[str, str] = snapshot["files"]
        self._nodes: Json = snapshot["nodes"]
        directories = snapshot.get("directories", [])
        self._children: dict[str, set[str]] = defaultdict(set, {path: set() for path in directories})
        for path in (*directories, *self._files, *snapshot["links"], *self._nodes):
            while path.strip("/"):
                path, name = os.path.split(path.rstrip("/"))
                self._children[path].add(name)

    def read(self, path: str) -> str:
        self._fail_if_recorded(path)
        return self._files.get(self.realpath(path), "").strip()

    def _fail_if_recorded(self, path: str) -> None:
        if code := self.snapshot.get("errors", {}).get(path):
            raise OSError(code, os.strerror(code), path)

    def entries(self, path: str) -> list[str]:
        self._fail_if_recorded(path)
        return sorted(self._children.get(self.realpath(path), ()))

    def stat(self, path: str) -> Stat | None:
        path = self.realpath(path)
        if node := self._nodes.get(path):
            kind = stat.S_IFBLK if node.get("type") == "block" else stat.S_IFCHR
            return (
                kind | node["mode"],
                node.get("uid", 0),
                node.get("gid", 0),
                os.makedev(node["major"], node["minor"]),
            )
        if path in self._files:
            return stat.S_IFREG | 0o644, 0, 0, 0
        return (stat.S_IFDIR | 0o755, 0, 0, 0) if path in self._children else None

    def denial(self, path: str, mode: int) -> int:
        return DENIALS.get(self._nodes.get(self.realpath(path), {}).get("denied"), 0)

    def is_nodev(self, path: str) -> bool:
        return False

    def is_off_bus(self, function: str) -> bool:
        return function in self.snapshot.get("off_bus", ())

    def acs_control(self, port: str) -> int | None:
        return None  # What was found of these two is in the snapshot's memory.

    def kernel_log(self, pattern: str) -> Sequence[Line]:
        return ()

    def ask(self, topic: str, question: Callable[[], Json]) -> Json:
        answer: Json = self.snapshot.get(topic, {})
        return answer
