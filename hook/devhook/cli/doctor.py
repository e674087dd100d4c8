"""`doctor`."""

from argparse import Namespace
from typing import Any

from devhook.cli.printing import paint, print_json
from devhook.errors import DONE, REFUSED, BadInput, printable, shorten
from devhook.linux.child import start_in_child
from devhook.model.checks import SET_UP, SET_UP_ADVICE, Check, Finding

_MAX_REASON = 200


def run(options: Namespace) -> int:
    # A snapshot holds no engine's configuration. Trying the hook's program takes as long as all the rest.
    has_wiring = options.host is None and options.engine != ["none"]
    wiring = start_in_child(lambda: _read_wiring(options.engine)) if has_wiring else lambda _: ([], [], "")
    from devhook.cli.examination import examine

    def set_up() -> tuple[list[str], list[Finding]]:
        is_named = "slurm" in (options.engine or ())
        gaps = _slurm_findings(is_named) if has_wiring and (is_named or not options.engine) else None
        wired, findings = _wiring_findings(*wiring(None))
        return wired + ["slurm"] * (gaps == []), findings + (gaps or [])

    rows = examine(options, set_up)
    errors = [row for row in rows if row["level"] == "error"]
    if options.json:
        print_json({"healthy": not errors, "findings": rows})
    elif not options.quiet:
        for row in rows:
            print(paint(f"{row['level']:8}", row["level"]) + printable(f"{row['subject']}: {row['finding']}"))
            if row["remedy"]:
                print(printable(f"{'':10}try: {row['remedy']}"))
    elif errors:
        more = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
        print(
            shorten(printable(f"devhook: {errors[0]['subject']}: {errors[0]['finding']}"), _MAX_REASON) + more
        )
    return REFUSED if errors else DONE


def _read_wiring(engines: list[str] | None) -> tuple[list[str], list[list[Any]], str]:
    """Returns plain data, and last what could not be read."""
    from devhook.install.diagnosis import wiring_findings

    try:
        # The manual's Slurm has the hook in whichever engines it has.
        wired, findings = wiring_findings(None if engines == ["slurm"] else engines)
    except BadInput as error:
        return [], [], str(error)
    return wired, [[[*finding.check], *finding[1:]] for finding in findings], ""


def _slurm_findings(is_named: bool) -> list[Finding] | None:
    """Unless it is asked for by name, Slurm is looked at only on a node, and only warns."""
    from devhook.slurm.site import Site, is_node

    if not (is_named or is_node()):
        return None
    check = SET_UP if is_named else SET_UP_ADVICE
    try:
        return [check.finding("slurm", *gap) for gap in Site().gaps()]
    except BadInput as error:
        return [check.finding("slurm", f"its configuration was not checked: {error}", "correct that file")]


def _wiring_findings(wired: list[str], plain: list[list[Any]], error: str) -> tuple[list[str], list[Finding]]:
    if error:
        raise BadInput(error)
    return wired, [Finding(Check(*check), *rest) for check, *rest in plain]
