"""`plan`, and how a plan is printed."""

import re
from argparse import Namespace
from contextlib import ExitStack

from devhook import flow
from devhook.callers.oci_target import caller_in
from devhook.cli.options import open_inventory
from devhook.cli.printing import identity, print_json, print_problems, print_table
from devhook.container.preview import Preview
from devhook.errors import DONE, NOTE, REFUSED, WARN, BadInput, printable, shorten
from devhook.families import variables
from devhook.linux.image import image_at
from devhook.model.grant import Edits
from devhook.model.spec import Spec
from devhook.model.users import User
from devhook.plan.result import Plan
from devhook.plan.target import Target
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
    target = Target(
        Spec(user=None if options.user is None else _user(options.user)), caller_in(options.namespace)
    )
    inventory, policy = open_inventory(options)
    with ExitStack() as mounted:
        image = None
        if options.rootfs is not None:
            from devhook.linux.packed_image import as_directory

            image = image_at(mounted.enter_context(as_directory(options.rootfs)), env)
        return show_plan(flow.run(inventory, Request(env), policy, target, Preview(None, image)), options)


def _user(text: str) -> User:
    if not (ids := re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", text)):
        raise BadInput(f"--user {shorten(text)}: expected UID or UID:GID, as numbers")
    return User(int(ids[1]), int(ids[2] or ids[1]), overrides_modes=int(ids[1]) == 0)


def show_plan(plan: Plan, options: Namespace) -> int:
    if options.json:
        print_json(_as_json(plan))
    else:
        _print(plan)
    return REFUSED if plan.problems else DONE


def _as_json(plan: Plan) -> object:
    # A refused container gets nothing, so no reader can mistake a part for the whole.
    edits, grants = (Edits(), []) if plan.problems else (plan.edits, plan.grants)
    stances = ((grant.family, grant.terms.stance) for grant in plan.grants)
    return {
        "devices": [identity(device) for grant in grants for device in grant.chosen],
        "nodes": [node.as_json() for node in ({} if plan.problems else plan.nodes).values()],
        "files": [{"source": file.source, "names": file.names} for file in edits.files],
        "hidden": edits.hidden,
        "covers": list(edits.covers),
        "verified": [audit.device.name for grant in grants for audit in grant.audits],
        "warnings": [each.sentence() for level in (WARN, NOTE) for each in plan.at_level(level)],
        "problems": [problem.as_json() for problem in plan.problems],
        "findings": [{**finding.as_json(), "level": finding.level} for finding in plan.findings],
        "givers": [
            {"family": name, "giver": stance.giver, "reason": stance.reason} for name, stance in stances
        ],
    }


def _print(plan: Plan) -> None:
    if plan.problems:
        print(f"Refused: {printable(plan.refusal().summary)}")
        print_problems(plan.problems)
    else:
        _print_grant(plan)
    for label, level in (("Warning", WARN), ("Note", NOTE)):
        for problem in plan.at_level(level):
            print(printable(f"{label}: {problem.sentence()}"))


def _print_grant(plan: Plan) -> None:
    edits = plan.edits
    if edits.nodes:
        rows = ((subject, node.path, node.numbers, f"{node.mode:04o}") for subject, node in edits.nodes)
        print_table(["DEVICE", "NODE", "NUMBERS", "MODE"], rows)
    else:
        is_asked = plan.request or any(grant.terms.selections for grant in plan.grants)
        print("No nodes are added." if is_asked else "Nothing is requested.")
    if edits.files:
        print()
        print_table(["DRIVER FILE", "AS"], ((file.source, " ".join(file.names)) for file in edits.files))
    if edits.hidden:
        print(printable(f"Hidden in sysfs: {' '.join(edits.hidden)}"))
    if audited := [audit.device.name for grant in plan.grants for audit in grant.audits]:
        print(printable(f"Only verified, where held: {' '.join(audited)}"))
