"""Apptainer, which calls no hook. A script in front of it asks here how it is to be called.

The flow runs twice. The first run, on the host, refuses what it can, and has Apptainer mount the nodes. A
process that is left behind then runs it on the finished container, where it hides, verifies and tests.
"""

import os
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING

from devhook.apptainer.command import DRIVER_FAMILY, DRIVER_OPTION, DRIVER_VARIABLE, Command
from devhook.apptainer.meeting import LONGEST_TEST, Meeting, has_room
from devhook.callers.attempt import NOT_PACKAGED, Attempt
from devhook.checks.inside import Views, others_nodes
from devhook.container.access import Access
from devhook.container.base import Container
from devhook.container.built_access import BuiltAccess
from devhook.container.inspection import look_at
from devhook.errors import DONE
from devhook.families import FAMILIES, variables
from devhook.flow import is_of_concern, run
from devhook.host import Host
from devhook.inventory import Inventory
from devhook.linux import process
from devhook.linux.child import leave_caller
from devhook.linux.files import capacity
from devhook.model.caller import BY_VOLUME, Advice, Caller
from devhook.model.spec import Given, Spec
from devhook.plan.result import Plan
from devhook.plan.target import Target
from devhook.policy import usable_policy
from devhook.probe import relayed_results
from devhook.request import STRICT_VARIABLE, TEST_VARIABLE, Request

if TYPE_CHECKING:
    from devhook.plan.testing import Test

_CALLER = Caller(
    origin=BY_VOLUME,
    is_unprivileged=True,
    advice=Advice(
        regrant="correct --bind, --mount or --no-mount; with --contain, give its variable a value with no $",
        nodev="take it out of --bind, or the site's `bind path`, which Apptainer mounts nodev",
        request="have the admin make it, and leave out --no-mount dev",
        volume="add --userns, and leave out --writable, so that devhook can hide it",
        group="have the admin add you to the group that owns it",
        memlock="ulimit -l unlimited, which the admin may have to allow in /etc/security/limits.conf",
        shared_memory="mount -o remount,size={size}g /dev/shm, as root on the host",
        network="leave out --net",
    ),
)
_NO_WAY_IN = (
    "Apptainer lets devhook add nothing to this container",
    "leave out --writable, or run `devhook test`",
)


class _OnTheHost(Container):
    """A container that is yet to be built. Apptainer binds the host's own nodes, so those are looked at."""

    def __init__(self, has_job: bool) -> None:
        super().__init__(waits=True)
        self.has_job = has_job

    def look_at(self, plan: Plan) -> Views:
        nodes = [*(node for grant in plan.grants for node in others_nodes(grant)), *plan.nodes.values()]
        return look_at(Access("", 0, "/"), nodes, as_user=True)


def launch(launcher: int, program: str, words: list[str]) -> int:
    """Prints the words with which process `launcher` is to become Apptainer, quoted for a shell."""
    launch = _Launch(launcher, Command(program, words, dict(os.environ)))
    if launch.command.image and (status := launch.new_attempt().run(launch.before)):
        return status
    with open(1, "wb", closefd=False) as output:
        output.write(os.fsencode(shlex.join(launch.command.with_options(launch.options))))
    return DONE


