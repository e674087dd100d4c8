"""`cdi`: Container Device Interface specs, each device with a hook that refuses once the spec is stale."""

import json
import os
import re
import sys
import time
from argparse import Namespace
from collections.abc import Iterable
from contextlib import suppress

from devhook import policy as policies
from devhook.cli.options import open_inventory
from devhook.cli.printing import print_json
from devhook.errors import DONE, REFUSE, REFUSED, BadInput, Finding, printable
from devhook.families import FAMILIES
from devhook.families.interface import Family
from devhook.inventory import Inventory
from devhook.linux.files import read_attribute, write_atomically
from devhook.model import Json
from devhook.model.checks import SET_UP
from devhook.model.device import Node
from devhook.model.target import Target
from devhook.oci.spec_entries import device_entry, hook_entry
from devhook.plan import make_plan
from devhook.plan.survey import Survey, survey_host
from devhook.policy import Policy
from devhook.request import Request

# The first version whose names may start with a digit, as BDFs and UUIDs do.
_CDI_VERSION = "0.5.0"
_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.:-]*[A-Za-z0-9])?")
# A device's events come in a burst, whose end is waited for, but not for ever.
_QUIET, _LONGEST_BURST = 0.3, 1


def run(options: Namespace) -> int:
    events = None
    if options.watch:
        from devhook.linux.events import Events

        # Listening starts first, so that nothing happens unseen between a scan and the wait.
        policy_directory = os.path.dirname(os.path.realpath(options.policy or policies.POLICY_PATH))
        directories = (family.node_directory or "/dev" for family in FAMILIES if family.cdi_variable)
        events = Events([policy_directory, f"{policy_directory}/policy.d", *directories])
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


def _refresh(options: Namespace) -> tuple[dict[str, Json], list[Finding]]:
    inventory, policy = open_inventory(options)
    families = [family for family in FAMILIES if family.cdi_variable]
    survey = survey_host(inventory, policy, only=[family.name for family in families])
    if survey.failures:
        raise BadInput(survey.failures[0].text)
    specs = {}
    problems: list[Finding] = []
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
) -> tuple[list[Json], list[Finding]]:
    whole: dict[str, list[Node]] = {}
    problems = []
    for verdict in survey.verdicts:
        device = verdict.device
        if verdict.grant.family != family.name or not verdict.in_service:
            continue
        # A check's result, such as a port's state, can change with no event. So that is left to the hook.
        faults = [finding for finding in verdict.grant.findings if finding.level == REFUSE]
        problems += faults
        if not _NAME.fullmatch(device.name):
            problems.append(SET_UP.finding(device.label, "CDI does not allow this name", "rename the device"))
        elif not faults:
            whole[device.name] = [node for _, node in verdict.grant.nodes.values()]
    entries = [_entry(name, nodes, f"{family.name}={name}") for name, nodes in whole.items()]
    members, request = list(whole), ",".join(whole)
    if family.takes_all:
        # The hook then checks what `all` means at the start, so a broken device refuses it.
        plan = make_plan(
            Request({family.cdi_variable: "all"}), inventory, policy, Target(any_user=True, by_cdi=True)
        )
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


def _report(options: Namespace, specs: dict[str, Json], problems: list[Finding]) -> None:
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
