"""Plans for simulated hosts, with no container."""

from devhook.callers import enroot
from devhook.callers.oci_target import caller_in
from devhook.install.stock_hooks import as_they_read
from devhook.inventory import Inventory
from devhook.model.spec import Spec
from devhook.model.users import User
from devhook.monitor.draining import examine_for_job, families_for
from devhook.monitor.fitness import examine
from devhook.plan import make_plan
from devhook.plan.target import Target
from devhook.policy import Policy
from devhook.request import Request
from devhook.slurm.step import in_step
from devhook.snapshot import SnapshotHost
from devhook.survey import Survey


def target_for(env, uid=None, under_enroot=False, under_slurm=False, **facts):
    """A target as its route would make it, with these fields of its spec and its caller."""
    spec = Spec(user=None if uid is None else User(uid, uid))
    spec = spec._replace(**{name: facts.pop(name) for name in Spec._fields if name in facts})
    target = Target(spec, enroot.CALLER if under_enroot else caller_in(facts.get("namespace"))).told(**facts)
    return in_step(target, env, is_shared=True) if under_slurm else target


def plan_for(host, policy=None, uid=None, target=None, **env):
    """`target` is the container's facts, by attribute. A family's short name stands for its variable."""
    env = {
        f"{name.upper()}_VISIBLE_DEVICES" if name.islower() else name: value for name, value in env.items()
    }
    env = as_they_read(env) if (target or {}).get("under_enroot") else env
    snapshot = host if isinstance(host, dict) else host.snapshot()
    settings = Policy(snapshot.get("policy", {}) if policy is None else policy)
    inventory = Inventory(SnapshotHost(snapshot))
    return make_plan(Request(env), inventory, settings, target_for(env, uid, **target or {}))


def health_of(host, policy=None, with_expect=False, job=None):
    """What `slurm health` makes of a host, or with a job's variables, its prolog."""
    snapshot = host if isinstance(host, dict) else host.snapshot()
    survey = Survey(Inventory(SnapshotHost(snapshot)), Policy(policy or {}), families=families_for(job))
    return examine(survey, with_expect) if job is None else examine_for_job(survey, with_expect, job)


def notes(plan):
    return [note.sentence() for note in plan.at_level("note")]


def audits(plan):
    return [audit for grant in plan.grants for audit in grant.audits]


def given(plan):
    assert not plan.problems, refused(plan)
    return {node.name for node in plan.nodes.values()}


def chosen(plan):
    assert not plan.problems, refused(plan)
    return [device.name for device in plan.devices]


def refused(plan):
    assert plan.problems
    return "\n".join(line for problem in plan.problems for line in problem.lines())
