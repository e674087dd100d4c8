"""The enroot hook. It already runs in the container's user and mount namespaces, as its user."""

import os
from collections.abc import Mapping

from devhook.container.access import Container
from devhook.errors import BadInput
from devhook.families import FAMILIES
from devhook.flow import as_it_binds, is_of_concern, provide
from devhook.install.stock_hooks import is_active_hook
from devhook.linux import process
from devhook.linux.files import list_directory, read_attribute, read_document
from devhook.model.target import Given, Target
from devhook.report.attempt import Attempt
from devhook.request import Request, parse_env

_LABELS = {
    "slurm_job": "SLURM_JOB_ID",
    "slurm_step": "SLURM_STEP_ID",
    "slurm_array_job": "SLURM_ARRAY_JOB_ID",
    "slurm_array_task": "SLURM_ARRAY_TASK_ID",
    "node": "SLURMD_NODENAME",
}
_LIBRARY_TREES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64")


def enroot(debug: bool = False) -> int:
    def work(attempt: Attempt) -> None:
        environ, rootfs, pid = map(_from_enroot, ("ENROOT_ENVIRON", "ENROOT_ROOTFS", "ENROOT_PID"))
        attempt.name = os.path.basename(rootfs.rstrip("/"))
        attempt.labels = {label: os.environ[name] for label, name in _LABELS.items() if os.environ.get(name)}
        env = parse_env(read_document(environ).split("\n"))
        # As in the stock hooks, the caller's variable wins over the image's, even when it is empty.
        request = Request({**env, **os.environ})
        attempt.asks_for_nothing = not request
        mounts = _configured_mounts()
        if not is_of_concern(request, Target(given=Given(frozenset(mounts)))):
            return
        if not (pid.isdecimal() and len(pid) < 11):
            raise BadInput(f"ENROOT_PID: {pid!r} is not a process id")
        container = Container(attempt.name, int(pid), rootfs)
        container.check("ENROOT_ROOTFS")
        container.env = env
        target = _target(container, mounts)
        request = as_it_binds(request, target)
        attempt.asks_for_nothing = not request
        provide(attempt, request, target, container)

    return Attempt(debug).run(work)


def _from_enroot(name: str) -> str:
    if not os.environ.get(name):
        raise BadInput(f"{name} is not set: enroot runs this command, through hooks.d/99-devhook.sh")
    return os.environ[name]


def _configured_mounts() -> dict[str, str]:
    """The source of each mount that enroot makes after its hooks, by its destination."""
    fstab = os.environ.get("ENROOT_MOUNTS")
    # While hooks run, enroot keeps the administrator's entries in a second file.
    text = f"{read_attribute(fstab)}\n{read_attribute(f'{fstab}~')}" if fstab else ""
    rows = (line.split()[:2] for line in text.splitlines())
    return {os.path.normpath(fields[-1]): fields[0] for fields in rows if fields and fields[0][0] != "#"}


def _brings_libraries(path: str, env: Mapping[str, str]) -> bool:
    searched = (*_LIBRARY_TREES, *filter(None, env.get("LD_LIBRARY_PATH", "").split(":")))
    return any(f"{tree}/".startswith(f"{path}/") or path.startswith(f"{tree}/") for tree in searched)


def _target(container: Container, mounts: dict[str, str]) -> Target:
    pending = frozenset(path for path, source in mounts.items() if source.startswith("/dev/")) - {"/dev"}
    return Target(
        given=Given(pending | _mounted_nodes(container), whole_dev=not container.own_dev, pending=pending),
        under_enroot=True,
        image_is_complete=not any(_brings_libraries(path, container.env) for path in mounts),
        under_slurm=bool(os.environ.get("SLURM_JOB_ID")),
        earlier_hooks=frozenset(
            name for family in FAMILIES for name in family.enroot_hooks if _is_active(name)
        ),
        memlock=_jobs_memlock(),
        own_network=bool(os.environ.get("ENROOT_UNSHARE_NET")),
    )


def _jobs_memlock() -> int | None:
    """Under pyxis the hook has slurmd's limit, and the tasks take the submitter's, as far as they may."""
    if process.is_host_root():
        return None
    propagated = os.environ.get("SLURM_RLIMIT_MEMLOCK", "").removeprefix("U")
    if not (propagated.isdecimal() and len(propagated) < 21):
        return process.memlock_limit("self")
    hard = process.memlock_limit("self", hard=True)
    return int(propagated) if hard is None else min(int(propagated), hard)


def _is_active(hook: str) -> bool:
    directories = os.environ.get("ENROOT_SYSCONF_PATH", "/etc/enroot"), os.environ.get("ENROOT_CONFIG_PATH")
    return any(is_active_hook(f"{directory}/hooks.d/{hook}") for directory in directories if directory)


def _mounted_nodes(container: Container) -> set[str]:
    """Those that earlier hooks have put in."""
    directories = (
        ("/dev", *filter(None, (family.node_directory for family in FAMILIES))) if container.own_dev else ()
    )
    entries = (
        f"{directory}/{name}"
        for directory in directories
        for name in list_directory(container.rootfs + directory)
    )
    return {path for path in entries if not os.path.isdir(container.rootfs + path)}
