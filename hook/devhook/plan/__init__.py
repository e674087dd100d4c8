"""Select devices, check that each is whole, and say what to do. Nothing here changes anything."""

from devhook.inventory import Inventory
from devhook.inventory.details import with_details
from devhook.model.target import Target
from devhook.plan.planner import plan_grants
from devhook.plan.result import Plan
from devhook.policy import Policy
from devhook.request import Request


def make_plan(request: Request, inventory: Inventory, policy: Policy, target: Target) -> Plan:
    """The only reading is here: the host first, and then the details of what was chosen."""
    grants = plan_grants(inventory.read(request, policy, target))
    return Plan(request, policy, [with_details(inventory.host, grant) for grant in grants])
