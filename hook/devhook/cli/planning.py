"""`plan`, and how a plan is printed."""

import re
from argparse import Namespace

from devhook.cli.common import open_inventory, print_json, print_problems, print_table
from devhook.cli.listing import identity
from devhook.errors import DONE, REFUSED, BadInput, printable, shorten
from devhook.linux.process import Credentials
from devhook.plan import make_plan
from devhook.plan.model import Plan
from devhook.plan.target import Target, User
from devhook.request import VARIABLES, Request, parse_env


def run_plan(options: Namespace) -> int:
    for entry in options.variables:
        if "=" not in entry:
            raise BadInput(f"{shorten(entry)}: expected VAR=VALUE, such as MELLANOX_VISIBLE_DEVICES=all")
    env = parse_env(options.variables)
    if env.keys().isdisjoint(VARIABLES):
        raise BadInput(f"none of these variables requests a device; those that do: {', '.join(VARIABLES)}")
    target = Target()
    if options.user is not None:
        if not (ids := re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", options.user)):
            raise BadInput(f"--user {shorten(options.user)}: expected UID or UID:GID, as numbers")
        target.user = User(Credentials(int(ids[1]), int(ids[2] or ids[1]), [], int(ids[1]) == 0))
    return show_plan(Request(env), target, options)


def show_plan(request: Request, target: Target, options: Namespace) -> int:
    plan = Plan(request)
    if request:
        inventory, policy = open_inventory(options)
        plan = make_plan(request, inventory, policy, target)
    if options.json:
        print_json(_as_json(plan))
    else:
        _print(plan)
    return REFUSED if plan.problems else DONE


def _as_json(plan: Plan) -> object:
    # A refused container gets nothing, so no reader can mistake a part for the whole.
    given = Plan(plan.request) if plan.problems else plan
    return {
        "devices": list(map(identity, given.devices)),
        "nodes": [node.as_json() for node in given.nodes.values()],
        "files": [{"source": file.source, "names": file.names} for file in given.files],
        "hidden": given.hidden,
        "covers": list(given.covers),
        "verified": [audit.device.name for audit in given.audits],
        "warnings": plan.warnings + plan.notes,
        "problems": [problem.as_json() for problem in plan.problems],
    }


def _print(plan: Plan) -> None:
    if plan.problems:
        print(f"Refused: {printable(plan.refusal(plan.problems).summary)}")
        print_problems(plan.problems)
    else:
        if plan.nodes:
            rows = ((plan.subjects[n.path], n.path, n.numbers, f"{n.mode:04o}") for n in plan.nodes.values())
            print_table(["DEVICE", "NODE", "NUMBERS", "MODE"], rows)
        else:
            print("No nodes are added." if plan.request else "Nothing is requested.")
        if plan.files:
            print()
            print_table(["DRIVER FILE", "AS"], ((file.source, " ".join(file.names)) for file in plan.files))
        if plan.hidden:
            print(printable(f"Hidden in sysfs: {' '.join(plan.hidden)}"))
        if plan.audits:
            print(
                printable(
                    f"Only verified, where held: {' '.join(audit.device.name for audit in plan.audits)}"
                )
            )
    for label, lines in (("Warning", plan.warnings), ("Note", plan.notes)):
        for line in lines:
            print(printable(f"{label}: {line}"))
