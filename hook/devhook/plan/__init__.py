"""Select devices, check that each is whole, and say what to do. Nothing here changes anything."""

from devhook.families import family_named
from devhook.inventory import Inventory
from devhook.plan.observing import ImageSource, observe
from devhook.plan.planner import plan_grants
from devhook.plan.result import Plan
from devhook.plan.stance import terms_by_family
from devhook.plan.target import Target
from devhook.policy import Policy
from devhook.request import Request


def make_plan(
    request: Request,
    inventory: Inventory,
    policy: Policy,
    target: Target,
    open_image: ImageSource = lambda: None,
) -> Plan:
    host, scheduler = inventory.host, target.scheduler
    scans = {
        name: (terms, scheduler.share(host, family_named(name), terms, scan))
        for name, (terms, scan) in inventory.scan(terms_by_family(request, policy, target)).items()
    }
    observations = [observe(host, grant, grant.held, open_image) for grant in plan_grants(scans, scheduler)]
    return Plan(request, policy, target.caller, scans, observations)
