"""The chart and its agent, under a real kubelet and containerd."""

import json
import re

import pytest

from tests.support.machine import PROGRAM
from tests.support.oci import shown, usable
from tests.support.waiting import eventually

from .chart import ENFORCING, HOST_DIRECTORY, NAMESPACE, REPORTING
from .cluster import MEMLOCK_KIB, PARTIAL, WHOLE, Pod
from .images import GPU_JOB, PROBED_JOB

FIRST = {"uverbs0", "rdma_cm"}
FIRST_ENTRIES = {"mlx5_0", "uverbs0", "umad0", "issm0"}
BAN = "reject_oci_hook_adjustment"
# Requiring the plugin fails every pod if the agent answers a ban by staying away.
VALIDATOR = f"""version = 2
# Before containerd 2, this table replaces the main file's.
[plugins."io.containerd.nri.v1.nri"]
disable = false
[plugins."io.containerd.nri.v1.nri".default_validator]
enable = true
{BAN} = true
required_plugins = ["devhook"]
tolerate_missing_plugins_annotation = "tolerate-missing-nri-plugins.noderesource.dev"
"""


def state_of(cluster):
    """All of the node that the chart could have changed."""
    # Changes to /etc and /usr are in their upper layers. A guest takes minutes to read all of /usr.
    listing = "find /srv/real/*-upper /opt -xdev -newer /run/hosts ! -type d; ls -d /var/lib/* /run/*"
    conditions = {each["type"] for each in cluster.get("node", "node1")["status"]["conditions"]}
    return set(cluster.node.run("sh", "-c", listing).stdout.split()), conditions


def test_pod_with_a_whole_allocation_runs_sees_only_its_adapter_and_is_listed(chart, cluster):
    chart.apply(REPORTING)
    pod, without = Pod(cluster, WHOLE), Pod(cluster, image=GPU_JOB)

    seen = pod.running().exec()

    assert (usable(seen), shown(seen)) == (FIRST, FIRST_ENTRIES)
    assert shown(without.running().exec()) == set()
    assert chart.holders() == {pod.name: ["mlx5_0"]}
    (line,) = re.findall(r"(?m)^devhook_container_device\{.*", chart.fetch("/metrics"))
    assert all(f'="{label}"' in line for label in (pod.name, "default", "main", "mlx5_0"))
    assert pod.events() == without.events() == []
    assert (
        "containerd: it calls the hook" in chart.devhook("doctor", "--engine=containerd", check=False).stdout
    )


def test_tuning_lifts_memlock_and_names_the_adapter_but_not_over_the_pods_own_value(chart, cluster):
    chart.apply(REPORTING)
    pods = Pod(cluster, WHOLE), Pod(cluster, WHOLE, NCCL_IB_HCA="mlx5"), Pod(cluster, image=GPU_JOB)

    tuned, own, cpu = (pod.running().exec('ulimit -l; echo "$NCCL_IB_HCA"').stdout.split() for pod in pods)

    soft, hard = map(str, MEMLOCK_KIB)
    assert tuned[0] == own[0] in (hard, "unlimited")
    assert (tuned[1], own[1], cpu) == ("=mlx5_0", "mlx5", [soft])


def test_pod_that_takes_more_by_variable_than_it_was_allocated_is_warned(chart, cluster):
    chart.apply(REPORTING)
    greedy = Pod(cluster, WHOLE, "team-a", MELLANOX_VISIBLE_DEVICES="all")
    elsewhere = Pod(cluster, WHOLE, MELLANOX_VISIBLE_DEVICES="all")

    assert "it takes mlx5_1 beyond the 1" in greedy.await_event("DeviceWarning", "[over-allocation]")[0]
    assert "uverbs1" in usable(greedy.running().exec())
    assert (usable(elsewhere.running().exec()), elsewhere.events()) == (FIRST, [])


def test_running_pod_gets_an_event_when_its_link_goes_down(chart, cluster):
    chart.apply(REPORTING)
    pod, state = (
        Pod(cluster, WHOLE).running(),
        cluster.node.path("/sys/class/infiniband/mlx5_0/ports/1/state"),
    )

    state.write_text("1: DOWN\n")
    try:
        (event,) = pod.await_event("DeviceWarning", "[port-down]")
    finally:
        state.write_text("4: ACTIVE\n")

    assert "(mlx5_0): its port 1 is not active, unlike before" in event
    eventually(
        lambda: "not active" not in cluster.node.path("/run/devhook/health.json").read_text(), "a look"
    )


