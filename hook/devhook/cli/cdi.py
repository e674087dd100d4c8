"""`cdi`: Container Device Interface specs, each device with a hook that refuses once the spec is stale."""

import json
import os
import re
import sys
import time
from argparse import Namespace
from collections.abc import Iterable
from contextlib import suppress

from devhook import flow
from devhook import policy as policies
from devhook.cli.options import open_inventory
from devhook.cli.printing import print_json
from devhook.container.base import Container
from devhook.errors import DONE, REFUSE, REFUSED, BadInput, Problem, printable
from devhook.families import all_checks, with_cdi_specs
from devhook.families.interface import Family
from devhook.inventory import Inventory
from devhook.linux.files import read_attribute, write_atomically
from devhook.model import Json
from devhook.model.caller import Caller
from devhook.model.checks import SET_UP
from devhook.model.device import Node
from devhook.model.grant import GUEST_DEVICE
from devhook.model.spec import Spec
from devhook.oci.spec_entries import device_entry, hook_entry
from devhook.plan.target import Target
from devhook.policy import Policy
from devhook.request import Request
from devhook.survey import Survey

# The first version whose names may start with a digit, as BDFs and UUIDs do.
_CDI_VERSION = "0.5.0"
_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.:-]*[A-Za-z0-9])?")
# A device's events come in a burst, whose end is waited for, but not for ever.
_QUIET, _LONGEST_BURST = 0.3, 1


def run(options: Namespace) -> int:
    events = None
    if options.watch:
        from devhook.linux.events import Watcher

        # Listening starts first, so that nothing happens unseen between a scan and the wait.
        policy_directory = os.path.dirname(os.path.realpath(options.policy or policies.POLICY_PATH))
        directories = (family.node_directory or "/dev" for family in with_cdi_specs())
        events = Watcher([policy_directory, f"{policy_directory}/policy.d", *directories])
    specs, problems = _refresh(options)
    _report(options, specs, problems)
    while events and events.wait():
        deadline = time.monotonic() + _LONGEST_BURST
        while time.monotonic() < deadline and events.wait(_QUIET):
            pass
        try:
            fresh, problems = _refresh(options)
        except (BadInput, OSError) as error:
            print(printable(f"devhook: the specs are left as they were: {error}"), file=sys.stderr)
            continue
        if fresh != specs:
            _report(options, specs := fresh, problems)
    return REFUSED if problems else DONE


def _refresh(options: Namespace) -> tuple[dict[str, Json], list[Problem]]:
    inventory, policy = open_inventory(options)
    families = with_cdi_specs()
    survey = Survey(inventory, policy, families=tuple(family.name for family in families))
    if survey.failures:
        raise BadInput(survey.failures[0].text)
    specs = {}
    problems: list[Problem] = []
    os.makedirs(options.output, exist_ok=True)
    for family in families:
        path = os.path.join(options.output, f"devhook.io-{family.name}.json")
        entries, findings = _entries(family, survey, inventory, policy)
        problems += findings
        if not entries:
            # A spec with no devices is invalid, and engines complain of it at every start.
            with suppress(FileNotFoundError):
                os.unlink(path)
            continue
        specs[path] = {"cdiVersion": _CDI_VERSION, "kind": f"devhook.io/{family.name}", "devices": entries}
        text = json.dumps(specs[path], indent=2)
        if read_attribute(path) != text:
            write_atomically(path, text + "\n", durable=True)
    return specs, list({(problem.subject, problem.text): problem for problem in problems}.values())


def _entries(
    family: Family, survey: Survey, inventory: Inventory, policy: Policy
) -> tuple[list[Json], list[Problem]]:
    whole: dict[str, list[Node]] = {}
    problems = []
    # Such a check's result, as a port's state, can change with no event. So it is left to the hook.
    for_the_hook = {check.id for check in all_checks() if check.adjustable}
    for judged in (
        each for each in survey.devices if each.seen.grant.family == family.name and each.in_service
    ):
        device = judged.device
        faults = [each for each in judged.problems if each.level == REFUSE and each.check not in for_the_hook]
        if not _NAME.fullmatch(device.name):
            faults += survey.judge(
                [device.finding(SET_UP, "CDI does not allow this name", "rename the device")]
            )
        if not faults:
            whole[device.name] = [node for _, node in judged.seen.grant.edits.nodes]
        problems += faults
    entries = [_entry(name, nodes, f"{family.name}={name}") for name, nodes in whole.items()]
    members, request = list(whole), ",".join(whole)
    if family.role != GUEST_DEVICE:
        # The hook then checks what `all` means at the start, so a broken device refuses it.
        target = Target(Spec(any_user=True), Caller(by_cdi=True, can_hide=False))
        plan = flow.run(inventory, Request({family.variables[-1]: "all"}), policy, target, Container())
        members, request = [device.name for device in plan.devices if device.name in whole], "all"
        problems += plan.problems
    if members:
        everything = {node.path: node for name in members for node in whole[name]}
        entries.append(_entry("all", everything.values(), f"{family.name}={request}"))
    return entries, problems


def _entry(name: str, nodes: Iterable[Node], request: str) -> Json:
    edits = {
        "deviceNodes": [{**device_entry(node), "permissions": "rw"} for node in nodes],
        "hooks": [{"hookName": "createRuntime", **hook_entry("--cdi", request)}],
    }
    return {"name": name, "containerEdits": edits}


def _report(options: Namespace, specs: dict[str, Json], problems: list[Problem]) -> None:
    names = {
        path: [f"{spec['kind']}={entry['name']}" for entry in spec["devices"]] for path, spec in specs.items()
    }
    if options.json:
        print_json({"specs": names, "problems": [problem.as_json() for problem in problems]})
    else:
        print(
            *(
                [f"{path}: {len(devices) - 1} devices, and all" for path, devices in names.items()]
                or ["no devices"]
            ),
            sep="\n",
        )
        if problems:
            print(
                "Left out, or a reason to refuse `all`:",
                *(line for problem in problems for line in problem.lines()),
                sep="\n",
                file=sys.stderr,
            )
    sys.stdout.flush()
