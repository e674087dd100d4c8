"""A step's shared container, and the faults for which a node is drained."""

import pytest

from devhook.inventory import Inventory
from devhook.model.target import Given
from devhook.policy import Policy
from devhook.records.holders import _slurm_job
from devhook.samples import gpu_node
from devhook.slurm.faults import examine
from devhook.snapshot import SnapshotHost
from tests.support.plans import chosen, plan_for

UNDER_SLURM = {"under_slurm": True, "under_enroot": True}
PER_TASK = {"SLURM_GPUS_PER_TASK": "1", "SLURM_NTASKS": "2"}


def first_task():
    host = gpu_node()
    for minor in (1, 2, 3):
        host.nodes[f"/dev/nvidia{minor}"]["denied"] = "cgroup"
    return host


@pytest.mark.parametrize("hooks", [frozenset(), frozenset(["98-nvidia.sh"])])
def test_container_holds_every_tasks_gpus_and_their_adapters(hooks):
    target = UNDER_SLURM | {"earlier_hooks": hooks}

    plan = plan_for(
        first_task(), target=target, nvidia="all", mellanox="auto", SLURM_STEP_GPUS="0,2", **PER_TASK
    )

    assert (chosen(plan), plan.warnings) == (["nvidia0", "nvidia2", "mlx5_0", "mlx5_1"], [])
    assert "/dev/nvidia2" in plan.nodes and bool(plan.files) != bool(hooks)


def test_auto_follows_the_steps_gpus_where_no_variable_names_them():
    target = UNDER_SLURM | {"given": Given(whole_dev=True)}

    assert chosen(plan_for(first_task(), target=target, mellanox="auto", SLURM_STEP_GPUS="0,2")) == [
        "mlx5_0",
        "mlx5_1",
    ]


@pytest.mark.parametrize("ids", ["", "1,2", "0,9", "GPU-5a3c"])
def test_unknown_allocation_is_planned_for_one_task_with_a_warning(ids):
    plan = plan_for(first_task(), target=UNDER_SLURM, nvidia="all", SLURM_STEP_GPUS=ids, **PER_TASK)

    assert chosen(plan) == ["nvidia0"] and [each.check for each in plan.findings] == ["step-allocation"]


@pytest.mark.parametrize(
    ("count", "groups", "names"),
    [
        ("1", [], ["nvidia0"]),
        ("4", [], [f"nvidia{n}" for n in range(4)]),
        ("2", ["1,2", "0,3"], ["nvidia0", "nvidia3"]),
    ],
)
def test_variable_with_only_the_first_tasks_gpu_is_made_up_for(count, groups, names):
    host = first_task().snapshot() | {"slurm_job": {"groups": groups}}

    plan = plan_for(host, target=UNDER_SLURM, nvidia="all", SLURM_STEP_GPUS="0", SLURM_GPUS_ON_NODE=count)

    assert (chosen(plan), plan.warnings) == (names, [])


def test_slurms_variables_mean_nothing_to_an_oci_container():
    assert chosen(plan_for(first_task(), nvidia="all", SLURM_STEP_GPUS="0,2", SLURM_JOB_ID="1")) == [
        "nvidia0"
    ]


def test_gpu_that_has_gone_refuses_under_enroots_own_hook_too():
    target = UNDER_SLURM | {"earlier_hooks": frozenset(["98-nvidia.sh"])}

    (problem,) = plan_for(gpu_node(), {"expect": {"nvidia": 5}}, target=target, nvidia="all").problems

    assert problem.check == "expect"


def faults(host, policy=None, job=None, with_expect=False):
    health = examine(Inventory(SnapshotHost(host.snapshot())), Policy(policy or {}), with_expect, job)
    return [fault.check for fault in health.faults]


@pytest.mark.parametrize(
    ("node", "job", "drains"),
    [
        ("infiniband/uverbs1", {}, True),
        ("nvidia1", {"SLURM_JOB_GPUS": "1,2"}, True),
        ("nvidia1", {"SLURM_JOB_GPUS": "0"}, False),
        ("nvidia1", {}, False),
        ("nvidia1", None, True),
        ("nvidia-uvm", {"SLURM_JOB_GPUS": "0"}, True),
    ],
)
def test_missing_node_drains_if_the_job_has_its_device(node, job, drains):
    host = gpu_node()
    del host.nodes[f"/dev/{node}"]

    assert faults(host, job=job) == ["device-node"] * drains


@pytest.mark.parametrize(
    ("policy", "drains_with_expect"),
    [
        ({"expect": {"mellanox": 8}}, True),
        ({"expect": {"link_gbps": 800}, "checks": {"link-degraded": "refuse"}}, True),
        ({"expect": {"active_ports": 8}, "checks": {"port-down": "refuse"}}, True),
        ({"rdma": {"issm": "required"}}, False),
        ({"nvidia": {"driver_root": "/wrong"}}, False),
        ({"checks": {"gpudirect": "refuse", "rdma-set-up": "refuse"}}, False),
    ],
)
def test_mistaken_policy_drains_no_healthy_node(policy, drains_with_expect):
    host = gpu_node()
    host.mellanox("0000:c0:00.0", link_layer="Ethernet", management=())
    host.remove("/sys/module/nvidia_peermem")

    assert faults(host, policy) == []
    assert bool(faults(host, policy, with_expect=True)) == drains_with_expect


@pytest.mark.parametrize(
    ("path", "job"),
    [
        ("0::/system.slice/slurmstepd.scope/job_26/step_0/user/task_0", "26"),
        ("4:devices:/slurm_node1/uid_1000/job_26/step_0", "26"),
        ("0::/hpc.slice/node1_slurmstepd.scope/job_26/step_0/user/task_0", "26"),
        ("0::/kubepods.slice/pod1/cri-abc.scope/system.slice/slurmstepd.scope/job_26/step_0", "26"),
        ("0::/system.slice/slurmstepd.scope/s8FRHNPT4KYQ00/step_0/user/task_0", "77"),
        ("0::/user.slice/user-1000.slice/user@1000.service/slurmstepd.scope/job_26", ""),
        ("0::/system.slice/sshd.service", ""),
    ],
)
def test_job_is_known_by_its_cgroup(path, job):
    assert _slurm_job(f"9:name=systemd:/\n{path}", claimed="77") == job
