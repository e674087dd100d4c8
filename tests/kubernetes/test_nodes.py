"""A node's condition, its taint and its pool. Every node but the first is only an object, with no kubelet."""

import json

import pytest

from tests.support.waiting import eventually

from .chart import NAMESPACE, PLAIN
from .cluster import WHOLE, Pod, manifest
from .images import JOB
from .node import NAME

TAINT = {"key": "devhook.io/device-fault", "effect": "NoSchedule"}
ANOTHERS = {"key": "example.com/dear", "effect": "PreferNoSchedule"}
TAINTING = {
    "taint": {"enabled": True},
    "pools": {
        "strict": {"nodeSelector": {"pool": "strict"}, "policy": {"checks": {"app-selection": "refuse"}}}
    },
}
SECOND_ADAPTER = "/dev/infiniband/uverbs1"


def tainted(cluster):
    nodes = cluster.get("nodes")["items"]
    return {node["metadata"]["name"] for node in nodes if TAINT in node["spec"].get("taints", ())}


def await_condition(cluster, status):
    eventually(lambda: cluster.condition().get("status") == status, f"the condition to be {status}", 40)


@pytest.fixture
def add_nodes(cluster):
    def add(*names):
        room = {"cpu": "8", "memory": "8Gi", "pods": "9", WHOLE: "1"}
        status = {"capacity": room, "allocatable": room}
        cluster.create(
            *(
                manifest("v1", "Node", n, {"stand-in": "yes"}, spec={"taints": [ANOTHERS]}, status=status)
                for n in names
            )
        )

    yield add
    cluster.kubectl("delete", "jobs,daemonsets", "--all", "--wait=false")
    cluster.kubectl("delete", "nodes", "-l", "stand-in")
    cluster.kubectl("delete", "pods", "-l", "stand-in", "--force")


def test_condition_follows_a_broken_adapter_and_outlasts_an_agent_that_stops(chart, cluster):
    chart.apply(PLAIN)
    await_condition(cluster, "False")

    def run_agents_on(system):
        patch = {"spec": {"template": {"spec": {"nodeSelector": {"kubernetes.io/os": system}}}}}
        cluster.kubectl("-n", NAMESPACE, "patch", "daemonset/devhook", "-p", json.dumps(patch))

    with cluster.without(SECOND_ADAPTER):
        await_condition(cluster, "True")
        run_agents_on("windows")
        eventually(lambda: not chart.agents(), "the agent to stop")
        assert f"(mlx5_1): {SECOND_ADAPTER} is missing" in cluster.condition()["message"]
        assert not tainted(cluster)

    run_agents_on("linux")
    await_condition(cluster, "False")
    assert cluster.condition("Ready")["status"] == "True"
    chart.uninstall()  # Helm would not take back the field that was patched.


def test_job_goes_to_another_node_while_this_one_is_tainted(chart, cluster, add_nodes):
    chart.apply(PLAIN, **TAINTING)
    add_nodes("node2")
    container = {
        "name": "main",
        "image": JOB,
        "imagePullPolicy": "Never",
        "resources": {"limits": {WHOLE: 1}},
    }
    pod = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "containers": [container]}

    def node_of_job(name):
        template = {"metadata": {"labels": {"stand-in": name}}, "spec": pod}
        cluster.create(manifest("batch/v1", "Job", name, spec={"template": template}))
        query = "get", "pods", "-l", f"stand-in={name}", "-o=jsonpath={.items[*].spec.nodeName}"
        return eventually(lambda: cluster.kubectl(*query).stdout, "the Job to be scheduled")

    with cluster.without("/dev/infiniband/uverbs0"):
        eventually(lambda: tainted(cluster) == {NAME}, "the taint", 20)
        assert node_of_job("while-broken") == "node2" and chart.gauge("node_tainted")

    eventually(lambda: not tainted(cluster), "the taint to come off", 20)
    cluster.kubectl("delete", "job", "while-broken")
    assert node_of_job("when-mended") == NAME
    assert not cluster.get("configmap", "devhook-tainted", "-n", NAMESPACE).get("data")


