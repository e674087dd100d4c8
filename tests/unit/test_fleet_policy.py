"""Policy for a fleet: policy.d, defaults, and a roll-out that only reports."""

import json
import os
from pathlib import Path

import pytest

from devhook import policy as policies
from devhook.errors import BadInput
from devhook.model.spec import Given
from devhook.policy import load_policy
from devhook.samples import VGPU_UUIDS, gpu_node, six_adapters, vgpu
from tests.support.plans import chosen, given, plan_for, refused

REPORT_ONLY = {"enforce": False}


@pytest.fixture
def etc(tmp_path, monkeypatch):
    monkeypatch.setattr(policies, "POLICY_PATH", str(tmp_path / "policy.toml"))
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "GPU07.example", "", "", "x86_64")))
    (tmp_path / "policy.d").mkdir()

    def write(**files):
        for name, text in files.items():
            Path(tmp_path, "policy.toml" if name == "main" else f"policy.d/{name}.toml").write_text(text)

    return write


def test_files_are_merged_in_name_order_key_by_key(etc, tmp_path):
    etc(
        main='deny = ["mlx5_0"]\n[expect]\nmellanox = 2\nnvidia = 4',
        b='hosts = ["cpu*", "gpu0[0-9]"]\ndeny = ["mlx5_1"]\nexpect.mellanox = 8',
        a="expect.mellanox = 6\nexpect.rdma = 1",
        c='hosts = ["cpu*"]\nexpect.nvidia = "a mistake"',
    )
    (tmp_path / "policy.d/z.toml.rpmsave").write_text("broken")

    policy = load_policy()

    assert policy.deny == {"mlx5_1"}
    assert [policy.expect[key] for key in ("mellanox", "nvidia", "rdma")] == [8, 4, 1]


@pytest.mark.parametrize(
    ("pattern", "applies"),
    [
        *((each, True) for each in ("gpu[01-16]", "cpu1,gpu[03,07]", "g*[05-08].example", "gpu0[579]")),
        *((each, False) for each in ("gpu[08-16]", "gpu[1-16]", "gpu0[10-17]", "cpu[01-16]")),
    ],
)
def test_hosts_may_be_written_as_slurm_writes_them(etc, pattern, applies):
    etc(gpu=f'hosts = ["{pattern}"]\ndeny = ["mlx5_1"]')

    assert bool(load_policy().deny) == applies


@pytest.mark.parametrize("text", ["broken", "expect.nvidia = true", 'hosts = "gpu*"', "expect = 1"])
def test_error_names_its_file(etc, text):
    etc(main="enforce = true", bad=text)

    with pytest.raises(BadInput, match=r"policy\.d/bad\.toml: "):
        load_policy()


def test_doctor_says_which_file_set_each_value(etc, devhook, tmp_path):
    etc(main="enforce = false\nexpect.mellanox = 2", gpu="expect.mellanox = 6")

    rows = json.loads(devhook("doctor", "--json", "--host=six-adapters")[1])["findings"]

    assert {row["finding"] for row in rows} >= {
        f"enforce = false, from {tmp_path}/policy.toml",
        f"expect.mellanox = 6, from {tmp_path}/policy.d/gpu.toml",
    }


def test_report_only_gives_what_is_whole_and_says_what_would_refuse():
    host = six_adapters()
    del host.nodes["/dev/infiniband/umad1"]

    plan = plan_for(host, REPORT_ONLY, mellanox="1,9", DEVHOOK_STRICT="1")

    assert given(plan) == {"uverbs1", "issm1", "rdma_cm"}
    assert ["would refuse the start" in warning for warning in plan.warnings] == [True, True]


def test_report_only_lifts_no_limit():
    host = gpu_node()
    host.nodes["/dev/infiniband/uverbs1"]["denied"] = "cgroup"
    unknowable = host.mig(0, gi=1)
    host.nvml.clear()

    plan = plan_for(host, REPORT_ONLY | {"deny": ["mlx5_0", unknowable]}, mellanox="0,1", nvidia="0")

    assert not {name for name in given(plan) if name.startswith(("uverbs", "umad", "nvidia-cap"))}
    assert plan.grants[-1].edits.hidden == ("mlx5_0", "mlx5_1") and not plan.grants[-1].held
    assert not given(plan_for(host, REPORT_ONLY, target={"namespace": "a"}, mellanox="0"))
    assert "70" not in given(plan_for(vgpu(), REPORT_ONLY | {"vfio": {"mdev": False}}, vfio=VGPU_UUIDS[0]))


def test_report_only_does_not_hide_a_fault_from_doctor(devhook, saved):
    host = six_adapters()
    del host.nodes["/dev/infiniband/umad1"]
    host.policy = REPORT_ONLY

    assert devhook("doctor", saved(host))[0] == 1


def default(value, **more):
    return {"defaults": {"MELLANOX_VISIBLE_DEVICES": value}, **more}


@pytest.mark.parametrize(
    ("env", "target", "names"),
    [
        ({}, {}, ["mlx5_0", "mlx5_1"]),
        ({"mellanox": ""}, {}, []),
        ({"mellanox": "void"}, {}, []),
        ({"rdma": "1"}, {}, ["mlx5_1"]),
        ({}, {"namespace": "a"}, []),
    ],
)
def test_default_is_for_a_variable_that_is_unset_and_could_be_set(env, target, names):
    plan = plan_for(gpu_node(), default("all"), target=target, **env)

    assert (chosen(plan), plan.warnings) == (names, [])


def test_default_of_none_hides_only_what_does_not_open():
    host = gpu_node()
    host.nodes["/dev/infiniband/uverbs1"]["denied"] = "cgroup"
    target = {"given": Given(whole_dev=True)}

    assert plan_for(host, default("none"), target=target).grants[0].edits.hidden == ("mlx5_1",)
    assert plan_for(host, target=target, mellanox="none").grants[0].edits.hidden == ("mlx5_0", "mlx5_1")
    assert not plan_for(host, {"defaults": {"NVIDIA_VISIBLE_DEVICES": "none"}}).grants
    assert "uverbs0" in given(plan_for(host, default("none"), nvidia="0", NVIDIA_MOFED="enabled"))


def test_default_of_auto_gives_a_container_with_no_gpu_nothing():
    plan = plan_for(gpu_node(), default("auto"))

    assert (given(plan), plan.warnings) == (set(), [])
    assert chosen(plan_for(gpu_node(), default("auto"), nvidia="2")) == ["nvidia2", "mlx5_1"]


@pytest.mark.parametrize("value", ["all", "9", "auto"])
def test_default_by_itself_only_warns(value):
    host = gpu_node()
    del host.nodes["/dev/infiniband/uverbs0"]
    policy = default(value, rdma={"topology_file": "/missing"})

    assert plan_for(host, policy, nvidia="0").warnings and not plan_for(host, policy, nvidia="0").problems
    assert refused(plan_for(host, default("none"), mellanox="0"))


def test_default_gives_the_gpus_that_enroots_own_hook_was_not_asked_for():
    target = {"under_enroot": True, "stock_hooks": frozenset(["nvidia"])}

    plan = plan_for(gpu_node(), {"defaults": {"NVIDIA_VISIBLE_DEVICES": "0"}}, target=target)

    assert "nvidia0" in given(plan) and plan.edits.files
