"""A container that is already running, judged by its bundle as the hook would have judged its start."""

import errno
import os
from collections.abc import Iterator

from devhook.callers.attempt import Attempt
from devhook.callers.oci import as_it_runs
from devhook.callers.oci_target import target_of
from devhook.container.live import LiveContainer
from devhook.container.oci_access import OciAccess
from devhook.errors import WARN
from devhook.flow import is_of_concern, run
from devhook.host import Host
from devhook.inventory import Inventory
from devhook.linux import process
from devhook.linux.files import exists, read_attribute
from devhook.linux.rooted import Root
from devhook.model.allocation import Allocation
from devhook.model.checks import Finding
from devhook.model.device import Node
from devhook.oci.bundle import Bundle
from devhook.oci.caller import is_for_guests
from devhook.oci.config import is_our_hook
from devhook.oci.pods import pod_labels
from devhook.oci.runtime_argv import option
from devhook.plan.result import Plan
from devhook.policy import Policy
from devhook.records.grants import record_grant

_TOO_LATE = "which would have refused its start, had that been checked"


class _Pivoted(OciAccess):
    def open_root(self) -> Root:
        """That of its namespace, since its first process may have changed its own."""
        return Root(process.visit_mounts(self.pid, lambda: os.open("/", os.O_PATH | os.O_DIRECTORY)))


class _Untouched(LiveContainer):
    is_starting = False

    def awaits(self, nodes: list[Node]) -> bool:
        return False

    def apply(self, plan: Plan) -> Iterator[Finding]:
        return iter(())


class RunningContainer:
    def __init__(self, name: str, pid: int, allocation: Allocation) -> None:
        self.name, self.pid = name, pid
        bundle = Bundle(_bundle_directory(name, pid))
        self.request, self._config = bundle.request, bundle.config()
        target = target_of(self._config, process.is_host_root(), process.memlock_limit(pid))
        self.target = target.told(
            allocation=allocation,
            earlier_hooks=target.caller.earlier_hooks | target.caller.later_hooks,
            later_hooks=frozenset(),
            can_hide=False,
        )
        # The path and arguments of the hook that has checked its start, if one has.
        self.hook = next(filter(is_our_hook, self._config.hooks), ())

    def is_of_concern(self) -> bool:
        return not self._config.is_for_vm and is_of_concern(self.request, self.target)

    def judge(self, policy: Policy) -> Plan:
        config, user = self._config, self.target.spec.user
        assert user
        access = _Pivoted(self.name, self.pid, "/", user)
        access.process_label, access.env, access.cwd = config.process_label, self.request.env, config.cwd
        target = as_it_runs(self.target, access)
        return run(Inventory(Host()), self.request, policy, target, _Untouched(access, target.spec))

    def check(self, policy: Policy) -> None:
        """Records what it holds and what is wrong. It goes on running, whatever that is."""
        plan, attempt = self.judge(policy), Attempt()
        if not process.start_time(self.pid):
            return  # What was seen of it as it ended means nothing.
        attempt.name, attempt.labels, attempt.target = self.name, pod_labels(self._config), self.target
        grave = (problem._replace(text=f"{problem.text}, {_TOO_LATE}") for problem in plan.problems)
        attempt.tell, attempt.warnings = None, [*grave, *plan.at_level(WARN)]
        attempt.warn(started=True)
        held = [device for seen in plan.observations for device in seen.held]
        record_grant(self.name, self.pid, attempt.labels, held, "env")


def is_a_guests(pid: int) -> bool:
    """Says whether the process stands for a container with its own kernel, under any handler."""
    status = process.status(pid)
    keeper = read_attribute(f"/proc/{status['PPid'][0]}/cmdline").partition("\0")[0] if status else ""
    return status.get("Tgid", [str(pid)]) != [str(pid)] or is_for_guests(os.path.basename(keeper))


def _bundle_directory(name: str, pid: int) -> str:
    """conmon is told the bundle, and containerd's shim works in that of the pod's first container."""
    if not process.start_time(pid):
        raise OSError(errno.ESRCH, "the runtime does not tell its process")
    keeper = f"/proc/{process.status(pid)['PPid'][0]}"
    told = option(read_attribute(f"{keeper}/cmdline").split("\0"), "bundle", "b")
    for directory in (told, f"{keeper}/cwd/../{name}"):
        if name in directory and exists(f"{directory}/config.json"):
            return directory
    raise OSError(errno.ENOENT, "its bundle is not where containerd or conmon would have it")
