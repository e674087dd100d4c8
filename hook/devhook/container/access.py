"""Ways into a container that is about to start."""

from __future__ import annotations

import os

from devhook.errors import BadInput, explain
from devhook.linux import process, syscalls
from devhook.linux.mount_table import private_tmpfs
from devhook.linux.rooted import Root, same_mount

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    T = TypeVar("T")


class Container:
    """A container whose namespaces and user are already ours, as in an enroot hook."""

    def __init__(self, name: str, pid: int, rootfs: str) -> None:
        self.name = name
        self.pid = pid
        self.rootfs = rootfs
        # The pod or job that it belongs to.
        self.labels: dict[str, str] = {}
        self.mount_label = ""
        self.can_mknod = False
        # Whether /dev is a mount, and not the host's /dev. It may still be some other directory of the host.
        self.own_dev = False
        # The st_dev of each tmpfs that was made for this container. Nodes are made nowhere else.
        self.private_tmpfs: set[int] = set()

    def open_root(self) -> Root:
        return Root(os.open(self.rootfs, os.O_PATH | os.O_DIRECTORY))

    def change(self, work: Callable[[Root], None]) -> None:
        """Run `work` in the container's mount namespace, with the right to mount there."""
        os.umask(0)
        work(self.open_root())

    def probe(self, work: Callable[[Root], T], as_user: bool) -> T:
        """Run `work` in the container's cgroup, and if asked as its user."""
        return work(self.open_root())

    def check(self, source: str) -> None:
        """Make sure that there is a container here, so that a made-up state cannot change the host."""
        try:
            root = self.open_root()
            is_host = os.path.samestat(os.fstat(root.fd), os.stat("/"))
            prepared = any(_is_mounted(root, path) for path in ("/dev", "/proc", "/sys"))
            dev = root.stat("/dev")
            self.own_dev = (
                _is_mounted(root, "/dev") and dev is not None and dev.st_dev != os.stat("/dev").st_dev
            )
        except OSError as error:
            raise BadInput(f"{source}: pid {self.pid} has no container root: {explain(error)}") from None
        if process.in_hosts_mount_namespace(self.pid) or is_host or not prepared:
            raise BadInput(f"{source}: pid {self.pid} is not a container being started in {self.rootfs}")
        self.private_tmpfs = private_tmpfs(self.pid, self.rootfs)


class OtherContainer(Container):
    """A container that an OCI runtime holds ready, entered by short-lived children."""

    def __init__(self, name: str, pid: int, rootfs: str, user: process.Credentials) -> None:
        from devhook.linux.cgroup import Cgroup

        super().__init__(name, pid, rootfs)
        self.user = user
        self.cgroup = Cgroup(pid)
        # What the spec calls its cgroup.
        self.cgroups_path = ""

    def open_root(self) -> Root:
        top = os.open(f"/proc/{self.pid}/root", os.O_PATH | os.O_DIRECTORY)
        # Until the pivot, every path outside the root filesystem is the host's, and so safe to mount.
        if not os.path.samestat(os.fstat(top), os.stat("/")):
            raise OSError(0, "it has left the host's root already")
        return Root(Root(top).open(self.rootfs).fd)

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

    def change(self, work: Callable[[Root], None]) -> None:
        from devhook.linux.child import run_in_child

        def inside() -> None:
            root = self.open_root()
            process.enter(self.pid, "user", "mnt")
            # An id that the namespace does not map cannot own a file.
            syscalls.set_file_ids(*(min(process.id_map("self", kind))[0] for kind in ("uid", "gid")))
            os.umask(0)
            work(root)

        run_in_child(inside)

    def probe(self, work: Callable[[Root], T], as_user: bool) -> T:
        from devhook.linux.child import run_in_child

        def inside() -> T:
            root = self.open_root()
            self.cgroup.join()
            if as_user:
                process.enter(self.pid, "user")
                self.user.assume()
            return work(root)

        return run_in_child(inside)


def _is_mounted(root: Root, path: str) -> bool:
    if place := root.find(path):
        with place:
            return not same_mount(place.fd, root.fd)
    return False
