"""Select devices, check that each is whole, and say what to do. Nothing here changes anything."""

from __future__ import annotations

from devhook.errors import unreadable
from devhook.plan.planning import Planning
from devhook.request import MELLANOX, NVIDIA, RDMA, VFIO

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devhook.inventory import Inventory
    from devhook.plan.model import Plan
    from devhook.plan.target import Target
    from devhook.policy import Policy
    from devhook.request import Request, Selection


def make_plan(request: Request, inventory: Inventory, policy: Policy, target: Target) -> Plan:
    planning = Planning(request, inventory, policy, target)
    try:
        _plan_families(planning)
    except OSError as error:
        planning.plan.problems.append(unreadable("this host", error))
    return planning.plan


def _plan_families(planning: Planning) -> None:
    selections = planning.request.selections
    rdma: list[Selection] = [selections[variable] for variable in (MELLANOX, RDMA) if variable in selections]
    vgpus = []
    # GPUs come first: their variable can also ask for vGPUs and adapters, and `auto` follows them.
    if NVIDIA in selections:
        from devhook.plan.nvidia import plan_gpus, with_mofed

        vgpus = plan_gpus(planning, selections[NVIDIA])
        rdma = with_mofed(planning, rdma)
    if vgpus or VFIO in selections:
        from devhook.plan.vfio import plan_vfio

        plan_vfio(planning, selections.get(VFIO), vgpus)
    if rdma:
        from devhook.plan.rdma import plan_rdma

        plan_rdma(planning, rdma)
