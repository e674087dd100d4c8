"""`check`."""

from argparse import Namespace

from devhook.callers.process import RunningProcess
from devhook.cli.options import open_leniently
from devhook.cli.printing import print_json, print_problems
from devhook.errors import DONE, REFUSED, WARN, BadInput, printable
from devhook.model.checks import POLICY


def run(options: Namespace) -> int:
    if options.pid is not None and options.host is not None:
        raise BadInput("--pid looks at a live container, and so does not go with --host")
    inventory, policy = open_leniently(options)
    usable, plan = RunningProcess(inventory.host, options.pid, options.host is None).check(inventory, policy)
    warnings = [each for each in plan.at_level(WARN) if each.subject != POLICY]
    if options.json:
        groups = {"problems": plan.problems, "warnings": warnings}
        print_json(
            {"usable": usable, **{name: [f.as_json() for f in group] for name, group in groups.items()}}
        )
        return REFUSED if plan.problems else DONE
    if plan.problems:
        print("What shows and what can be used do not match:")
        print_problems(plan.problems)
    else:
        print(
            printable(
                f"Every device that shows is usable: {' '.join(usable)}" if usable else "No device shows."
            )
        )
    for warning in warnings:
        print(printable(f"Warning: {warning.sentence()}"))
    return REFUSED if plan.problems else DONE
