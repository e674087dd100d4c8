"""The enroot hook. It already runs in the container's user and mount namespaces, as its user."""

import os
import sys
from typing import TYPE_CHECKING

from devhook.callers.attempt import NOT_PACKAGED, Attempt
from devhook.container.access import Access
from devhook.errors import BadInput
from devhook.flow import is_of_concern
from devhook.install import stock_hooks
from devhook.linux import process
from devhook.linux.files import capacity, read_attribute, read_document
from devhook.linux.image import brings_libraries
from devhook.model.caller import BY_VOLUME, Advice, Caller
from devhook.model.spec import Given, Spec
from devhook.plan.result import Plan
from devhook.plan.target import Target
from devhook.request import Request, parse_env

if TYPE_CHECKING:
    from devhook.plan.testing import Test

CALLER = Caller(
    origin=BY_VOLUME,
    is_unprivileged=True,
    advice=Advice(
        regrant="correct the mount or the hook that gives it",
        request="see why enroot's own hook did not give it",
        group="have the admin add you to the group that owns it",
        memlock="ulimit -l unlimited",
        shared_memory="mount -o remount,size={size}g /dev/shm, as root on the host",
        network="unset ENROOT_UNSHARE_NET",
    ),
)


def enroot(debug: bool = False) -> int:
    def work(attempt: Attempt) -> None:
        environ, rootfs, pid = map(_from_enroot, ("ENROOT_ENVIRON", "ENROOT_ROOTFS", "ENROOT_PID"))
        attempt.name = os.path.basename(rootfs.rstrip("/"))
        attempt.join_job(os.environ)
        env = parse_env(read_document(environ).split("\n"))
        # As in the stock hooks, the caller's variable wins over the image's, even when it is empty.
        attempt.request = request = Request(stock_hooks.as_they_read({**env, **os.environ}))
        mounts = _configured_mounts()
        if not is_of_concern(request, Target(Spec(given=Given(frozenset(mounts))))):
            return
        if not (pid.isdecimal() and len(pid) < 11):
            raise BadInput(f"ENROOT_PID: {pid!r} is not a process id")
        access = Access(attempt.name, int(pid), rootfs)
        access.check("ENROOT_ROOTFS")
        access.env = env
        target = Target(_spec(access, mounts), stock_hooks.with_active_ones(CALLER, request))
        target = attempt.in_job(target, is_shared=True)
        attempt.start(request, target, access, lambda test: _tested(attempt, test, access, target.spec))

    return Attempt(debug).run(work)


def _tested(attempt: Attempt, test: "Test", access: Access, spec: Spec) -> Plan:
    from devhook.callers.enroot_probe import run_as_the_job
    from devhook.linux.child import callers_environment

    if not getattr(sys, "frozen", False):
        return test.impossible(*NOT_PACKAGED)
    program, fstabs = _mount_program(), list(filter(read_attribute, _fstabs()))
    if not (program or (spec.image_is_complete and not spec.given.pending)):
        return test.impossible("enroot has yet to mount some of its files", "put enroot-mount in /usr/bin")
    # pyxis gives a task its own variables too, over which the image's win.
    env = {**callers_environment(), **access.env} if os.environ.get("SLURM_JOB_ID") else access.env
    order = test.order(env, "/")
    mount_command = [program, "--root", access.rootfs, *fstabs] if program and fstabs else []
    return attempt.tested(test, run_as_the_job(order, access, spec, mount_command))


def _mount_program() -> str:
    """enroot may have a prefix of its own. Neither an image nor, under pyxis, a job can set this variable."""
    from devhook.linux.child import find_program

    prefix, found, _ = os.environ.get("ENROOT_LIBRARY_PATH", "").rpartition("/lib")
    own = f"{prefix}/bin/enroot-mount"
    return own if found and os.access(own, os.X_OK) else find_program("enroot-mount")


def _from_enroot(name: str) -> str:
    if not os.environ.get(name):
        raise BadInput(f"{name} is not set: enroot runs this command, through hooks.d/99-devhook.sh")
    return os.environ[name]


def _fstabs() -> list[str]:
    """While hooks run, enroot keeps the administrator's entries in a second file."""
    return [fstab, f"{fstab}~"] if (fstab := os.environ.get("ENROOT_MOUNTS")) else []


def _configured_mounts() -> dict[str, str]:
    """Returns the source of each mount that enroot makes after its hooks, by its destination."""
    text = "\n".join(map(read_attribute, _fstabs()))
    rows = (line.split()[:2] for line in text.splitlines())
    return {os.path.normpath(fields[-1]): fields[0] for fields in rows if fields and fields[0][0] != "#"}


def _spec(access: Access, mounts: dict[str, str]) -> Spec:
    pending = frozenset(path for path, source in mounts.items() if source.startswith("/dev/")) - {"/dev"}
    return Spec(
        given=Given(pending | access.nodes_in_own_dev(), whole_dev=not access.own_dev, pending=pending),
        image_is_complete=not brings_libraries(mounts, access.env),
        memlock=_jobs_memlock(),
        shared_memory=None if "/dev/shm" in mounts else capacity(f"{access.rootfs}/dev/shm"),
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
