"""The enroot hook. It already runs in the container's user and mount namespaces, as its user."""

from __future__ import annotations

import os

from devhook.container import Container
from devhook.errors import BadInput
from devhook.files import list_directory, read_attribute, read_document
from devhook.flow import Attempt, provide
from devhook.host import Host
from devhook.inventory import rdma
from devhook.linux import process
from devhook.plan.target import Grants, Target
from devhook.request import MELLANOX, Request, parse_env

STOCK_HOOK, NVIDIA_HOOK = "99-mellanox.sh", "98-nvidia.sh"


def enroot(debug: bool = False) -> int:
    def work(attempt: Attempt) -> None:
        environ, rootfs, pid = (
            _from_enroot(name) for name in ("ENROOT_ENVIRON", "ENROOT_ROOTFS", "ENROOT_PID")
        )
        attempt.name = os.path.basename(rootfs.rstrip("/"))
        # As in the stock hooks, the caller's variable wins over the image's, even when it is empty.
        request = Request({**parse_env(read_document(environ).split("\n")), **os.environ})
        if not request:
            return
        if MELLANOX in request.selections and (stock := _active_hook(STOCK_HOOK)):
            attempt.warnings.append(
                f"enroot's {stock} is still active: it takes only indices, and can add another"
                " adapter's nodes; try: devhook install enroot"
            )
        if not (pid.isdecimal() and len(pid) < 11):
            raise BadInput(f"ENROOT_PID: {pid!r} is not a process id")
        container = Container(attempt.name, int(pid), rootfs)
        container.labels = {"slurm_job": os.environ.get("SLURM_JOB_ID", "")}
        container.check("ENROOT_ROOTFS")
        provide(attempt, request, _target(container), container)

    return Attempt(debug).run(work)


def _from_enroot(name: str) -> str:
    if not os.environ.get(name):
        raise BadInput(f"{name} is not set: enroot runs this command, through hooks.d/99-devhook.sh")
    return os.environ[name]


def _active_hook(name: str) -> str:
    directories = os.environ.get("ENROOT_SYSCONF_PATH", "/etc/enroot"), os.environ.get("ENROOT_CONFIG_PATH")
    paths = (f"{directory}/hooks.d/{name}" for directory in directories if directory)
    return next(filter(is_active_hook, paths), "")


def is_active_hook(path: str) -> bool:
    # `devhook install` leaves a note of its own in the stock hook's place.
    return os.access(path, os.X_OK) and "devhook install" not in read_attribute(path)


def _target(container: Container) -> Target:
    target = Target()
    target.grants = Grants(_other_grants(container), whole_dev=not container.own_dev)
    target.toolkit = "before" if _active_hook(NVIDIA_HOOK) else ""
    target.default_capabilities = ["utility"]
    # The toolkit's limits on unprivileged containers do not apply to enroot's own hook either.
    target.sys_admin = True
    target.memlock = None if process.is_host_root() else process.memlock_limit("self")
    target.own_network = bool(os.environ.get("ENROOT_UNSHARE_NET"))
    if target.own_network and rdma.is_exclusive(Host()):
        target.rdma_view = {}  # The namespace is new, so nothing has been moved into it.
    return target


def _other_grants(container: Container) -> set[str]:
    """Nodes that earlier hooks have mounted, or that enroot's configuration is about to."""
    paths = set()
    if fstab := os.environ.get("ENROOT_MOUNTS"):
        # While hooks run, enroot keeps the administrator's entries in a second file.
        for line in f"{read_attribute(fstab)}\n{read_attribute(f'{fstab}~')}".splitlines():
            fields = line.split()
            if fields and fields[0].startswith("/dev/"):
                paths.add(os.path.normpath(fields[:2][-1]))
    if container.own_dev:
        for directory in ("/dev", "/dev/infiniband", "/dev/vfio"):
            entries = (f"{directory}/{name}" for name in list_directory(container.rootfs + directory))
            paths.update(path for path in entries if not os.path.isdir(container.rootfs + path))
    return paths - {"/dev"}
