"""Every container is checked, whatever gave it a device and whenever it started, and each finding is told."""

import json
import re
import time

import pytest

from tests.support.oci import usable
from tests.support.routes import plugin_nodes
from tests.support.waiting import eventually

from .chart import PLAIN
from .cluster import GPU, GPU_CLASS, PARTIAL, WHOLE, Pod
from .images import GPU_JOB

TOO_LATE = "which would have refused its start"
# Each is written as the hook writes it.
WARNINGS = """
import sys, time
from devhook.errors import Problem
from devhook.records.messages import record_warnings
for number in range(500):
    record_warnings({"container": sys.argv[1]}, "", [Problem("burst", str(number), "")])
    time.sleep(0.01)
"""


@pytest.fixture
def other_plugin(chart, cluster):
    chart.apply(PLAIN)
    node = cluster.node
    node.write("/var/log/other-plugin.log", "")
    node.start("other-plugin", node.python, "-B", f"{node.repo}/tests/standins/nri_plugin.py")
    eventually(lambda: "Synchronize" in node.log("other-plugin"), "the other plugin to connect")
    yield
    node.stop("other-plugin")


@pytest.mark.parametrize("way", ["ADD_NODES", "ADD_CDI"])
def test_device_that_another_plugin_adds_is_checked_though_no_variable_is_set(
    chart, cluster, other_plugin, way
):
    values = {"whole": plugin_nodes(1), "partial": plugin_nodes(1)[:1]}
    if way == "ADD_CDI":
        if " 1." in cluster.node.tool("containerd", "--version").stdout:
            pytest.skip("needs containerd 2, to take a CDI device from a plugin")
        edits = {name: {"deviceNodes": [{"path": path} for path in paths]} for name, paths in values.items()}
        devices = [{"name": name, "containerEdits": each} for name, each in edits.items()]
        spec = {"cdiVersion": "0.5.0", "kind": "example.com/adapter", "devices": devices}
        cluster.node.write("/run/cdi/example.json", json.dumps(spec))
        values = {name: [f"example.com/adapter={name}"] for name in values}

    whole, partial = (Pod(cluster, **{way: " ".join(each)}) for each in values.values())

    assert "rdma_cm is missing" in partial.refusal()
    assert usable(whole.running().exec()) == {"uverbs1", "rdma_cm"}
    assert (chart.holders()[whole.name], whole.events()) == (["mlx5_1"], [])


def test_pod_that_takes_gpus_by_the_runtime_class_is_compared_with_its_allocation(chart, cluster):
    chart.apply(PLAIN)
    fair = Pod(cluster, GPU, image=GPU_JOB, runtime=GPU_CLASS)
    unasked = Pod(cluster, image=GPU_JOB, runtime=GPU_CLASS)
    greedy = Pod(cluster, GPU, runtime=GPU_CLASS, NVIDIA_VISIBLE_DEVICES="all")

    (warning,) = unasked.await_event("DeviceWarning", "[over-allocation]")
    assert "it takes nvidia0, nvidia1, nvidia2, nvidia3 that the pod was not allocated" in warning
    greedy.await_event("DeviceWarning", "beyond the 1 that the pod was allocated")
    assert (fair.running().events(), len(chart.holders()[fair.name])) == ([], 1)


def test_pod_that_requests_a_gpu_with_no_runtime_class_is_told_to_set_one(chart, cluster):
    chart.apply(PLAIN)

    for pod in (Pod(cluster, GPU), Pod(cluster, GPU, NVIDIA_VISIBLE_DEVICES="all")):
        pod.await_event("DeviceRefusal", "is missing in the container; try: set runtimeClassName to nvidia")
        assert pod.name not in chart.holders()


def test_doctor_the_condition_and_new_pods_agree_on_libraries_of_another_version(chart, cluster):
    chart.apply(PLAIN)
    version = cluster.node.path("/sys/module/nvidia/version")
    loaded, mismatch = version.read_text(), "libcuda is version 550.54.15, and the loaded driver is 570.86.15"
    assert "podman" not in chart.devhook("doctor").stdout

    version.write_text("570.86.15\n")
    try:
        doctor = chart.devhook("doctor", check=False)
        Pod(cluster, GPU, runtime=GPU_CLASS).await_event("DeviceRefusal", mismatch)
        eventually(lambda: cluster.condition()["status"] == "True", "the condition")
        assert (
            doctor.returncode == 1
            and mismatch in doctor.stdout
            and mismatch in cluster.condition()["message"]
        )
    finally:
        version.write_text(loaded)
    eventually(lambda: cluster.condition()["status"] == "False", "the condition to clear")


