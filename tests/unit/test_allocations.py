"""What the agent makes of the kubelet's checkpoint. tests/kubernetes has the real kubelet write one."""

import base64
import json

import pytest

from devhook.agent import allocations
from devhook.agent.messages import KUBELET, NRI
from devhook.model.allocation import Allocation

VARIABLE, FIRST, SECOND = "NVIDIA_VISIBLE_DEVICES", "GPU-AA", "GPU-bb"
BOTH = ("gpu-aa", "gpu-bb")
POD = NRI.Pod(uid="u")


@pytest.fixture
def allocate(tmp_path, monkeypatch):
    monkeypatch.setattr(allocations, "CHECKPOINT", str(tmp_path / "checkpoint"))

    def write(*ids, value=None, nodes=(), container="main", pod="u"):
        env = [{"key": VARIABLE, "value": value}] if value else []
        answer = KUBELET.Answer(env=env, nodes=[{"path": path} for path in nodes]).SerializeToString()
        entry = {"PodUID": pod, "ContainerName": container, "DeviceIDs": {"-1": ids}}
        entry["AllocResp"] = base64.b64encode(answer).decode() or None
        offered = {"a/gpu": [f"{FIRST}::0", f"{FIRST}::1", SECOND], "a/shared": ["0", "1"], "a/gone": None}
        offered["a/memory"] = [f"{FIRST}-megabyte-{number}" for number in range(999)]
        data = {"PodDeviceEntries": [entry], "RegisteredDevices": offered}
        (tmp_path / "checkpoint").write_text(json.dumps({"Data": data}))

    return write


def allocation(*values, known=None, **container):
    env = [f"{VARIABLE}={value}" for value in values]
    return (known or allocations.Allocations()).of(POD, NRI.Container(name="main", env=env, **container))


@pytest.mark.parametrize(
    ("value", "promised"), [(FIRST, "gpu-aa"), ("0", "gpu-aa"), (None, "gpu-aa"), (SECOND, "gpu-bb")]
)
def test_container_is_promised_what_the_plugins_variable_names_or_else_its_ids(allocate, value, promised):
    allocate(f"{FIRST}::1", value=value)

    found = allocation("all", value) if value else allocation()

    assert (found.promised, found.variables, found.offered) == ((promised,), (), ())


def test_variable_is_the_pods_own_unless_a_plugin_gave_this_container_that_value(allocate):
    allocate(FIRST, value=FIRST)
    assert allocation(FIRST, "all") == Allocation(("gpu-aa",), (VARIABLE,), ("gpu-aa",), BOTH)
    allocate(FIRST, value=FIRST, container="other")
    assert allocation(FIRST) == Allocation((), (VARIABLE,), ("gpu-aa",), BOTH)
    allocate(FIRST, value=FIRST, pod="another's")
    assert allocation(FIRST) == Allocation((), (VARIABLE,), (), BOTH)


def test_nothing_is_compared_for_nodes_alone_for_no_request_or_for_an_allocator(allocate):
    allocate("0000:19:00.0", nodes=["/dev/kfd"])
    sockets = [{"source": "/var/snap/kubelet/pod-resources/kubelet.sock"}]

    assert allocation() == allocation("none") == allocation("all", mounts=sockets) == Allocation()


def test_container_that_declines_its_gpu_is_promised_none(allocate):
    allocate(FIRST, value=FIRST)

    assert allocation(FIRST, "void") == allocation(FIRST, "none") == Allocation()


def test_variable_that_no_vendors_runtime_acts_on_takes_nothing(allocate):
    allocate(FIRST, pod="another's")

    assert (
        allocations.Allocations().of(POD, NRI.Container(env=["MELLANOX_VISIBLE_DEVICES=all"])) == Allocation()
    )


def test_without_a_device_plugin_the_cluster_offers_what_it_has_given_any_ordinary_container(allocate):
    known, every_device = allocations.Allocations(), {"devices": [{"allow": True}]}
    known.note(NRI.Container(linux={"devices": [{"path": "/dev/nvidia0"}], "resources": every_device}))
    assert allocation("all", known=known) == Allocation()

    known.note(NRI.Container(linux={"devices": [{"path": "/dev/nvidia1"}, {"path": "/dev/fuse"}]}))
    assert allocation("all", known=known) == Allocation((), (VARIABLE,), (), ("/dev/nvidia1",))


@pytest.mark.parametrize("text", ["", "[]", '{"Data": {"PodDeviceEntries": [{"PodUID": "u"}]}}'])
def test_checkpoint_that_is_not_understood_tells_nothing(allocate, tmp_path, text):
    (tmp_path / "checkpoint").write_text(text)

    assert allocation("all") == Allocation()
