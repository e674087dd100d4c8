"""From inside a container: can every device that shows be used, and does every usable one show?"""

from collections.abc import Iterator, Sequence

from devhook.checks.inside import Sights, obstacle
from devhook.errors import REFUSE, Finding
from devhook.families.interface import Family
from devhook.families.reports import Shown
from devhook.model.checks import DEVICE_NODE, STRAY_NODE


def judge_view(
    family: Family, shown: Sequence[Shown], sights: Sights, whole_dev: bool
) -> tuple[list[Shown], list[Finding]]:
    """The devices that open, and the mismatches."""
    usable = [each for each in shown if each.node and not obstacle("", each.node, sights[each.node.path])]
    findings = [finding for each in shown for finding in _mismatches(family, each, sights, whole_dev)]
    return [each for each in usable if not each.missing_from], list(dict.fromkeys(findings))


def _mismatches(family: Family, shown: Shown, sights: Sights, whole_dev: bool) -> Iterator[Finding]:
    request_it = f"request it, or let devhook hide it: set {' or '.join(family.variables)}"
    if shown.node is None:
        yield DEVICE_NODE.finding(shown.name, f"it shows in {shown.place}, but it has no node", request_it)
        return
    sight = sights[shown.node.path]
    gap = obstacle(shown.name, shown.node, sight)
    companions = [(node, obstacle(family.every_device, node, sights[node.path])) for node in shown.companions]
    if gap is None:
        for node, lack in companions:
            if lack and not sights[node.path].file_mode:
                text = f"{node.path} is missing in the container"
                yield lack._replace(text=text, remedy=f"grant {node.path} too")
            elif lack:
                yield lack
        if shown.missing_from:
            text = f"it opens, but {shown.missing_from} shows no device for it"
            yield DEVICE_NODE.finding(shown.name, text, "request that device")
    elif shown.place:
        remedy = gap.remedy if sight.denied_label else request_it
        check = STRAY_NODE.id if sight.file_mode and not sight.denied_label else gap.check
        yield gap._replace(text=f"it shows in {shown.place}, but {gap.text}", remedy=remedy, check=check)
    # The host's whole /dev rightly has nodes that are other jobs'.
    elif shown.missing_from or not whole_dev or any(lack for _, lack in companions):
        remedy = f"{gap.remedy}; a reload of systemd can drop rules"
        yield STRAY_NODE.finding(shown.name, f"it is there, but does not open: {gap.text}", remedy, REFUSE)
