"""Restores from a checkpoint, where no hook can add a device or look at one.

runc runs the hooks before CRIU has brought back the container's mounts, and crun runs none.
"""

from devhook.model.caller import BY_VARIABLE
from devhook.model.checks import BAD_REQUEST, CONTAINER
from devhook.model.spec import Given
from devhook.plan.result import Plan

NO_RESTORE = BAD_REQUEST.finding(
    CONTAINER,
    "its /dev comes from the checkpoint, and no hook runs once that is in place",
    "start it anew, or checkpoint a container whose devices devhook neither gives nor verifies",
    "its devices cannot be given or verified in a restore from a checkpoint",
)


def needs_the_hook(plan: Plan, given: Given) -> bool:
    """Only a container whose own spec gives it all that its variables ask for can do without."""
    needed = list(plan.nodes.values())
    for audit in (audit for grant in plan.grants for audit in grant.audits):
        if audit.required or (given.holds(audit.nodes[0]) and audit.origin == BY_VARIABLE):
            needed += [node for node in audit.nodes if not node.extra]
    return bool(plan.edits.files) or not all(map(given.reaches, needed))
