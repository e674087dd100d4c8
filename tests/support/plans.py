"""Plans for simulated hosts, with no container."""

from devhook.inventory import Inventory
from devhook.model.users import User
from devhook.plan import make_plan
from devhook.plan.target import Target
from devhook.policy import Policy
from devhook.request import Request
from devhook.snapshot import SnapshotHost


def plan_for(host, policy=None, uid=None, target=None, **env):
    """`target` is the container's facts, by attribute. A family's short name stands for its variable."""
    container = Target(**target or {}, user=None if uid is None else User(uid, uid))
    env = {
        f"{name.upper()}_VISIBLE_DEVICES" if name.islower() else name: value for name, value in env.items()
    }
    snapshot = host if isinstance(host, dict) else host.snapshot()
    settings = Policy(snapshot.get("policy", {}) if policy is None else policy)
    return make_plan(Request(env), Inventory(SnapshotHost(snapshot)), settings, container)


def given(plan):
    assert not plan.problems, refused(plan)
    return {node.name for node in plan.nodes.values()}


def chosen(plan):
    assert not plan.problems, refused(plan)
    return [device.name for device in plan.devices]


def refused(plan):
    assert plan.problems
    return "\n".join(line for problem in plan.problems for line in problem.lines())