def test_agent_may_do_no_more_than_it_needs(chart, cluster):
    chart.apply(REPORTING)

    def rights(account):
        listing = cluster.kubectl(
            "auth", "can-i", "--list", "-n", NAMESPACE, f"--as=system:serviceaccount:{account}"
        )
        return {" ".join(line.split()) for line in listing.stdout.splitlines()}

    assert chart.agents()[0]["spec"]["serviceAccountName"] == "devhook"
    assert rights(f"{NAMESPACE}:devhook") - rights(f"{NAMESPACE}:default") == {
        "events [] [] [create]",
        "nodes/status [] [] [get patch]",
        "daemonsets.apps [] [devhook] [get]",
    }


def test_killing_the_agent_or_restarting_containerd_loses_no_devices(chart, cluster):
    chart.apply(REPORTING)
    injected = Pod(cluster, namespace="team-a", MELLANOX_VISIBLE_DEVICES="0")
    pods = Pod(cluster, WHOLE).running(), injected.running()

    chart.signal("KILL")
    assert all(usable(pod.exec()) >= FIRST for pod in pods)
    eventually(lambda: chart.agents()[0]["status"]["containerStatuses"][0]["restartCount"], "a new agent")
    eventually(lambda: chart.fetch("/ready"), "the agent to connect")
    cluster.node.stop("runtime")
    eventually(lambda: not chart.fetch("/ready"), "the agent to notice")
    cluster.start_runtime()
    eventually(lambda: chart.fetch("/ready"), "the agent to connect again")

    assert shown(Pod(cluster, WHOLE).running().exec()) == FIRST_ENTRIES
    assert all(usable(pod.exec()) >= FIRST and pod.status()["restartCount"] == 0 for pod in pods)
    assert {pod.name for pod in pods} <= chart.holders().keys()


def test_hosts_own_policy_is_neither_changed_nor_loosened(chart, cluster):
    chart.apply(REPORTING)
    policy = cluster.node.path("/etc/devhook/policy.toml")
    cluster.node.set_policy(text := "require_lasting = true\n")
    try:
        # The chart would allow this namespace, and would only report.
        assert "allow_namespaces" in Pod(cluster, namespace="team-a", MELLANOX_VISIBLE_DEVICES="0").refusal()
        assert policy.read_text() == text

        cluster.node.set_policy("no such policy")
        cpu, holder = Pod(cluster, image=GPU_JOB), Pod(cluster, WHOLE, MELLANOX_VISIBLE_DEVICES="all")
        assert "not valid TOML" in holder.refusal()
        cpu.running().await_event("DeviceWarning", "not valid TOML")
        eventually(lambda: cluster.condition()["reason"] == "PolicyError", "the condition to say so")
    finally:
        policy.unlink()
        policy.parent.rmdir()


def test_partial_allocation_gets_an_event_and_is_refused_unless_policy_only_reports(chart, cluster):
    chart.apply(REPORTING)
    reported = Pod(cluster, PARTIAL).running()
    (warning,) = reported.await_event("DeviceWarning", "/dev/infiniband/rdma_cm is missing")
    assert "but for enforce = false" in warning
    assert "rdma_cm is missing" in reported.kubectl("describe", "pod", reported.name).stdout

    chart.apply(ENFORCING)
    refused = Pod(cluster, PARTIAL)

    assert "rdma_cm is missing" in refused.refusal()
    refused.await_event("DeviceRefusal", "/dev/infiniband/rdma_cm is missing")
    assert "rdma_cm is missing" in chart.devhook("why", f"default/{refused.name}").stdout
    assert (reported.status()["restartCount"], len(reported.events())) == (0, 1)


def test_pod_is_tested_before_its_job(chart, cluster):
    """The first image's libibverbs is a stand-in. The second's is real, and finds no driver."""
    chart.apply(ENFORCING)
    passed = Pod(cluster, WHOLE, image=PROBED_JOB, DEVHOOK_TEST="1", STAND_IN_LOG="/tmp/calls")
    assert (
        passed.running().exec("until [ ! -e /dev/.devhook ]; do sleep 0.1; done; cat /tmp/calls").stdout
        == "open mlx5_0\n"
    )
    assert "not-tested" not in str(passed.events())

    chart.apply(ENFORCING | {"test_at_start": True})
    refused, without = Pod(cluster, WHOLE), Pod(cluster, image=GPU_JOB)

    refused.await_event("DeviceRefusal", "(mlx5_0): it failed its test at the step")
    eventually(
        lambda: "failed its test" in refused.kubectl("logs", refused.name, check=False).stdout, "its log"
    )
    assert without.running().events() == []


