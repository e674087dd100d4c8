"""Rules of the source's structure that import-linter cannot hold."""

import ast
import gc
import re
import sys

import pytest

from devhook.checks.inside import verified
from devhook.container.preview import Preview
from devhook.host import Host
from devhook.install.guards import ENROOT_HOOK, OCI_GUARD, for_registry, shipped
from devhook.inventory import Inventory
from devhook.model.spec import Given
from devhook.plan import make_plan
from devhook.plan.planner import plan_grants
from devhook.plan.stance import terms_by_family
from devhook.plan.target import Target
from devhook.policy import Policy
from devhook.request import Request
from devhook.samples import SAMPLES, VGPU_UUIDS, gpu_node
from devhook.snapshot import SnapshotHost
from tests.support.plans import target_for
from tests.support.tools import REPO

REQUESTS = [
    {"RDMA_VISIBLE_DEVICES": "all", "NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "all"},
    {"MELLANOX_VISIBLE_DEVICES": "auto", "NVIDIA_VISIBLE_DEVICES": "0", "NCCL_IB_HCA": "mlx5_9"},
    {"RDMA_VISIBLE_DEVICES": "0,bogus", "NVIDIA_VISIBLE_DEVICES": VGPU_UUIDS[0], "NVIDIA_MOFED": "enabled"},
    {},
]
HOLDING = Given(frozenset(["/dev/infiniband", "/dev/nvidia0", "/dev/vfio/70"]), rules=())
TARGETS = [{"memlock": 0}, {"namespace": "a", "given": HOLDING}, {"given": Given(whole_dev=True)}]
SOURCE = REPO / "hook/devhook"


def calls_made_by(work):
    """The Python and C functions that run, each as its module and name."""
    calls = set()

    def note(frame, event, argument):
        if event == "call":
            calls.add((frame.f_globals["__name__"], frame.f_code.co_qualname))
        elif event == "c_call":
            calls.add((argument.__module__, argument.__name__))

    gc.disable()  # Or an earlier test's garbage may be finalised in here.
    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
        gc.enable()
    return calls


def io_among(calls):
    harmless = {("posix", "major"), ("posix", "minor"), ("posix", "makedev"), ("posix", "fspath")}
    seams = ("devhook.linux.", "devhook.snapshot", "posix.", "io.", "_io.", "time.", "subprocess.")
    return {
        (module, name)
        for module, name in calls - harmless
        if f"{module}.".startswith(seams) or module == "devhook.host" or name in ("open", "print")
    }


@pytest.mark.parametrize("sample", SAMPLES)
def test_planning_and_checks_do_no_io_and_change_no_argument(sample):
    snapshot = SAMPLES[sample]().snapshot()
    inventory, policy = Inventory(SnapshotHost(snapshot)), Policy(snapshot.get("policy", {}))
    for request, target in (
        (Request(env), target_for(env, **facts)) for env in REQUESTS for facts in TARGETS
    ):
        plan = make_plan(request, inventory, policy, target)
        before = repr((plan.scans, plan.observations))

        def pure_steps(plan=plan, request=request, target=target):
            terms_by_family(request, policy, target)
            plan_grants(plan.scans, target.scheduler)
            views = Preview(target.spec).look_at(plan)
            plan.then(
                (), [seen._replace(findings=verified(seen.grant, views)[1]) for seen in plan.observations]
            )

        assert io_among(calls_made_by(pure_steps)) == set()
        assert repr((plan.scans, plan.observations)) == before


@pytest.mark.parametrize("host", [Host(), SnapshotHost(gpu_node().snapshot())], ids=["live", "snapshot"])
def test_reading_is_seen_as_io(host):
    assert io_among(calls_made_by(lambda: Inventory(host).everything()))


def test_plans_of_one_inventory_do_not_affect_each_other():
    inventory, request = (
        Inventory(SnapshotHost(SAMPLES["aws-p4d"]().snapshot())),
        Request({"RDMA_VISIBLE_DEVICES": "0"}),
    )
    first = make_plan(request, inventory, Policy({}), Target())

    assert make_plan(request, inventory, Policy({"rdma": {"umad": "required"}}), Target()).problems
    again = make_plan(request, inventory, Policy({}), Target())
    assert (again.problems, again.nodes) == ([], first.nodes)


def words_of_code(path):
    """Names and strings, but not docstrings or comments, which may give a vendor as an example."""
    tree = ast.parse(path.read_text())
    prose = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and id(node) not in prose:
            yield str(node.value)
        yield from (
            getattr(node, field)
            for field in ("id", "attr", "name", "arg", "module")
            if getattr(node, field, None)
        )


def test_nothing_outside_a_familys_folder_names_a_vendor_or_a_kind():
    families = [f"families/{folder.name}/" for folder in (SOURCE / "families").iterdir() if folder.is_dir()]
    # The registry, the job's libraries, the help text, and the words of other programs and of older policies.
    exempt = (*families, "families/__init__.py", "job/", "probe/", "samples/", "cli/parser.py")
    exempt += (
        "install/stock_hooks.py",
        "apptainer/command.py",
        "install/apptainer.py",
        "policy/migration.py",
        "model/network.py",
    )
    names = re.compile(
        r"(?i)nvidia|mellanox|mlx|rdma|infiniband|vfio|nvml|cuda|mdev(?!_pci)|\bmig\b|verbs[^ ]"
        r"|\bamd\b|kfd|rocm|cxi|slingshot"
    )
    paths = (path for path in SOURCE.rglob("*.py") if not str(path.relative_to(SOURCE)).startswith(exempt))

    assert [(path.name, word) for path in paths for word in words_of_code(path) if names.search(word)] == []


def test_no_family_names_slurm_pods_or_enroot():
    names = re.compile(r"(?i)slurm|\bgres|enroot|pyxis|(?<![a-z])pods?(?![a-z])")

    assert [
        (p.name, names.findall(p.read_text()))
        for p in SOURCE.glob("families/**/*.py")
        if names.search(p.read_text())
    ] == []


def test_only_the_verdict_gives_a_level():
    def gives_one(node):
        if not isinstance(node, ast.Call):
            return False
        has_level = any(each.arg == "level" for each in node.keywords) and "_replace" in ast.unparse(
            node.func
        )
        return has_level or (ast.unparse(node.func) == "Problem" and (len(node.args) > 5 or node.keywords))

    trees = {str(path.relative_to(SOURCE)): ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
    assert [name for name, tree in trees.items() if any(map(gives_one, ast.walk(tree)))] == [
        "checks/verdict.py"
    ]
    below = (path for top in ("families", "plan", "model") for path in SOURCE.glob(f"{top}/**/*.py"))
    assert [p.name for p in below if {"REFUSE", "WARN", "NOTE"} & set(words_of_code(p))] == ["result.py"]


@pytest.mark.parametrize("guard", [OCI_GUARD, ENROOT_HOOK])
def test_shipped_guard_is_the_one_that_the_registry_gives(guard):
    assert shipped(guard) == for_registry(shipped(guard))
