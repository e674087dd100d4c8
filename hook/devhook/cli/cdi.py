"""`cdi`: Container Device Interface specs, each device with a hook that refuses once the spec is stale."""

from __future__ import annotations

import json
import os
import re
import sys
import time
from argparse import Namespace
from contextlib import suppress
from typing import TYPE_CHECKING

from devhook.apply.spec import device_entry, hook_entry
from devhook.cli.common import open_inventory, print_json
from devhook.entry.prestart import cdi_request
from devhook.errors import DONE, REFUSED, BadInput, Problem, printable
from devhook.files import read_attribute, write_atomically
from devhook.inventory import Inventory
from devhook.inventory.model import Device, Node
from devhook.plan import make_plan
from devhook.plan.target import Target
from devhook.policy import Policy
from devhook.settle import device_events

if TYPE_CHECKING:
    from devhook.schemas import Json

# The first version whose names may start with a digit, as BDFs and UUIDs do.
_CDI_VERSION = "0.5.0"
_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.:-]*[A-Za-z0-9])?")
_SUBSYSTEMS = ("infiniband", "infiniband_verbs", "infiniband_mad", "misc", "vfio", "vfio-dev", "mdev", "pci")
# No event tells of a changed policy, or of a node's new mode.
_RESCAN = 30
# A device's events come in a burst, whose end is waited for, but not for ever.
_QUIET, _LONGEST_BURST = 0.3, 1


def run(options: Namespace) -> int:
    # Listening starts first, so that nothing happens unseen between a scan and the wait.
    wait = device_events(*_SUBSYSTEMS) if options.watch else None
    specs, problems = _refresh(options)
    _report(options, specs, problems)
    while wait:
        if wait(_RESCAN):
            deadline = time.monotonic() + _LONGEST_BURST
            while time.monotonic() < deadline and wait(_QUIET):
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
    specs = {}
    problems: list[Problem] = []
    families: dict[str, list[Device]] = {"rdma": [*inventory.adapters()], "vfio": [*inventory.vfio()]}
    os.makedirs(options.output, exist_ok=True)
    for family, devices in families.items():
        path = os.path.join(options.output, f"devhook.io-{family}.json")
        entries = _entries(family, devices, inventory, policy, problems)
        if not entries:
            # A spec with no devices is invalid, and engines complain of it at every start.
            with suppress(FileNotFoundError):
                os.unlink(path)
            continue
        specs[path] = {"cdiVersion": _CDI_VERSION, "kind": f"devhook.io/{family}", "devices": entries}
        text = json.dumps(specs[path], indent=2)
        if read_attribute(path) != text:
            write_atomically(path, text + "\n", durable=True)
    return specs, list({(problem.subject, problem.text): problem for problem in problems}.values())


def _entries(
    family: str, devices: list[Device], inventory: Inventory, policy: Policy, problems: list[Problem]
) -> list[Json]:
    target = Target()
    target.by_cdi = True
    whole: dict[str, dict[str, Node]] = {}
    for device in devices:
        if device.foreign or policy.denies(device) or not policy.hands_out(device.kind):
            continue
        plan = make_plan(cdi_request(f"{family}={device.name}"), inventory, policy, target)
        if not _NAME.fullmatch(device.name):
            plan.problems.append(
                Problem(device.label, "CDI does not allow this name", "rdma dev set OLD name NEW")
            )
        problems += plan.problems
        if not plan.problems:
            whole[device.name] = plan.nodes
    if family == "rdma":
        problems += make_plan(cdi_request("rdma=all"), inventory, policy, target).problems
    entries = [_entry(name, nodes, f"{family}={name}") for name, nodes in whole.items()]
    if whole:
        everything = {path: node for nodes in whole.values() for path, node in nodes.items()}
        # For RDMA the hook checks what `all` means at the start, so a broken adapter refuses it.
        entries.append(
            _entry("all", everything, "rdma=all" if family == "rdma" else f"vfio={','.join(whole)}")
        )
    return entries


def _entry(name: str, nodes: dict[str, Node], request: str) -> Json:
    edits = {
        "deviceNodes": [{**device_entry(node), "permissions": "rw"} for node in nodes.values()],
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
