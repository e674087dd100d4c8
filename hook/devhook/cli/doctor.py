"""`doctor`."""

from argparse import Namespace

from devhook.cli.common import open_host, open_policy, paint, print_json
from devhook.errors import DONE, REFUSED, BadInput, printable, shorten
from devhook.health import Finding, device_findings
from devhook.inventory import Inventory
from devhook.plan.affinity import read_topology
from devhook.policy import Policy
from devhook.wiring.diagnosis import wiring_findings

_MAX_REASON = 200


def run(options: Namespace) -> int:
    findings = _examine(options)
    errors = [finding for finding in findings if finding.level == "error"]
    if options.json:
        rows = [
            {"level": f.level, "subject": f.subject, "finding": f.text, "remedy": f.remedy} for f in findings
        ]
        print_json({"healthy": not errors, "findings": rows})
    elif not options.quiet:
        for finding in findings:
            print(
                paint(f"{finding.level:8}", finding.level) + printable(f"{finding.subject}: {finding.text}")
            )
            if finding.remedy:
                print(printable(f"{'':10}try: {finding.remedy}"))
    elif errors:
        more = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
        print(shorten(printable(f"devhook: {errors[0].subject}: {errors[0].text}"), _MAX_REASON) + more)
    return REFUSED if errors else DONE


def _examine(options: Namespace) -> list[Finding]:
    host, policy = open_host(options), Policy({})
    try:
        policy = open_policy(options, host)
        read_topology(host, policy.topology_file)
        findings = [
            Finding("ok", "policy", f"{policy.name} is valid" if policy.settings else "the defaults apply")
        ]
    except BadInput as error:
        findings = [
            Finding("error", "policy", str(error), "correct it; until then requests for devices fail")
        ]
    inventory = Inventory(host, policy.driver_root)
    findings += device_findings(inventory, policy)
    known = {key for device in inventory.everything() for key in device.deny_keys()}
    for selector in sorted(policy.deny - known):
        findings.append(
            Finding("warning", "policy", f"deny names {selector}, which is not here", "devhook list")
        )
    # A snapshot holds no engine's configuration.
    return findings + (
        wiring_findings(options.engine) if options.host is None and options.engine != ["none"] else []
    )
