"""What policy says of pods alone, through the hook and the wrapper."""

import json

import pytest

from devhook.install.guards import agents_guard
from devhook.model.allocation import ALLOCATION
from devhook.oci.spec_entries import agents_hook
from devhook.samples import gpu_node
from tests.support.cases import FIFTH, FIFTH_ENTRIES, FIFTH_NODES, QUIET_POLICY
from tests.support.machine import PROGRAM
from tests.support.oci import Bundle, refusal, shown, usable
from tests.support.routes import add_cdi, plugin_nodes, warned, warnings

AGENTS_GUARD = "/var/lib/devhook/current/agent-hook"
HIDING = "kubernetes.hide_sysfs = true\n"
BROKEN = "allow_namespaces = [\n"


@pytest.fixture(params=["hook", "wrapper"])
def pod(request):
    def make(machine, namespace="default", **env):
        bundle = Bundle(machine, **env).in_pod(namespace)
        return bundle.through_wrapper() if request.param == "wrapper" else bundle

    return make


def adapters(bundle):
    return {name for name in shown(bundle.run()) if name.startswith("mlx5")}


def test_pod_sees_only_the_adapters_that_it_was_allocated_once_policy_says_so(machine, pod):
    allocated = pod(machine).grant(*plugin_nodes(4))
    assert len(adapters(allocated)) == 6
    machine.set_policy(HIDING)

    assert (usable(done := allocated.run()), shown(done)) == ({"uverbs4", "rdma_cm"}, FIFTH_ENTRIES)
    assert adapters(pod(machine, RDMA_VISIBLE_DEVICES="all").grant(*plugin_nodes(1, 2))) == {
        "mlx5_1",
        "mlx5_2",
    }
    assert adapters(add_cdi(pod(machine), "mlx5_3")) == {"mlx5_3"}
    assert adapters(pod(machine)) == set()


def test_hiding_in_pods_spares_privileged_ones_and_other_containers(machine):
    machine.set_policy(HIDING)

    assert len(adapters(Bundle(machine).in_pod().privileged())) == len(adapters(Bundle(machine))) == 6


def test_taking_more_than_the_allocation_warns(machine, pod):
    machine.set_policy(f'allow_namespaces = ["team-*"]\n{QUIET_POLICY}')

    def run(value, *allocated):
        return pod(machine, "team-a", MELLANOX_VISIBLE_DEVICES=value).grant(*allocated).run()

    (warning,) = warnings(run("0,1,4", *plugin_nodes(4)))
    assert "it takes mlx5_0, mlx5_1 beyond the 1" in warning and warning.endswith("[over-allocation]")
    assert warned(run("4", *plugin_nodes(4))) == warned(run("0,1")) == []


def test_policy_error_refuses_only_where_devhook_might_give_a_device(simulate, pod):
    machine = simulate(gpu_node())
    machine.set_policy(BROKEN)
    gpus = {"NVIDIA_VISIBLE_DEVICES": "all"}

    for bundle in (
        pod(machine, **gpus),
        pod(machine, **gpus).grant("/dev/nvidia0", "/dev/nvidiactl", "/dev/nvidia-uvm"),
        pod(machine, **gpus).privileged().bind("/dev"),
    ):
        (warning,) = warnings(bundle.run())
        assert "policy.toml: not valid TOML" in warning
    # The pod's namespace may be one that the policy allows.
    for bundle in (pod(machine, MELLANOX_VISIBLE_DEVICES="all"), Bundle(machine, **gpus)):
        assert "policy.toml: not valid TOML" in refusal(bundle.run())


def test_half_a_gpu_from_another_hook_refuses_a_pod_in_spite_of_a_policy_error(simulate):
    machine = simulate(gpu_node())
    machine.set_policy(BROKEN)
    bundle = Bundle(machine, NVIDIA_VISIBLE_DEVICES="all").in_pod()
    bundle.linux["resources"]["devices"].append({"allow": True, "type": "c", "major": 195, "access": "rw"})
    script = (
        "#!/bin/sh\npid=$(sed 's/.*\"pid\":\\([0-9]*\\).*/\\1/')\n"
        f"mknod -m 666 /proc/$pid/root{bundle.rootfs}/dev/nvidia0 c 195 0\n"
    )
    stand_in = machine.write("/usr/bin/nvidia-container-runtime-hook", script, 0o755)
    bundle.hooks["prestart"].insert(0, {"path": stand_in, "env": ["PATH=/usr/bin"]})

    said = refusal(bundle.run())

    assert "nvidiactl is missing" in said and "policy.toml: not valid TOML" in said


def test_why_finds_each_containers_trouble_by_the_pods_name(machine):
    no_verbs = Bundle(machine).in_pod("team-a", "trainer").grant(*plugin_nodes(0))
    refused = Bundle(machine, **FIFTH).in_pod("team-a", "trainer")
    namesake = Bundle(machine, MELLANOX_VISIBLE_DEVICES="9").in_pod("team-b", "trainer")
    for bundle in (no_verbs, no_verbs, refused, refused, namesake):
        bundle.run()

    found = machine.json("why", "team-a/trainer")

    assert [[each["id"] for each in found[kind]] for kind in ("warnings", "refusals")] == [
        [no_verbs.name],
        [refused.name],
    ]
    assert "kubectl get pod" in machine.devhook("why", "team-a/other").stderr


def test_agents_hook_passes_a_container_while_devhook_is_gone_and_else_serves_it(machine):
    bundle = Bundle(machine, **FIFTH)
    bundle.hooks = {"createRuntime": [agents_hook(AGENTS_GUARD)]}
    assert usable(bundle.run()) == set()

    machine.write(AGENTS_GUARD, agents_guard([PROGRAM]))
    assert usable(bundle.run()) == FIFTH_NODES


def test_agents_hook_runs_devhook_only_where_the_spec_or_the_charts_policy_calls_for_it(machine):
    policy = "/var/lib/a b/cluster-policy.json"
    machine.write(AGENTS_GUARD, agents_guard(["/bin/false"], policy))
    bundle = Bundle(machine).in_pod()
    bundle.hooks = {"createRuntime": [agents_hook(AGENTS_GUARD)]}

    def is_called(settings):
        machine.write(policy, json.dumps(settings))
        return bool(bundle.run().returncode)

    assert not is_called({"enforce": False})
    assert is_called({"kubernetes": {"hide_sysfs": True}}) and is_called({"defaults": FIFTH})
    bundle.annotations[ALLOCATION] = "{}"
    assert is_called({})


def test_wrapper_puts_its_own_hook_in_place_of_the_agents(machine):
    bundle = Bundle(machine, **FIFTH).through_wrapper()
    bundle.hooks = {"createRuntime": [agents_hook(AGENTS_GUARD)]}

    assert usable(bundle.run()) == FIFTH_NODES
    (hook,) = json.loads(machine.path(f"{bundle.directory}/config.json").read_text())["hooks"][
        "createRuntime"
    ]
    assert hook["path"] != "/bin/sh"
