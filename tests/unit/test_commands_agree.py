"""Cases in which the commands could easily say different things."""

import json

import pytest

from devhook.samples import VGPU_UUIDS, gpu_node, six_adapters, vgpu
from tests.support.plans import chosen, plan_for


def test_list_names_the_node_that_every_vgpu_lacks(devhook, saved):
    host = vgpu()
    del host.nodes["/dev/vfio/vfio"]

    out = devhook("list", saved(host))[1]

    assert "/dev/vfio/vfio is missing" in out and "kubelet" not in out and out.count("broken") == 2


@pytest.mark.parametrize(
    ("policy", "name"),
    [
        ({"deny": ["nvidia0"]}, VGPU_UUIDS[0]),
        ({"vfio": {"mdev": False}}, VGPU_UUIDS[0]),
        ({}, "0000:60:00.0"),
    ],
)
def test_list_and_plan_both_say_withheld(devhook, saved, policy, name):
    host = vgpu()
    host.vfio_device(host.function("0000:60:00.0", "10de:20b0", "0x030200", "vfio-pci"), 9)
    host.policy = policy

    (device,) = (
        d for d in json.loads(devhook("list", "--json", saved(host))[1])["devices"] if d["name"] == name
    )
    problems = json.loads(devhook("plan", "--json", f"VFIO_VISIBLE_DEVICES={name}", saved(host))[1])[
        "problems"
    ]

    assert device["status"] == "denied" and device["faults"] == problems
    assert problems[0]["problem"].startswith("it is withheld")


@pytest.mark.parametrize(
    ("gpus", "adapters", "share"),
    [
        ("0", "9", "not get the whole RDMA device in MELLANOX_VISIBLE_DEVICES=9 ('9': no such device)"),
        ("0,1,7", "0", "get 2 of the 3 GPUs in NVIDIA_VISIBLE_DEVICES=0,1,7 ('7': no such device)"),
        (
            "0,7",
            "0,1,9",
            "get 1 of the 2 GPUs in NVIDIA_VISIBLE_DEVICES=0,7 and get 2 of the 3 RDMA devices in",
        ),
    ],
)
def test_refusal_counts_each_family_by_itself(gpus, adapters, share):
    assert (
        plan_for(gpu_node(), nvidia=gpus, mellanox=adapters).refusal().summary.startswith(f"it would {share}")
    )


@pytest.mark.parametrize(
    ("value", "names", "reading"),
    [
        ("^mlx5_0,mlx5_1", ["mlx5_1"], "not the whole list as in NCCL"),
        ("0,^0", [], "both names and excludes mlx5_0"),
        ("0,^mlx5_0", [], "both names and excludes mlx5_0"),
        ("0,none", [], "`none` wins"),
        ("none,bogus", [], "`none` wins"),
    ],
)
def test_list_that_can_be_misread_warns_of_how_it_was_read(value, names, reading):
    plan = plan_for(six_adapters(), mellanox=value)

    assert chosen(plan) == names and [reading in warning for warning in plan.warnings] == [True]


@pytest.mark.parametrize("value", ["0-3,^1", "all,^1", "^0,^1", "none", "0 1"])
def test_plain_list_draws_no_warning(value):
    assert plan_for(six_adapters(), mellanox=value).warnings == []


def test_node_that_a_start_would_make_is_a_warning_everywhere(devhook, saved):
    host = gpu_node()
    del host.nodes["/dev/nvidia-uvm"]
    commands = [("plan", "NVIDIA_VISIBLE_DEVICES=0"), ("doctor",)]
    assert [devhook(*command, saved(host))[0] for command in commands] == [1, 1]

    host.files["/usr/bin/nvidia-modprobe"] = ""

    for command in (*commands, ("list",)):
        status, out, _ = devhook(*command, saved(host))
        assert status == 0 and "a start will make it" in out


def test_snapshot_keeps_a_read_error(devhook, saved, tmp_path):
    host = six_adapters().snapshot() | {"errors": {"/sys/class/infiniband_mad/umad1/ibdev": 5}}
    (tmp_path / "first.json").write_text(json.dumps(host))
    (tmp_path / "second.json").write_text(devhook("snapshot", "--host", tmp_path / "first.json")[1])

    status, out, _ = devhook("plan", "MELLANOX_VISIBLE_DEVICES=1", "--host", tmp_path / "second.json")

    assert status == 1 and "umad1/ibdev: Input/output error (EIO)" in out
