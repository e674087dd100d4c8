"""Restores from a checkpoint, where no hook can add a device or look at one.

runc runs the hooks before CRIU has brought back the container's mounts, and crun runs none.
"""

from devhook.errors import Problem, Refusal
from devhook.plan.model import Plan
from devhook.plan.target import Grants


def restore_refusal() -> Refusal:
    problem = Problem(
        "the container",
        "its /dev comes from the checkpoint, and no hook runs once that is in place",
        "start it anew, or checkpoint a container whose devices devhook neither gives nor verifies",
    )
    return Refusal("its devices cannot be given or verified in a restore from a checkpoint", [problem])


def check_restorable(plan: Plan, grants: Grants) -> None:
    """Only a container whose own spec gives it everything can do without the hook."""
    needed = list(plan.nodes.values())
    for audit in plan.audits:
        if audit.required or grants.holds(audit.nodes[0]):
            needed += audit.nodes
    if plan.files or not all(map(grants.reaches, needed)):
        raise restore_refusal()
