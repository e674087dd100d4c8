"""`check`."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterable

from devhook.checks import run_checks, with_levels
from devhook.checks.views import judge_view
from devhook.cli.options import open_leniently
from devhook.cli.printing import print_json, print_problems
from devhook.errors import DONE, REFUSE, REFUSED, WARN, BadInput, Finding, printable
from devhook.families import FAMILIES, variables
from devhook.families.reports import Shown, reports_of
from devhook.host import Host
from devhook.inventory import Inventory
from devhook.inventory.details import with_image
from devhook.linux import process, selinux
from devhook.linux.cgroup import Cgroup
from devhook.linux.child import run_in_child
from devhook.linux.files import read_attribute
from devhook.linux.rooted import Root
from devhook.linux.syscalls import CAP_DAC_OVERRIDE, CAP_IPC_LOCK
from devhook.model.device import Node, Sight
from devhook.model.target import Given, Target
from devhook.model.users import IDENTITY, User, to_inside
from devhook.plan import make_plan
from devhook.policy import Policy
from devhook.request import Request, parse_env

_TIME_LIMIT = 20
# The path of each device that opens, by its name, and the mismatches.
Comparison = tuple[dict[str, str], list[Finding]]


def run(options: Namespace) -> int:
    if options.pid is not None and options.host is not None:
        raise BadInput("--pid looks at a live container, and so does not go with --host")
    inventory, policy = open_leniently(options)
    # Loaded now, since nothing can be once the root is the container's.
    readers = [reports_of(family).read_shown for family in FAMILIES]
    if options.pid is None:
        usable, problems = _compare(inventory.host, readers, None)
    else:
        usable, problems = _compare_as(options.pid, readers)
    pid = None if options.host is not None else options.pid or os.getpid()
    findings = _usability(inventory, policy or Policy({}), usable, pid) if usable else []
    problems += [finding for finding in findings if finding.level == REFUSE]
    _print(options, list(usable), problems, [f for f in findings if f.level == WARN])
    return REFUSED if problems else DONE


def _compare(
    host: Host, readers: list[Callable[[Host], Iterable[Shown]] | None], policy: selinux.Policy | None
) -> Comparison:
    def sight(node: Node) -> Sight:
        if node.fault:
            return node.sight()
        label = policy.denies(node.path, node.access, node.mapped) if policy else ""
        return node.sight()._replace(on_nodev=host.is_nodev(node.path), denied_label=label)

    usable: dict[str, str] = {}
    problems: list[Finding] = []
    for family, read in zip(FAMILIES, readers, strict=True):
        shown = list(read(host)) if read else []
        sights = {node.path: sight(node) for each in shown for node in (each.node, *each.companions) if node}
        opening, findings = judge_view(family, shown, sights, whole_dev=bool(host.stat("/dev/kmsg")))
        usable |= {each.name: each.node.path for each in opening if each.node}
        problems += findings
    return usable, problems


def _compare_as(pid: int, readers: list[Callable[[Host], Iterable[Shown]] | None]) -> Comparison:
    status = process.status(pid)
    if not process.start_time(pid):
        raise BadInput(f"--pid {pid}: no such process")
    same_users = process.shares_namespace(pid, "user")
    uids, gids = (IDENTITY if same_users else process.id_map(pid, kind) for kind in ("uid", "gid"))
    uid, gid = to_inside(uids, int(status["Uid"][1])), to_inside(gids, int(status["Gid"][1]))
    user = User(uid, gid, None, _has_capability(pid, CAP_DAC_OVERRIDE))
    policy = selinux.policy_for(selinux.process_label(pid))

    def inside() -> tuple[dict[str, str], list[tuple[str, ...]]]:
        root = os.open(f"/proc/{pid}/root", os.O_PATH)
        Cgroup(pid).join()
        if process.is_host_root():
            # Set from outside, where all of them have a number.
            os.setgroups([int(group) for group in status["Groups"]])
        process.enter(pid, "user")
        process.become(user, root)
        usable, problems = _compare(Host(), readers, policy)
        return usable, [(*problem,) for problem in problems]

    usable, problems = run_in_child(inside, _TIME_LIMIT)
    return usable, [Finding(*fields) for fields in problems]


def _has_capability(pid: int, capability: int) -> bool:
    return bool(int(process.status(pid)["CapEff"][0], 16) >> capability & 1)


def _usability(
    inventory: Inventory, policy: Policy, usable: dict[str, str], pid: int | None
) -> list[Finding]:
    """The checks that the hook runs on a container which holds these devices."""
    target = Target(any_user=True, given=Given(frozenset(usable.values())))
    env: dict[str, str] = {}
    if pid:
        env = parse_env(read_attribute(f"/proc/{pid}/environ").split("\0"))
        unlimited = _has_capability(pid, CAP_IPC_LOCK) and process.id_map(pid, "uid") == IDENTITY
        target = target._replace(memlock=None if unlimited else process.memlock_limit(pid))
    grants = make_plan(Request(env | dict.fromkeys(variables(), "")), inventory, policy, target).grants
    if pid:
        root = Root(os.open(f"/proc/{pid}/root", os.O_PATH))
        grants = tuple(with_image(grant, root, env) for grant in grants)
    return with_levels((finding for grant in grants for finding in run_checks(grant)), policy, unasked=True)


def _print(options: Namespace, usable: list[str], problems: list[Finding], warnings: list[Finding]) -> None:
    if options.json:
        groups = {"problems": problems, "warnings": warnings}
        print_json(
            {"usable": usable, **{name: [f.as_json() for f in group] for name, group in groups.items()}}
        )
        return
    if problems:
        print("What shows and what can be used do not match:")
        print_problems(problems)
    else:
        print(
            printable(
                f"Every device that shows is usable: {' '.join(usable)}" if usable else "No device shows."
            )
        )
    for warning in warnings:
        print(printable(f"Warning: {warning.sentence()}"))
