"""Restores from a checkpoint, where no hook can add a device or look at one.

runc runs the hooks before CRIU has brought back the container's mounts, and crun runs none.
"""

from devhook.errors import Refusal
from devhook.model.checks import BAD_REQUEST, CONTAINER
from devhook.model.target import Given
from devhook.plan.result import Plan


def restore_refusal() -> Refusal:
    problem = BAD_REQUEST.finding(
        CONTAINER,
        "its /dev comes from the checkpoint, and no hook runs once that is in place",
        "start it anew, or checkpoint a container whose devices devhook neither gives nor verifies",
    )
    return Refusal("its devices cannot be given or verified in a restore from a checkpoint", [problem])


def check_restorable(plan: Plan, given: Given) -> None:
    """Only a container whose own spec gives it everything can do without the hook."""
    needed = list(plan.nodes.values())
    for audit in (audit for grant in plan.grants if not grant.terms.advisory for audit in grant.audits):
        if audit.required or (given.holds(audit.nodes[0]) and not audit.unasked):
            needed += [node for node in audit.nodes if not node.extra]
    if plan.files or not all(map(given.reaches, needed)):
        raise restore_refusal()
