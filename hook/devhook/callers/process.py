"""`check`'s route: a process that already runs, judged as a start that named its devices would be."""

import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from devhook.checks.inside import Views, others_nodes
from devhook.checks.views import judge_view
from devhook.container.base import Container
from devhook.errors import BadInput
from devhook.families import FAMILIES, variables
from devhook.flow import run
from devhook.host import Host
from devhook.host.nodes import read_node
from devhook.install import stock_hooks
from devhook.inventory import Inventory
from devhook.linux import process, selinux
from devhook.linux.cgroup import Cgroup
from devhook.linux.child import run_in_child
from devhook.linux.files import capacity, read_attribute
from devhook.linux.image import Image
from devhook.linux.rooted import Root
from devhook.linux.syscalls import CAP_DAC_OVERRIDE, CAP_IPC_LOCK
from devhook.model.caller import BY_VARIABLE, CHECK, Caller
from devhook.model.checks import Check, Finding
from devhook.model.device import Node, NodeView
from devhook.model.spec import Given, Spec
from devhook.model.users import IDENTITY, User, to_inside
from devhook.plan.result import Plan
from devhook.plan.target import Target
from devhook.policy import Policy
from devhook.request import Request, parse_env

T = TypeVar("T")
_TIME_LIMIT = 20


class RunningProcess(Container):
    """This process, another one, or for a snapshot one that has the host's own view."""

    has_job = True

    def __init__(self, host: Host, pid: int | None, is_live: bool) -> None:
        super().__init__()
        if pid is not None and not process.start_time(pid):
            raise BadInput(f"--pid {pid}: no such process")
        self.host, self.is_other = host, pid is not None
        self.pid = (pid or os.getpid()) if is_live else 0
        self.env = parse_env(read_attribute(f"/proc/{self.pid}/environ").split("\0")) if is_live else {}
        # Known once it has been checked.
        self.target = Target()
        self.enforcer = selinux.enforcer_for(selinux.process_label(self.pid)) if self.is_other else None

    def open_image(self) -> Image | None:
        return Image(Root(os.open(f"/proc/{self.pid}/root", os.O_PATH)), self.env) if self.pid else None

    def look_at(self, plan: Plan) -> Views:
        nodes = [node for grant in plan.grants for node in others_nodes(grant)]
        found = self._inside(lambda host: {node.path: (*self._view(host, node),) for node in nodes})
        return {path: NodeView(*view) for path, view in found.items()}

    def _view(self, host: Host, node: Node) -> NodeView:
        if not (there := read_node(host, node.path, node.numbers, access=node.access)).fault:
            label = self.enforcer.denies(node.path, node.access, node.mapped) if self.enforcer else ""
            return there.view()._replace(on_nodev=host.is_nodev(node.path), denied_label=label)
        return there.view()

    def check(self, inventory: Inventory, policy: Policy) -> tuple[list[str], Plan]:
        """Returns the names of the devices that open, and the verdict on them and on those that only show."""
        # Loaded now, since nothing can be once the root is the container's.
        readers = [(family, family.reports().read_shown) for family in FAMILIES]
        in_job = bool(self.env.get("SLURM_JOB_ID"))

        def compare(host: Host) -> tuple[list[tuple[str, str, str]], list[tuple[Any, ...]]]:
            usable, mismatches = [], []
            for family, read in readers:
                shown = list(read(host))
                views = {each.node.path: self._view(host, each.node) for each in shown if each.node}
                opening, findings = judge_view(family, shown, views, in_job or bool(host.stat("/dev/kmsg")))
                usable += [(family.name, each.name, each.node.path) for each in opening if each.node]
                mismatches += [((*finding.check,), *finding[1:]) for finding in findings]
            return usable, mismatches

        usable, mismatches = self._inside(compare)
        env, spec = self.env, Spec(given=Given(frozenset(path for *_, path in usable)))
        if self.pid:
            is_mapped = process.id_map(self.pid, "uid") != IDENTITY
            is_unlimited = self._has(CAP_IPC_LOCK) and not is_mapped
            spec = spec._replace(
                memlock=None if is_unlimited else process.memlock_limit(self.pid),
                shared_memory=capacity(f"/proc/{self.pid}/root/dev/shm"),
                own_network=not process.shares_namespace(self.pid, "net"),
                pid=self.pid,
            )
            # It may be an enroot job, whose variables ask for less.
            env = stock_hooks.as_they_read(env) if is_mapped or in_job else env
        caller = Caller(CHECK, tuple(name for name, *_ in usable), origin=BY_VARIABLE)
        request = Request({**env, **dict.fromkeys(variables(), "")})
        self.target = Target(spec, caller)
        plan = run(inventory, request, policy, self.target, self)
        if parts := frozenset(() if self.is_other else _parts_that_open(plan)):
            self.target = Target(spec._replace(given=Given(spec.given.paths | parts)), caller)
            plan = run(inventory, request, policy, self.target, self)
        findings = [Finding(Check(*check), *rest)._replace(origin=BY_VARIABLE) for check, *rest in mismatches]
        return [name for _, name, _ in usable], plan.then(findings)

    def _has(self, capability: int) -> bool:
        return bool(int(process.status(self.pid)["CapEff"][0], 16) >> capability & 1)

    def _inside(self, work: Callable[[Host], T]) -> T:
        """Returns what `work` finds with the process's root, user and cgroup."""
        if not self.is_other:
            return work(self.host)
        pid, status = self.pid, process.status(self.pid)
        same_users = process.shares_namespace(pid, "user")
        uids, gids = (IDENTITY if same_users else process.id_map(pid, kind) for kind in ("uid", "gid"))
        uid, gid = to_inside(uids, int(status["Uid"][1])), to_inside(gids, int(status["Gid"][1]))
        user = User(uid, gid, None, self._has(CAP_DAC_OVERRIDE))

        def inside() -> T:
            root = os.open(f"/proc/{pid}/root", os.O_PATH)
            Cgroup(pid).join()
            if process.is_host_root():
                # Set from outside, where all of them have a number.
                os.setgroups([int(group) for group in status["Groups"]])
            process.enter(pid, "user")
            process.become(user, root)
            return work(Host())

        return run_in_child(inside, _TIME_LIMIT)


def _parts_that_open(plan: Plan) -> Iterator[str]:
    """Yields the nodes of each, such as a MIG instance. Only the whole device shows."""
    for device in (device for grant in plan.grants for device in grant.scan.devices if device.part_of):
        if not any(node.fault or node.denial for node in device.nodes):
            yield from (node.path for node in device.nodes)
