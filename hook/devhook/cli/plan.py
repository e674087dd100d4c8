"""`plan`, and how a plan is printed."""

import os
import re
from argparse import Namespace

from devhook.cli.options import open_inventory
from devhook.cli.printing import identity, print_json, print_problems, print_table
from devhook.errors import DONE, REFUSED, BadInput, printable, shorten
from devhook.families import node_prefixes, variables
from devhook.inventory.details import with_image
from devhook.linux.rooted import Root
from devhook.model.target import Target
from devhook.model.users import User
from devhook.plan import make_plan
from devhook.plan.result import Plan
from devhook.policy import Policy
from devhook.request import Request, parse_env

_NAMESPACE = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")


def run(options: Namespace) -> int:
    for entry in options.variables:
        if "=" not in entry:
            raise BadInput(f"{shorten(entry)}: expected VAR=VALUE, such as {variables()[0]}=all")
    env = parse_env(options.variables)
    if env.keys().isdisjoint(variables()):
        raise BadInput(f"none of these variables requests a device; those that do: {', '.join(variables())}")
    if options.namespace is not None and not _NAMESPACE.fullmatch(options.namespace):
        raise BadInput(f"--namespace {shorten(options.namespace)!r}: not the name of a Kubernetes namespace")
    target = Target(user=None if options.user is None else _user(options.user), namespace=options.namespace)
    root = None if options.rootfs is None else Root(os.open(options.rootfs, os.O_PATH | os.O_DIRECTORY))
    return show_plan(Request(env), target, options, root)


def _user(text: str) -> User:
    if not (ids := re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", text)):
        raise BadInput(f"--user {shorten(text)}: expected UID or UID:GID, as numbers")
    return User(int(ids[1]), int(ids[2] or ids[1]), overrides_modes=int(ids[1]) == 0)


def show_plan(request: Request, target: Target, options: Namespace, root: Root | None = None) -> int:
    plan = Plan(request, Policy({}))
    if request or target.holds_under(node_prefixes()):
        inventory, policy = open_inventory(options)
        plan = make_plan(request, inventory, policy, target)
        if root:
            plan = Plan(request, policy, [with_image(grant, root, request.env) for grant in plan.grants])
    if options.json:
        print_json(_as_json(plan))
    else:
        _print(plan)
    return REFUSED if plan.problems else DONE


def _as_json(plan: Plan) -> object:
    # A refused container gets nothing, so no reader can mistake a part for the whole.
    given = Plan(plan.request, plan.policy) if plan.problems else plan
    return {
        "devices": list(map(identity, given.devices)),
        "nodes": [node.as_json() for node in given.nodes.values()],
        "files": [{"source": file.source, "names": file.names} for file in given.files],
        "hidden": [name for grant in given.grants for name in grant.hidden],
        "covers": list(given.covers),
        "verified": [audit.device.name for audit in given.audits],
        "warnings": plan.warnings + plan.notes,
        "problems": [problem.as_json() for problem in plan.problems],
        "findings": [{**finding.as_json(), "level": finding.level} for finding in plan.findings],
    }


def _print(plan: Plan) -> None:
    if plan.problems:
        print(f"Refused: {printable(plan.refusal().summary)}")
        print_problems(plan.problems)
    else:
        _print_grant(plan)
    for label, lines in (("Warning", plan.warnings), ("Note", plan.notes)):
        for line in lines:
            print(printable(f"{label}: {line}"))


def _print_grant(plan: Plan) -> None:
    if plan.nodes:
        nodes = (pair for grant in plan.grants for pair in grant.nodes.values())
        rows = ((subject, node.path, node.numbers, f"{node.mode:04o}") for subject, node in nodes)
        print_table(["DEVICE", "NODE", "NUMBERS", "MODE"], rows)
    else:
        print("No nodes are added." if plan.request else "Nothing is requested.")
    if plan.files:
        print()
        print_table(["DRIVER FILE", "AS"], ((file.source, " ".join(file.names)) for file in plan.files))
    if hidden := [name for grant in plan.grants for name in grant.hidden]:
        print(printable(f"Hidden in sysfs: {' '.join(hidden)}"))
    if plan.audits:
        print(printable(f"Only verified, where held: {' '.join(audit.device.name for audit in plan.audits)}"))
