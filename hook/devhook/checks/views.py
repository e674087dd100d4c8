"""From inside a container: can every device that shows be used, and does every usable one show?"""

from collections.abc import Sequence

from devhook.checks.inside import Views, obstacle
from devhook.families.interface import Family
from devhook.families.reports import Shown
from devhook.model.checks import DEVICE_NODE, PARTIAL, STRAY_NODE, Finding


def judge_view(
    family: Family, shown: Sequence[Shown], views: Views, shares_node: bool
) -> tuple[list[Shown], list[Finding]]:
    """Returns the devices that open, and the mismatches.

    A process that shares its node with other jobs rightly sees nodes that are theirs.
    """
    request_it = f"request it, or let devhook hide it: set {' or '.join(family.variables)}"
    usable, findings = [], []
    for name, node, place, missing_from in shown:
        if node is None:
            findings.append(DEVICE_NODE.finding(name, f"it shows in {place}, but it has no node", request_it))
            continue
        view = views[node.path]
        if not (gap := obstacle(name, node, view)) and missing_from:
            text = f"it opens, but {missing_from} shows no device for it"
            findings.append(DEVICE_NODE.finding(name, text, "request that device"))
        elif not gap:
            usable.append(Shown(name, node))
        elif place:
            check = STRAY_NODE.meaning(PARTIAL) if view.file_mode and not view.denied_label else gap.check
            remedy = gap.remedy if view.denied_label else request_it
            findings.append(check.finding(name, f"it shows in {place}, but {gap.text}", remedy))
        elif missing_from or not shares_node:
            text, remedy = f"it is there, but does not open: {gap.text}", "a reload of systemd can drop rules"
            findings.append(STRAY_NODE.meaning(PARTIAL).finding(name, text, f"{gap.remedy}; {remedy}"))
    return usable, findings
