"""Rules of the source's structure that import-linter cannot hold."""

import ast
import gc
import re
import sys

import pytest

from devhook.checks.inside import others_nodes, verified
from devhook.host import Host
from devhook.install.guards import ENROOT_HOOK, OCI_GUARD, for_registry, shipped
from devhook.inventory import Inventory
from devhook.inventory.details import with_details
from devhook.model.target import Given, Target
from devhook.plan import make_plan
from devhook.plan.planner import plan_grants
from devhook.plan.result import Plan
from devhook.policy import Policy
from devhook.request import Request
from devhook.samples import SAMPLES, VGPU_UUIDS, gpu_node
from devhook.snapshot import SnapshotHost
from tests.support.tools import REPO

REQUESTS = [
    {"RDMA_VISIBLE_DEVICES": "all", "NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "all"},
    {"MELLANOX_VISIBLE_DEVICES": "auto", "NVIDIA_VISIBLE_DEVICES": "0", "NCCL_IB_HCA": "mlx5_9"},
    {"RDMA_VISIBLE_DEVICES": "0,bogus", "NVIDIA_VISIBLE_DEVICES": VGPU_UUIDS[0], "NVIDIA_MOFED": "enabled"},
    {},
]
HOLDING = Given(frozenset(["/dev/infiniband", "/dev/nvidia0", "/dev/vfio/70"]), rules=())
TARGETS = [Target(memlock=0), Target(namespace="a", given=HOLDING), Target(given=Given(whole_dev=True))]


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
    harmless = {("posix", "major"), ("posix", "minor"), ("posix", "fspath")}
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
    for request, target in ((Request(env), target) for env in REQUESTS for target in TARGETS):
        facts = inventory.read(request, policy, target)
        grants = [with_details(inventory.host, grant) for grant in plan_grants(facts)]
        sights = {node.path: node.sight() for grant in grants for node in others_nodes(grant)}
        sights |= {path: node.sight() for grant in grants for path, (_, node) in grant.nodes.items()}
        before = repr((facts, grants))

        def pure_steps(facts=facts, grants=grants, request=request, sights=sights):
            plan_grants(facts)
            Plan(request, policy, [verified(grant, sights, sights) for grant in grants])

        assert io_among(calls_made_by(pure_steps)) == set()
        assert repr((facts, grants)) == before


@pytest.mark.parametrize("host", [Host(), SnapshotHost(gpu_node().snapshot())], ids=["live", "snapshot"])
def test_reading_is_seen_as_io(host):
    assert io_among(calls_made_by(lambda: Inventory(host).adapters()))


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
    source = REPO / "hook/devhook"
    families = [f"families/{folder.name}/" for folder in (source / "families").iterdir() if folder.is_dir()]
    # The registry, the public names of Inventory, and the help text.
    exempt = (*families, "families/__init__.py", "samples/", "inventory/__init__.py", "cli/parser.py")
    names = re.compile(
        r"(?i)nvidia|mellanox|mlx|rdma|infiniband|vfio|nvml|cuda|gpu|mdev(?!_pci)|\bmig\b|verbs[^ ]"
        r"|\bamd\b|kfd|rocm|cxi|slingshot"
    )
    paths = (path for path in source.rglob("*.py") if not str(path.relative_to(source)).startswith(exempt))

    assert [(path.name, word) for path in paths for word in words_of_code(path) if names.search(word)] == []


@pytest.mark.parametrize("guard", [OCI_GUARD, ENROOT_HOOK])
def test_shipped_guard_is_the_one_that_the_registry_gives(guard):
    assert shipped(guard) == for_registry(shipped(guard))