def test_upgrade_checks_every_pod_on_the_way_and_leaves_one_build(chart, cluster):
    chart.apply(ENFORCING)
    copies = cluster.node.path(HOST_DIRECTORY)
    old = (copies / "current").readlink()
    doctor = f"{HOST_DIRECTORY}/current/devhook doctor --engine=containerd"
    watch = f"while [ ! -e /run/upgraded ]; do {doctor}; sleep 0.5; done"
    watcher = cluster.node.spawn("sh", "-c", f"{watch} | grep containerd:")

    try:
        chart.apply(ENFORCING, tag="2")
    finally:
        cluster.node.write("/run/upgraded", "")

    assert {" ".join(line.split()) for line in watcher.stdout} == {"ok containerd: it calls the hook"}
    assert (copies / "current/news").exists() and cluster.condition()
    assert "rdma_cm is missing" in Pod(cluster, PARTIAL).refusal()
    new = (copies / "current").readlink()
    assert new != old
    eventually(lambda: list(copies.glob("build-*")) == [copies / new], "the older builds to go")


@pytest.mark.parametrize("route", ["agent", "wrapper"])
def test_cpu_pinning_and_resizing_keep_the_devices(chart, cluster, route, request):
    chart.apply(ENFORCING, tag="2")
    if route == "wrapper":
        request.getfixturevalue("wrapper")
    limits = {"limits": {"cpu": "200m", "memory": "64Mi"}, "requests": {"cpu": 0}}
    request_of = {"namespace": "team-a", "MELLANOX_VISIBLE_DEVICES": "0"}
    shared = Pod(cluster, resources=limits, **request_of).running()
    pinned = Pod(cluster, resources={"limits": {"cpu": 1, "memory": "64Mi"}}, **request_of).running()

    def cpu_mask(pod):
        return int(pod.exec("grep Cpus_allowed: /proc/self/status").stdout.split()[1].replace(",", ""), 16)

    assert cpu_mask(pinned).bit_count() == 1
    eventually(lambda: not cpu_mask(shared) & cpu_mask(pinned), "the other pod to leave that CPU")
    larger = {
        "spec": {"containers": [{"name": "main", "resources": {"limits": {"cpu": "400m", "memory": "96Mi"}}}]}
    }
    shared.kubectl("patch", "pod", shared.name, "--subresource=resize", "-p", json.dumps(larger))
    eventually(
        lambda: shared.status()["resources"]["limits"] == {"cpu": "400m", "memory": "96Mi"}, "the resize"
    )

    for pod in (shared, pinned):
        (hook,) = pod.hooks()
        assert (PROGRAM in hook["args"]) == (route == "wrapper")
        assert usable(pod.exec()) >= FIRST and pod.status()["restartCount"] == 0
    pinned.kubectl("delete", "pod", pinned.name)


def test_pod_that_the_hosts_own_devhook_serves_is_told_if_the_charts_policy_would_not(
    chart, cluster, request
):
    chart.apply({"checks": {"memlock": "ignore", "app-selection": "refuse"}}, tag="2")
    request.getfixturevalue("wrapper")
    misled, whole = Pod(cluster, WHOLE, NCCL_IB_HCA="mlx5_1"), Pod(cluster, WHOLE)
    by_variable = Pod(cluster, namespace="team-a", MELLANOX_VISIBLE_DEVICES="0")

    (refused,) = misled.running().await_event("HostPolicy", "The chart's policy would refuse it: NCCL_IB_HCA")
    by_variable.running().await_event("HostPolicy", "would not serve MELLANOX_VISIBLE_DEVICES=0")
    assert "this host serves it by its own policy, /etc/devhook/policy.toml" in refused

    policy = cluster.node.path("/etc/devhook/policy.toml")
    policy.unlink()
    try:
        Pod(cluster, WHOLE, NCCL_IB_HCA="mlx5_1").await_event(
            "HostPolicy", "its own devhook, under the default"
        )
    finally:
        policy.touch()
    assert "HostPolicy" not in dict(whole.running().events())


@pytest.fixture
def wrapper(cluster):
    """`devhook install containerd`, with the packaged build, beside the agent."""
    node = cluster.node
    config = node.path("/etc/containerd/config.toml").read_text()
    node.set_policy('allow_namespaces = ["team-?"]\n')
    node.tool(PROGRAM, "install", "containerd")
    cluster.restart_runtime()
    yield
    survivor = Pod(cluster, WHOLE).running()
    assert "stays, and passes every call on" in node.tool(PROGRAM, "uninstall", "containerd").stdout
    assert node.path("/etc/containerd/config.toml").read_text() == config
    cluster.restart_runtime()
    assert "stays" in node.tool(PROGRAM, "uninstall", "containerd").stdout
    assert usable(survivor.exec()) == FIRST
    cluster.remove_pods()
    eventually(lambda: "stays" not in node.tool(PROGRAM, "uninstall", "containerd").stdout, "the pods to end")
    node.path("/etc/devhook/policy.toml").unlink()
    assert not node.path("/usr/local/libexec/devhook").exists()


