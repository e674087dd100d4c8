"""The test under enroot, which has no hook inside the container.

A child does for the probe what enroot is about to do for the job, in a mount namespace that ends with it.
"""

import os
import resource
from collections.abc import Sequence

from devhook.container.access import Access
from devhook.container.stage import mount_copy, sources
from devhook.linux import syscalls
from devhook.linux.child import run_program
from devhook.linux.files import read_attribute
from devhook.linux.rooted import make_read_only
from devhook.model.spec import Spec
from devhook.probe import IN_PROC, PATIENCE, Order, Result
from devhook.probe.launch import run_order


def run_as_the_job(order: Order, access: Access, spec: Spec, mount_command: Sequence[str]) -> list[Result]:
    """`mount_command` makes the mounts that enroot will make after its hooks."""
    files = sources()

    def enter() -> None:
        syscalls.unshare(syscalls.CLONE_NEWNS | syscalls.CLONE_NEWCGROUP)
        syscalls.mount("", "/", flags=syscalls.MS_PRIVATE | syscalls.MS_REC)
        if mount_command and (done := run_program(list(mount_command), PATIENCE))[0]:
            raise OSError(done[1])
        os.umask(0o022)
        mount_copy(root := access.open_root(), IN_PROC, files)
        if not os.environ.get("ENROOT_ROOTFS_WRITABLE"):
            make_read_only(root.fd)
        last_capability = int(read_attribute("/proc/sys/kernel/cap_last_cap"))
        os.fchdir(root.fd)
        syscalls.pivot_here()
        if spec.memlock is not None:
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (spec.memlock, spec.memlock))
        syscalls.prctl(syscalls.PR_SET_NO_NEW_PRIVS, 1)
        if os.geteuid():
            for capability in range(last_capability + 1):
                syscalls.prctl(syscalls.PR_CAPBSET_DROP, capability)
            syscalls.capset(0)

    return run_order(order, IN_PROC, enter)
