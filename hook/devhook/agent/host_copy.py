"""A pod's copy of the packaged build on its host, where the runtime can run it as a hook.

Each build has its own directory, and the link `current` leads to the newest. So an upgrade changes no file
that a running hook has yet to load.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from lightkube.config.kubeconfig import SERVICE_ACCOUNT

from devhook.errors import BadInput, explain
from devhook.linux import process
from devhook.linux.child import callers_environment
from devhook.linux.files import list_directory, write_atomically
from devhook.model import Json
from devhook.policy import CLUSTER_POLICY

_OUR_BUILD = re.compile(r"build-[0-9a-f]{16}(\.new)?")
_HOOKS_END_WITHIN = 10


class HostCopy:
    def __init__(self, directory: str) -> None:
        self._top = Path(directory)
        self._current = self._top / "current"
        self.command = [str(self._current / "devhook")]

    def install(self, build: Path, policy: Json) -> None:
        self._top.mkdir(0o755, parents=True, exist_ok=True)
        digest = _digest(build)
        copy, draft = self._top / f"build-{digest}", self._top / f"build-{digest}.new"
        with self._alone():
            # A power cut may have damaged an earlier copy.
            if _digest(copy) != digest:
                shutil.rmtree(draft, ignore_errors=True)
                shutil.copytree(build, draft, symlinks=True, copy_function=shutil.copy)
                shutil.rmtree(copy, ignore_errors=True)
                draft.rename(copy)
            write_atomically(str(copy / CLUSTER_POLICY), json.dumps(policy))
            link = self._current.with_suffix(".new")
            link.unlink(missing_ok=True)
            link.symlink_to(copy.name)
            link.rename(self._current)

    def prune(self) -> None:
        """Remove the builds that are not current, and that no other process runs."""
        with self._alone():
            kept = {self._current.resolve(), *_running_builds()}
            for build in self._builds():
                if build.resolve() not in kept:
                    shutil.rmtree(build)

    def remove(self) -> None:
        """Hooks that have begun get time to end. Whatever else is in the directory stays."""
        self._current.unlink(missing_ok=True)
        deadline = time.monotonic() + _HOOKS_END_WITHIN
        while self._builds() and time.monotonic() < deadline:
            time.sleep(0.2)
            self.prune()
        for build in self._builds():
            shutil.rmtree(build)
        with suppress(OSError):
            self._top.rmdir()

    def is_outdated(self) -> bool:
        return self._current.resolve() != Path(sys.executable).parent

    def _builds(self) -> list[Path]:
        return [self._top / name for name in list_directory(str(self._top)) if _OUR_BUILD.fullmatch(name)]

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """During an upgrade, a node has two agents."""
        lock = os.open(self._top, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # A forked child may have it open too.
            os.close(lock)


def move_to_host(directory: str, policy: Json, arguments: list[str]) -> NoReturn:
    """Leave the pod's filesystem, to see devices, drivers and policy exactly as the hook does."""
    if not getattr(sys, "frozen", False):
        raise BadInput("--copy-to works only with the packaged build, as in the agent's image")
    if not process.is_host_root() or os.getpid() == 1:
        raise BadInput("--copy-to needs a privileged pod with hostPID")
    build, credentials = (
        os.open(path, os.O_RDONLY) for path in (Path(sys.executable).parent, SERVICE_ACCOUNT)
    )
    os.set_inheritable(credentials, True)
    process.enter(1, "cgroup", "uts", "mnt")
    copy = HostCopy(directory)
    copy.install(Path(f"/proc/self/fd/{build}"), policy)
    argv = [*copy.command, *arguments, f"--credentials=/proc/self/fd/{credentials}"]
    try:
        os.execve(argv[0], argv, callers_environment())
    except OSError as error:
        copy.remove()
        raise BadInput(f"cannot run {explain(error)}; is {directory} mounted noexec?") from None


def _digest(build: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(build.rglob("*")):
        if path.is_file() and CLUSTER_POLICY not in path.name:
            digest.update(os.fsencode(path.relative_to(build)) + path.read_bytes())
    return digest.hexdigest()[:16]


def _running_builds() -> Iterator[Path]:
    for pid in list_directory("/proc"):
        if pid.isdecimal() and int(pid) != os.getpid():
            with suppress(OSError):
                yield Path(os.readlink(f"/proc/{pid}/exe")).parent
