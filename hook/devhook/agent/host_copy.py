"""A pod's copy of the packaged build on its host, where the runtime can run it as a hook.

Each build has its own directory, with its policy, and the link `current` leads to the one that is in force.
So an upgrade changes no file that a running hook has yet to load, and one that fails changes nothing.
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
from devhook.install.guards import agents_guard
from devhook.linux import process
from devhook.linux.child import callers_environment
from devhook.linux.files import list_directory, read_attribute, write_atomically
from devhook.model import Json
from devhook.policy import CLUSTER_POLICY

_OUR_BUILD = re.compile(r"build-[0-9a-f]{16}(\.new)?")
_HOOKS_END_WITHIN = 10
_GUARD = "agent-hook"


class HostCopy:
    def __init__(self, directory: str) -> None:
        self._top = Path(directory)
        self._current = self._top / "current"
        self.guard = str(self._current / _GUARD)
        self._is_leaving = False

    @contextmanager
    def installed(self, build: Path, policy: object) -> Iterator[Path]:
        """Yields the copy, which no other agent prunes until it runs or the block ends."""
        self._top.mkdir(0o755, parents=True, exist_ok=True)
        digest, policy_text = _digest(build), json.dumps(policy)
        copy = self._top / f"build-{hashlib.sha256(digest + policy_text.encode()).hexdigest()[:16]}"
        draft = copy.with_suffix(".new")
        with self._alone():
            # A power cut may have damaged an earlier copy.
            if _digest(copy) != digest:
                shutil.rmtree(draft, ignore_errors=True)
                shutil.copytree(build, draft, symlinks=True, copy_function=shutil.copy)
                shutil.rmtree(copy, ignore_errors=True)
                draft.rename(copy)
            guard = agents_guard([str(self._current / "devhook")], str(self._current / CLUSTER_POLICY))
            write_atomically(str(copy / _GUARD), guard)
            yield copy

    def set_policy(self, settings: Json) -> None:
        """For the build that this agent runs."""
        path, text = str(Path(sys.executable).with_name(CLUSTER_POLICY)), json.dumps(settings)
        with self._alone():
            if not self._is_leaving and read_attribute(path) != text:
                write_atomically(path, text, durable=True)

    def take_over(self) -> None:
        """Put the build that this agent runs in force."""
        with self._alone():
            if self._is_leaving:
                return
            link = self._current.with_suffix(".new")
            link.unlink(missing_ok=True)
            link.symlink_to(Path(sys.executable).parent.name)
            link.rename(self._current)

    def look_after(self) -> None:
        # As at the first start, or after an upgrade was rolled back.
        if self._current.resolve() not in {*_others_builds(), Path(sys.executable).parent}:
            self.take_over()
        self.prune()

    def prune(self) -> None:
        """Remove the builds that are not current, and that nothing runs."""
        with self._alone():
            kept = {self._current.resolve(), Path(sys.executable).parent, *_others_builds()}
            for build in self._builds():
                if build.resolve() not in kept:
                    shutil.rmtree(build)

    def remove(self) -> None:
        """Hooks that have begun get time to end. Whatever else is in the directory stays."""
        with self._alone():
            self._is_leaving = True
            self._current.unlink(missing_ok=True)
        builds, deadline = {each.resolve() for each in self._builds()}, time.monotonic() + _HOOKS_END_WITHIN
        while time.monotonic() < deadline:
            time.sleep(0.2)
            if builds.isdisjoint(_others_builds()):
                break
        with self._alone():
            for build in self._builds():
                shutil.rmtree(build)
        with suppress(OSError):
            self._top.rmdir()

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


def move_to_host(directory: str, policy: object, arguments: list[str]) -> NoReturn:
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
    with copy.installed(Path(f"/proc/self/fd/{build}"), policy) as own:
        argv = [str(own / "devhook"), *arguments, f"--credentials=/proc/self/fd/{credentials}"]
        try:
            os.execve(argv[0], argv, callers_environment())
        except OSError as error:
            failure = explain(error)
    copy.prune()
    raise BadInput(f"cannot run {failure}; is {directory} mounted noexec?")


def _digest(build: Path) -> bytes:
    digest = hashlib.sha256()
    for path in sorted(build.rglob("*")):
        if path.is_file() and not any(name in path.name for name in (CLUSTER_POLICY, _GUARD)):
            digest.update(os.fsencode(path.relative_to(build)) + path.read_bytes())
    return digest.digest()


def _others_builds() -> Iterator[Path]:
    for pid in list_directory("/proc"):
        if pid.isdecimal() and int(pid) != os.getpid():
            with suppress(OSError):
                yield Path(os.readlink(f"/proc/{pid}/exe")).parent
