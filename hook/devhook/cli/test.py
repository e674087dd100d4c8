"""`test`."""

from argparse import Namespace

from devhook.callers.process import RunningProcess
from devhook.cli.options import open_leniently
from devhook.cli.printing import paint, print_json
from devhook.errors import DONE, REFUSED, Problem, printable
from devhook.job.trials import Item, any_gpu
from devhook.linux.child import callers_environment
from devhook.model import Json
from devhook.plan.testing import Test, prepare_test
from devhook.probe import FAILED, PASSED, UNTRIED, Order, Result
from devhook.probe.launch import run_order

INCOMPLETE = 3
_COLOURS = {PASSED: "ok", FAILED: "error", UNTRIED: "warning"}


def run(options: Namespace) -> int:
    inventory, policy = open_leniently(options)
    this = RunningProcess(inventory.host, None, is_live=True)
    this.has_job = False  # Its libraries will speak for themselves.
    _, plan = this.check(inventory, policy)
    test = prepare_test(plan, inventory, this.target, this.open_image)
    if is_a_guess := not test.items:
        test = Test(plan, test.job, [any_gpu()])
    outcomes = test.outcomes(
        run_order(Order(test.trials, callers_environment(), options.timeout or policy.test_seconds))
    )
    if is_a_guess and "initialise" not in outcomes[-1][1].steps:
        del outcomes[-1]
    rows = [*map(_unusable, plan.problems), *(_row(test, *each) for each in outcomes)]
    found = {row["outcome"] for row in rows[: len(plan.problems)]}
    found |= {result.outcome for item, result in outcomes if item.matters or result.outcome == FAILED}
    outcome = FAILED if FAILED in found else PASSED if found == {PASSED} else UNTRIED
    if options.json:
        print_json({"outcome": outcome, "devices": rows})
    else:
        print("\n".join(map(_line, rows)) or "No device shows, so nothing was tested.")
    return {PASSED: DONE, FAILED: REFUSED, UNTRIED: INCOMPLETE}[outcome]


def _row(test: Test, item: Item, result: Result) -> Json:
    has_passed = result.outcome == PASSED
    return {
        "subject": item.device.label,
        "outcome": result.outcome,
        "passed": result.steps if has_passed else result.steps[:-1],
        "step": None if has_passed or not result.steps else result.steps[-1],
        "error": result.text,
        "remedy": "" if has_passed else test.finding(item, result).remedy,
    }


def _unusable(problem: Problem) -> Json:
    """For what `check` would report, such as a device that shows and does not open."""
    row = {"subject": problem.subject, "outcome": FAILED, "passed": [], "step": "check"}
    return {**row, "error": problem.text, "remedy": problem.remedy}


def _line(row: Json) -> str:
    step, remedy = f" at {row['step']}" * bool(row["step"]), f"; try: {row['remedy']}" * bool(row["remedy"])
    rest = f"{step}: {row['error'] or ', '.join(row['passed'])}{remedy}"
    return f"{printable(row['subject'])}: {paint(row['outcome'], _COLOURS[row['outcome']])}{printable(rest)}"