class _Launch:
    def __init__(self, launcher: int, command: Command) -> None:
        self.launcher, self.command = launcher, command
        self.options: list[str] = []
        self.has_gpus = False
        # The paths in the container at which those options mount something.
        self.mounted: set[str] = set()

    @cached_property
    def can_meet(self) -> bool:
        return self.command.takes_mounts and has_room()

    def new_attempt(self) -> Attempt:
        attempt = Attempt()
        attempt.name = os.path.basename(self.command.image.rstrip("/")) or self.command.image
        attempt.join_job(self.command.env)
        return attempt

    def before(self, attempt: Attempt) -> None:
        command, policy = self.command, usable_policy()
        # What a shell has yet to evaluate is known only inside.
        plain = {name: "" if set(value) & set("$`") else value for name, value in command.passed.items()}
        job_env = {} if command.has("cleanenv", "containall", "compat") else command.env
        request, target = self._stage(attempt, {**job_env, **plain}, plain, Spec(given=command.given()))
        if not (is_of_concern(request, target) or any(map(plain.__contains__, variables()))):
            return
        target = target.told(can_hide=self.can_meet)
        plan = self._plan(request, target)
        tests = request.tests or policy.test_at_start
        if tests and not (plan.problems or self.can_meet):
            from devhook.plan.testing import prepare_test

            plan = prepare_test(plan, Inventory(Host()), target, lambda: None).impossible(*_NO_WAY_IN)
        if plan.problems or not self.can_meet:
            attempt.tell = _tell if policy.show_warnings else None
            attempt.conclude(plan)
        self.has_gpus = any(grant.family == DRIVER_FAMILY and grant.held for grant in plan.grants)
        if self.has_gpus or plain.get(DRIVER_VARIABLE) != command.passed.get(DRIVER_VARIABLE):
            self.options.append(DRIVER_OPTION)
        if not (given := target.spec.given).whole_dev:
            # --nv brings its own.
            others = (grant for grant in plan.grants if grant.family != DRIVER_FAMILY)
            self._mount({n.path: n.path for g in others for _, n in g.edits.nodes if not given.presents(n)})
        if self.can_meet:
            self._leave_helper(tests)

    def _stage(
        self, attempt: Attempt, job_env: Mapping[str, str], passed: Mapping[str, str], spec: Spec
    ) -> tuple[Request, Target]:
        """Only the command asks for devices. An image's variables have never done so under Apptainer."""
        own, env = (*variables(), TEST_VARIABLE, STRICT_VARIABLE), {**self.command.env, **passed}
        asked = {name: env[name] for name in own if name in env}
        implied, by_apptainer = self.command.gpus_by_option(asked)
        settings = {name: value for name, value in job_env.items() if name not in own}
        attempt.request = request = Request({**settings, **asked, **implied})
        spec = spec._replace(memlock=None if process.is_host_root() else process.memlock_limit("self"))
        target = Target(spec, _CALLER._replace(stock_hooks=by_apptainer))
        attempt.target = attempt.in_job(target, is_shared=self.command.has("sharens"))
        return request, attempt.target

    def _plan(self, request: Request, target: Target) -> Plan:
        container = _OnTheHost(has_job=not self.can_meet)
        plan = run(Inventory(Host()), request, usable_policy(), target, container)
        # Inside, nothing has the privilege to make these, and Apptainer does not.
        audited = (node for grant in plan.grants for node in others_nodes(grant))
        if to_make := [node for node in audited if node.absent and node.made_by]:
            container.awaits(to_make)
            return run(Inventory(Host()), request, usable_policy(), target.told(has_waited=True), container)
        return plan

    def _mount(self, sources: Mapping[str, str]) -> None:
        self.mounted.update(sources)
        for place, source in sources.items():
            self.options += ["--mount", f'type=bind,"source={source}",destination={place}']

    def _leave_helper(self, tests: bool) -> None:
        files = {}
        if tests and getattr(sys, "frozen", False):
            from devhook.container.stage import sources

            files = sources()
        meeting = Meeting(self.launcher, files)
        if not os.fork():
            try:
                self.mounted.update(meeting.mounts)
                self._help(meeting)
            finally:
                os._exit(0)
        self._mount(meeting.mounts)

    def _help(self, meeting: Meeting) -> None:
        leave_caller(keeping=(2,))
        users_mounts = None
        try:
            if (said := meeting.hear()) and not self.new_attempt().run(partial(self._inside, meeting, said)):
                listed = meeting.variables.get("APPTAINER_BIND", "").split(",")
                users_mounts = ",".join(path for path in listed if path not in self.mounted)
        finally:
            meeting.end(users_mounts)

    def _inside(self, meeting: Meeting, said: str, attempt: Attempt) -> None:
        env = meeting.variables
        passed = {name: env.get(name, "") for name in self.command.passed}
        request, target = self._stage(attempt, env, passed, Spec(given=self.command.given()))
        leader = pid = next(processes := meeting.processes(said), 0)
        while pid and not process.may_inspect(pid):
            pid = next(processes, 0)
        if not pid:
            # A setuid start, of an image with no shell.
            attempt.tell = _tell if usable_policy().show_warnings else None
            target = target.told(can_hide=False)
            plan = run(Inventory(Host()), request, usable_policy(), target, _OnTheHost(has_job=True))
            return attempt.conclude(plan)
        access = _Access(attempt.name, pid)
        access.leader, access.env, access.cwd = leader, env, env.get("PWD", "/")
        # To bind a family's directory is how users undo --contain, and no wish for each of its nodes.
        undone = self.command.bound_nodes.intersection(family.node_directory for family in FAMILIES)
        paths = (p for p in access.nodes_in_own_dev() - self.mounted if os.path.dirname(p) not in undone)
        spec = target.spec._replace(
            given=Given(frozenset(paths), whole_dev=bool(undone) or not access.own_dev),
            shared_memory=capacity(f"{access.rootfs}/dev/shm"),
            own_network=not process.shares_namespace(pid, "net"),
            pid=pid,
        )
        lacks = self.command.lacking_driver(access.open_root()) if self.has_gpus else ()
        target = target._replace(spec=spec).told(can_hide=access.can_mount, findings=(*lacks,))
        attempt.start(request, target, access, lambda test: _tested(attempt, test, access, meeting))


class _Access(BuiltAccess):
    def tell(self, text: str) -> bool:
        return _tell(text)


def _tell(text: str) -> bool:
    """Apptainer prints its own warnings there, wherever that leads."""
    with suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="replace"))
    return True


def _tested(attempt: Attempt, test: "Test", access: Access, meeting: Meeting) -> Plan:
    if not getattr(sys, "frozen", False):
        return test.impossible(*NOT_PACKAGED)
    if not test.trials:
        return test.judged([])
    order = test.order(access.env, access.cwd)
    report = meeting.run_test(order._replace(seconds=min(order.seconds, LONGEST_TEST)), access.leader)
    return attempt.tested(test, relayed_results(report, len(test.trials)))