@pytest.fixture
def ban_hooks(cluster):
    """Restarts containerd with a drop-in that bans hooks, and returns that file."""
    drop_in = cluster.node.path(name := "/etc/containerd/conf.d/validator.toml")

    def ban():
        cluster.node.write(name, VALIDATOR)
        cluster.restart_runtime()
        return drop_in

    yield ban
    if drop_in.exists():
        drop_in.unlink()
        cluster.restart_runtime()


def has_validator(cluster):
    return BAN in cluster.node.tool("containerd", "config", "default").stdout


def test_ban_on_hooks_that_containerd_ignores_is_ignored(chart, cluster, ban_hooks):
    if has_validator(cluster):
        pytest.skip("needs a containerd before 2.2")
    chart.apply({})

    ban_hooks()

    eventually(lambda: chart.fetch("/ready"), "the agent to connect again")
    assert Pod(cluster, WHOLE).running().hooks()
    assert "cannot tell whether" not in chart.log()


def test_ban_on_hooks_blocks_no_pod_and_is_reported_until_it_is_lifted(chart, cluster, ban_hooks):
    if not has_validator(cluster):
        pytest.skip("needs containerd 2.2 or later, in the directory that DEVHOOK_TEST_CONTAINERD names")
    chart.apply({})

    def assert_stands_aside():
        eventually(lambda: BAN in chart.log(), "the agent to name the key")
        for pod in (partial := Pod(cluster, PARTIAL), Pod(cluster, image=GPU_JOB)):
            assert pod.running().hooks() == []
            assert "Failed" not in pod.kubectl("describe", "pod", pod.name).stdout
        partial.await_event("DeviceWarning", "rdma_cm is missing")
        eventually(lambda: not chart.is_ready(), "the agent not to be ready")
        assert chart.devhook("doctor", "--engine=containerd", check=False).returncode == 1

    drop_in = ban_hooks()
    assert_stands_aside()
    eventually(lambda: BAN in cluster.kubectl("describe", "node").stdout, "an Event on the node")

    # containerd keeps the ban until it restarts, whatever its files tell a new agent.
    drop_in.unlink()
    cluster.kubectl("-n", NAMESPACE, "delete", "pod", chart.agents()[0]["metadata"]["name"])
    assert_stands_aside()

    cluster.restart_runtime()
    eventually(chart.is_ready, "the agent to be ready")
    assert "rdma_cm is missing" in Pod(cluster, PARTIAL).refusal()
    assert "it calls the hook" in chart.devhook("doctor", "--engine=containerd", check=False).stdout


def test_uninstall_leaves_the_node_as_it_was(chart, cluster):
    chart.uninstall()
    cluster.node.run("rm", "-rf", "/run/devhook", check=True)
    assert Pod(cluster, WHOLE).running().hooks() == []
    before = state_of(cluster)
    chart.apply({"enforce": False}, taint={"enabled": True})
    pod, plain = Pod(cluster, PARTIAL).running(), Pod(cluster).running()
    pod.await_event("DeviceWarning", "rdma_cm is missing")
    (hook,) = pod.hooks()
    assert plain.hooks() == [hook] and state_of(cluster) > before

    with cluster.without("/dev/infiniband/uverbs0"):
        eventually(lambda: cluster.get("node", "node1")["spec"].get("taints"), "the taint")
        chart.uninstall()

    assert state_of(cluster) == before and not cluster.get("node", "node1")["spec"].get("taints")
    everything = "all,configmaps,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings"
    eventually(
        lambda: not cluster.get(everything, "-A", "-l", "app.kubernetes.io/name=devhook").get("items"),
        "the chart's objects to go",
    )
    assert usable(pod.exec()) == {"uverbs1"}
    # As for a container that was created just before, and starts just after.
    cluster.node.run(*hook["args"], check=True)


def test_helm_rejects_a_mistake_in_the_policy_and_takes_the_values_for_openshift(chart, cluster):
    def rendered(*options):
        return chart.helm("template", chart.path, "--set=image.repository=devhook", *options, check=False)

    assert "memlock" in rendered("--set=policy.checks.memlock=refuze").stderr
    in_pool = '--set-json=pools.a={"nodeSelector": {}, "policy": {"enforse": true}}'
    assert "enforse" in rendered(in_pool).stderr and "maxNodes" in rendered("--set=taint.maxNodes=10%").stderr
    assert "--reset-then-reuse-values" in rendered("--set=taint=null,monitoring=null").stderr
    assert "in quotes" in rendered("--set-json=image.tag=20261229").stderr
    assert "image.repository" in chart.helm("template", chart.path, check=False).stderr
    manifests = rendered(
        "-n", "default", "-f", f"{chart.path}/values-openshift.yaml", "--set=policy.expect.rdma=8"
    )
    assert "securitycontextconstraints" in manifests.stdout and r"\"rdma\":8}" in manifests.stdout
    cluster.kubectl("create", "--dry-run=server", "-f", "-", stdin=manifests.stdout)
