"""Ways into a container that is about to start."""

import os
from collections.abc import Callable, Mapping
from typing import TypeVar

from devhook.errors import BadInput, explain
from devhook.families import FAMILIES
from devhook.linux import process
from devhook.linux.files import list_directory
from devhook.linux.mount_table import private_tmpfs
from devhook.linux.rooted import Root, same_mount

T = TypeVar("T")


class Access:
    """A container whose namespaces and user are already ours, as in an enroot hook."""

    # Whether the host's files are still in reach there. If not, its engine has brought those that it needs.
    can_bind = True

    def __init__(self, name: str, pid: int, rootfs: str) -> None:
        self.name = name
        # The first is looked into. The second lasts as long as the container.
        self.pid = self.leader = pid
        self.rootfs = rootfs
        self.mount_label = self.process_label = ""
        # What its program will start with.
        self.env: Mapping[str, str] = {}
        self.cwd = "/"
        self.can_mknod = False
        # Whether /dev is a mount, and not the host's /dev. It may still be some other directory of the host.
        self.own_dev = False
        # The st_dev of each tmpfs that was made for this container. Nodes are made nowhere else.
        self.private_tmpfs: set[int] = set()

    def open_root(self) -> Root:
        return Root(os.open(self.rootfs, os.O_PATH | os.O_DIRECTORY))

    def change(self, work: Callable[[Root], T]) -> T:
        """Run `work` in the container's mount namespace, with the right to mount there."""
        os.umask(0)
        return work(self.open_root())

    def probe(self, work: Callable[[Root], T], as_user: bool) -> T:
        """Run `work` in the container's cgroup, and if asked as its user."""
        return work(self.open_root())

    def tell(self, text: str) -> bool:
        """Says whether the text has reached its user."""
        from devhook.container.stderr import tell_job

        return tell_job(self.pid, text)

    def nodes_in_own_dev(self) -> set[str]:
        """Returns those that others have put in."""
        directories = ("/dev", *filter(None, (f.node_directory for f in FAMILIES))) if self.own_dev else ()
        entries = (f"{top}/{name}" for top in directories for name in list_directory(self.rootfs + top))
        return {path for path in entries if not os.path.isdir(self.rootfs + path)}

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


def _is_mounted(root: Root, path: str) -> bool:
    if place := root.find(path):
        with place:
            return not same_mount(place.fd, root.fd)
    return False
