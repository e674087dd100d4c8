"""Ways into a container that an OCI runtime is about to start."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from devhook.container.access import Access
from devhook.errors import BadInput, explain
from devhook.linux import process, syscalls
from devhook.linux.cgroup import Cgroup
from devhook.linux.child import run_in_child
from devhook.linux.rooted import Root
from devhook.model.users import User

T = TypeVar("T")


class OciAccess(Access):
    """A container that an OCI runtime holds ready."""

    def __init__(self, name: str, pid: int, rootfs: str, user: User) -> None:
        super().__init__(name, pid, rootfs)
        self.user = user
        self.cgroup = Cgroup(pid)
        # What the spec calls its cgroup.
        self.cgroups_path = ""
        # Where text waits for the runtime's `start`, if someone will deliver it then.
        self.keep_for_start: Callable[[str], None] | None = None

    def open_root(self) -> Root:
        top = os.open(f"/proc/{self.pid}/root", os.O_PATH | os.O_DIRECTORY)
        # Until the pivot, every path outside the root filesystem is the host's, and so safe to mount.
        if not os.path.samestat(os.fstat(top), os.stat("/")):
            raise OSError(0, "it has left the host's root already")
        return Root(Root(top).open(self.rootfs).fd)

    def tell(self, text: str) -> bool:
        if self.keep_for_start:
            with suppress(OSError):
                self.keep_for_start(text)
                return True
        from devhook.container.stderr import tell_container

        return tell_container(self.pid, text)

    def check(self, source: str) -> None:
        if not process.start_time(self.pid):
            raise BadInput(f"{source}: there is no process {self.pid}; --dry-run needs none")
        try:
            if process.shares_namespace(self.pid, "mnt"):
                raise BadInput(
                    f"{source}: pid {self.pid} is not a container: it has no mount namespace of its own"
                )
            self.can_mknod = process.is_host_root() and process.shares_namespace(self.pid, "user")
        except OSError as error:
            advice = "without root, start it with podman or runc: a bare crun hides it from its own user"
            raise BadInput(
                f"{source}: pid {self.pid} cannot be inspected ({explain(error)}); {advice}"
            ) from None
        super().check(source)

    def change(self, work: Callable[[Root], T]) -> T:
        # A user namespace cannot be left again, so only that takes a child, which costs a tenth of a start.
        if self.can_mknod:
            root = self.open_root()
            return process.visit_mounts(self.pid, lambda: work(root))

        def inside() -> T:
            root = self.open_root()
            process.enter(self.pid, "user", "mnt")
            # An id that the namespace does not map cannot own a file.
            syscalls.set_file_ids(*(min(process.id_map("self", kind))[0] for kind in ("uid", "gid")))
            os.umask(0)
            return work(root)

        return run_in_child(inside)

    def probe(self, work: Callable[[Root], T], as_user: bool) -> T:
        def inside() -> T:
            root = self.open_root()
            self.cgroup.join()
            if as_user:
                process.enter(self.pid, "user")
                process.become(self.user)
            return work(root)

        return run_in_child(inside, fork=self.cgroup.fork)