def test_pool_has_its_policy_for_as_long_as_the_node_has_its_label(chart, cluster):
    chart.apply(PLAIN, **TAINTING)
    Pod(cluster, WHOLE, NCCL_IB_HCA="mlx5_1").running().await_event("DeviceWarning", "[app-selection]")
    in_force = cluster.node.path("/var/lib/devhook/current/cluster-policy.json")

    cluster.kubectl("label", "node", NAME, "pool=strict")
    try:
        eventually(lambda: "app-selection" in in_force.read_text(), "the pool's policy")
        Pod(cluster, WHOLE, NCCL_IB_HCA="mlx5_1").await_event("DeviceRefusal", "[app-selection]")
        assert json.loads(in_force.read_text()) == {
            "checks": {"memlock": "ignore", "app-selection": "refuse"}
        }
    finally:
        cluster.kubectl("label", "node", NAME, "pool-")


def test_turning_the_taint_off_frees_a_node_that_is_still_broken(chart, cluster):
    chart.apply(PLAIN, **TAINTING)

    with cluster.without(SECOND_ADAPTER):
        eventually(lambda: tainted(cluster), "the taint", 20)
        chart.apply(PLAIN)
        eventually(lambda: not tainted(cluster), "the taint to come off")
        assert cluster.condition()["status"] == "True"

    chart.apply(PLAIN | {"enforce": True})
    assert (
        cluster.kubectl(
            "auth", "can-i", "patch", "nodes", f"--as=system:serviceaccount:{NAMESPACE}:devhook", check=False
        ).stdout
        == "no\n"
    )


def test_taint_that_a_rollback_leaves_is_reported(chart, cluster):
    chart.apply(PLAIN | {"enforce": True})
    chart.apply(PLAIN, **TAINTING)

    with cluster.without(SECOND_ADAPTER):
        eventually(lambda: tainted(cluster), "the taint", 20)
        chart.helm("rollback", "devhook", "--wait")
    chart.values = {"rolled": "back"}

    command = f"kubectl taint node {NAME} {TAINT['key']}-"
    eventually(lambda: command in cluster.kubectl("describe", "node", NAME).stdout, "an Event")
    eventually(lambda: len(chart.agents()) == 1 and chart.gauge("node_tainted"), "the metric")
    cluster.kubectl(*command.split()[1:])


def test_cap_holds_when_every_node_breaks_at_once(chart, cluster, add_nodes):
    names = [f"other{number}" for number in range(8)]
    add_nodes(*names)
    template = {
        "metadata": {"labels": {"stand-in": "agent"}},
        "spec": {
            "nodeSelector": {"stand-in": "yes"},
            "tolerations": [{"operator": "Exists"}],
            "containers": [{"name": "main", "image": JOB}],
        },
    }
    spec = {"selector": {"matchLabels": {"stand-in": "agent"}}, "template": template}
    cluster.create(
        manifest("apps/v1", "DaemonSet", "many", spec=spec), manifest("v1", "ConfigMap", "many-tainted")
    )
    eventually(lambda: cluster.get("daemonset", "many")["status"]["desiredNumberScheduled"] == 8, "the count")

    def follow(cap, state, *nodes):
        script = f"{cluster.node.repo}/tests/standins/faulty_nodes.py"
        cluster.node.tool(
            cluster.node.python, "-B", script, "default/many", str(cap), *(f"{n}={state}" for n in nodes)
        )
        return tainted(cluster)

    mended, in_doubt, deleted = first = follow(3, "true", *names)
    events = cluster.get("events", "--field-selector=reason=TaintWithheld")["items"]
    assert {event["involvedObject"]["name"] for event in events} == (waiting := set(names) - first)

    assert follow(3, "null", in_doubt, *waiting) == first
    assert follow(3, "false", mended) == first - {mended}
    assert len(follow(3, "true", *waiting)) == 3
    # Half of the nodes.
    assert len(most := follow(99, "true", *waiting)) == 4

    cluster.kubectl("delete", "node", deleted)
    cluster.kubectl(
        "patch", "configmap", "many-tainted", "-p", json.dumps({"data": {deleted: "2020-01-01T00:00:00Z"}})
    )
    add_nodes("other8")
    eventually(lambda: cluster.get("daemonset", "many")["status"]["desiredNumberScheduled"] == 8, "the count")
    assert len(follow(99, "true", *(waiting - most))) == 4
    assert len(follow(1, "true", *tainted(cluster))) == 1
    assert all(ANOTHERS in node["spec"]["taints"] for node in cluster.get("nodes", "-l", "stand-in")["items"])
