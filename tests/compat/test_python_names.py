"""The names that stay importable, with their arguments and attributes."""

import ast
import sys

import pytest

from devhook.cli.parser import run
from devhook.errors import BadInput, Problem, Refusal
from devhook.host import Host
from devhook.inventory import Inventory
from devhook.main import main, runtime_main
from devhook.plan import make_plan
from devhook.plan.target import Target
from devhook.policy import Policy, load_policy
from devhook.request import Request
from devhook.samples import SAMPLES, VGPU_UUIDS, six_adapters
from devhook.snapshot import SnapshotHost
from devhook.snapshot.capture import capture
from tests.support.tools import REPO

from . import scenes
from .fixtures import RELEASE, load
from .signatures import PUBLIC, SAMPLE_HOSTS, find, parameters

pytestmark = pytest.mark.source_only
SIGNATURES = load("signatures.json")


def inventory_of(host):
    return Inventory(SnapshotHost(host.snapshot()))


def plan(value, policy):
    request = Request({"MELLANOX_VISIBLE_DEVICES": value})
    return make_plan(request, inventory_of(scenes.adapters()), policy, Target())


@pytest.mark.parametrize("name", SIGNATURES)
def test_callable_keeps_its_arguments_and_adds_only_optional_ones(name):
    then, now = SIGNATURES[name], parameters(name)
    kept = [new if "=" in old else new.partition("=")[0] for old, new in zip(then, now, strict=False)]

    assert kept == then
    assert all("=" in added or added.startswith("*") for added in now[len(then) :])


def test_inventory_gives_devices_with_their_attributes():
    devices, vfio = inventory_of(scenes.mig()).everything(), inventory_of(scenes.vgpus()).everything()
    (adapter,), gpus = ([device for device in devices if device.kind == kind] for kind in ("rdma", "gpu"))

    assert (adapter.kind, adapter.name, adapter.bdf) == ("rdma", "mlx5_0", "0000:1c:00.0")
    assert {node.path for node in adapter.nodes} == {
        f"/dev/infiniband/{n}0" for n in ("uverbs", "umad", "issm")
    }
    assert [(gpu.kind, gpu.name, gpu.bdf) for gpu in gpus] == [
        ("gpu", "nvidia0", "0000:1a:00.0"),
        ("gpu", "nvidia1", "0000:1b:00.0"),
    ]
    assert {device.name for device in vfio if device.kind == "mdev"} == set(VGPU_UUIDS)
    assert sorted(device.kind for device in devices) == ["gpu", "gpu", "mig", "mig", "rdma"]


def test_plan_has_devices_nodes_by_path_and_warnings():
    down = plan("mlx5_2", Policy({"rdma": {"issm": "never"}}))

    assert [device.name for device in down.devices] == ["mlx5_2"]
    assert set(down.nodes) == {f"/dev/infiniband/{name}" for name in ("uverbs2", "umad2", "rdma_cm")}
    assert all(node.path == path for path, node in down.nodes.items())
    assert down.warnings and not down.problems


def test_plan_under_a_loaded_policy_has_problems():
    problems = plan("mlx5_1", load_policy(str(RELEASE / "policies/plain.toml"))).problems

    assert any("mlx5_1" in problem.subject and problem.text and problem.remedy for problem in problems)


def test_errors_keep_what_they_are_given():
    problem = Problem("subject", "text", "remedy")
    refusal = Refusal("summary", [problem])

    assert (problem.subject, problem.text, problem.remedy) == ("subject", "text", "remedy")
    assert isinstance(refusal, Exception) and (refusal.summary, list(refusal.problems)) == (
        "summary",
        [problem],
    )
    with pytest.raises(BadInput, match="umad"):
        Policy({"rdma": {"umad": 1}})


def test_capture_of_a_host_can_stand_in_for_it():
    replayed = SnapshotHost(capture(SnapshotHost(six_adapters().snapshot()), Policy({})))

    assert isinstance(replayed, Host)
    assert [adapter.name for adapter in Inventory(replayed).everything()] == [f"mlx5_{n}" for n in range(6)]


@pytest.mark.parametrize("name", SAMPLE_HOSTS)
def test_sample_host_is_there_by_both_names(name):
    host = find(f"devhook.samples:{name}")()

    assert inventory_of(host).everything()
    assert SAMPLES[name.replace("_", "-")]().snapshot() == host.snapshot()


def test_run_returns_a_status_and_the_programs_exit_with_one(monkeypatch):
    assert run(["schema", "plan"]) == 0
    for program, arguments, status in (
        (main, ["schema", "plan"], 0),
        (runtime_main, ["--devhook-runtime="], 2),
    ):
        monkeypatch.setattr(sys, "argv", ["devhook", *arguments])
        with pytest.raises(SystemExit) as stopped:
            program()
        assert stopped.value.code == status


def test_these_tests_import_only_public_names():
    support = ("cases", "driver", "enroot", "machine", "oci", "podman", "stage", "timer", "tools")
    paths = [*REPO.glob("tests/compat/*.py"), *(REPO / f"tests/support/{name}.py" for name in support)]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    imported = {(n.module, alias.name) for n in nodes if isinstance(n, ast.ImportFrom) for alias in n.names}
    ours = [(module, name) for module, name in imported if f"{module}.".startswith("devhook.")]

    assert ours and [(module, name) for module, name in ours if name not in PUBLIC.get(module, ())] == []