def test_no_warning_of_a_burst_is_lost_and_an_api_server_that_sheds_load_is_spared(chart, cluster):
    chart.apply(PLAIN)
    pod, began = Pod(cluster, WHOLE).running(), time.monotonic()

    cluster.node.run(cluster.node.python, "-B", "-c", WARNINGS, pod.container, check=True)

    eventually(lambda: len(pod.events()) == 500, "an Event for each", 120)
    metrics = cluster.kubectl("get", "--raw=/metrics").stdout
    (rejected,) = re.findall(r'(?m)^apiserver_request_total\{code="429".*resource="events".* (\d+)$', metrics)
    assert int(rejected) <= time.monotonic() - began


def test_agent_that_hangs_is_restarted_and_then_checks_what_has_started_meanwhile(chart, cluster):
    chart.apply(PLAIN)
    before = Pod(cluster, WHOLE).running()

    chart.signal("STOP")
    whole, partial, plain = Pod(cluster, WHOLE), Pod(cluster, PARTIAL), Pod(cluster)
    greedy = Pod(cluster, image=GPU_JOB, runtime=GPU_CLASS)
    assert [pod.running().hooks() for pod in (whole, partial, plain, greedy)] == [[]] * 4
    eventually(lambda: chart.agents()[0]["status"]["containerStatuses"][0]["restartCount"], "a restart", 90)

    assert TOO_LATE in partial.await_event("DeviceWarning", "rdma_cm is missing")[0]
    greedy.await_event("DeviceWarning", "[over-allocation]")
    eventually(lambda: chart.holders().get(whole.name) == ["mlx5_0"], "the whole one to be listed")
    assert before.events() == whole.events() == plain.events() == []
    assert (chart.gauge("containers_started_unchecked"), chart.gauge("containers_unchecked")) == (3, 0)
    assert partial.status()["restartCount"] == 0

    cluster.remove_pods()
    eventually(lambda: not chart.gauge("containers_started_unchecked"), "the count to fall")


def test_second_agent_fails_no_creation(chart, cluster):
    """As during an upgrade. This one runs on the host, from source."""
    chart.apply(PLAIN)
    node = cluster.node
    node.start("agent", node.python, "-B", "-m", "devhook", "agent", "--listen=9480")
    try:
        eventually(lambda: chart.fetch("/ready", "127.0.0.1:9480"), "it to connect")
        pod = Pod(cluster, GPU, runtime=GPU_CLASS).running()
        assert len(pod.hooks()) == 1 and "Failed" not in pod.kubectl("describe", "pod", pod.name).stdout

        chart.uninstall()
        assert "rdma_cm is missing" in Pod(cluster, PARTIAL).refusal()
    finally:
        node.stop("agent")


def test_pods_from_before_the_chart_are_checked_and_told_what_they_did_not_get(chart, cluster):
    chart.apply(PLAIN)
    hooked = Pod(cluster, GPU, runtime=GPU_CLASS).running()
    chart.uninstall()
    jailed = Pod(
        cluster,
        WHOLE,
        command="busybox mkdir /jail; busybox cp -a /bin /jail; exec busybox chroot /jail sleep 9999",
    ).running()
    unserved = Pod(cluster, namespace="team-a", MELLANOX_VISIBLE_DEVICES="0").running()

    chart.apply(PLAIN | {"allow_namespaces": ["team-a"]})

    assert TOO_LATE in unserved.await_event("DeviceWarning", "uverbs0 is missing in the container")[0]
    eventually(lambda: {hooked.name, jailed.name} <= chart.holders().keys(), "the others to be listed")
    assert (
        unserved.name not in chart.holders()
        and hooked.events() == jailed.events() == []
        and usable(unserved.exec()) == set()
    )
