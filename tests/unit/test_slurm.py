"""A step's shared container, and the faults for which a node is drained."""

import pytest

from devhook.families.allocation import ids_on_node
from devhook.health import examine
from devhook.inventory import Inventory
from devhook.model.target import Given
from devhook.policy import Policy
from devhook.records.holders import _slurm_job
from devhook.samples import SimulatedHost, gpu_node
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
    ("count", "ids", "names"),
    [
        ("1", "", ["nvidia0"]),
        ("4", "", [f"nvidia{n}" for n in range(4)]),
        ("2", "0,3", ["nvidia0", "nvidia3"]),
    ],
)
def test_variable_with_only_the_first_tasks_gpu_is_made_up_for(count, ids, names):
    host = first_task().snapshot() | {"slurm_job": {"gpu": ids}}

    plan = plan_for(host, target=UNDER_SLURM, nvidia="all", SLURM_STEP_GPUS="0", SLURM_GPUS_ON_NODE=count)

    assert (chosen(plan), plan.warnings) == (names, [])


def step_plan(host, conf, jobs, denied, **request):
    host.write("/etc/slurm", **{"gres.conf": conf})
    for node in denied.split():
        host.nodes[f"/dev/{node}"]["denied"] = "cgroup"
    snapshot = host.snapshot() | {"slurm_job": jobs}
    return plan_for(snapshot, target=UNDER_SLURM, SLURMD_NODENAME="gpu07", **request)


TWO_TASKS = {"nvidia": "all", "SLURM_STEP_GPUS": "0", "SLURM_GPUS_ON_NODE": "2", **PER_TASK}


@pytest.mark.parametrize(
    ("conf", "denied", "minors"),
    [
        ("Name=gpu File=/dev/nvidia[0,3]\nName=gpu File=/dev/nvidia[1-2]", "nvidia1 nvidia2 nvidia3", [0, 3]),
        ("name=gpu file=/dev/nvidia[1-3]  # 0 is for the display", "nvidia2 nvidia3", [0, 1, 2]),
        (
            "NodeName=gpu[01-06] Name=gpu File=/dev/nvidia[0-3]\n"
            "NodeName=cpu1,gpu[07-16] Name=gpu File=/dev/nvidia[2-3,0-1]",
            "nvidia0 nvidia1 nvidia3",
            [2, 3],
        ),
    ],
    ids=["reordered", "one-left-out", "by-node"],
)
def test_ids_count_the_files_in_gres_conf(conf, denied, minors):
    plan = step_plan(gpu_node(), conf, {"gpu": "0,1"}, denied, **TWO_TASKS)

    assert (chosen(plan), plan.warnings) == ([f"nvidia{n}" for n in minors], [])


def test_detected_gpus_are_counted_in_either_order():
    host = SimulatedHost()
    host.nvidia_driver()
    for bus, minor in enumerate((0, 2, 1, 3)):
        host.gpu(f"0000:1{bus}:00.0", minor=minor)

    plan = step_plan(host, "AutoDetect=nvml", {"gpu": "0,1"}, "nvidia1 nvidia2 nvidia3", **TWO_TASKS)

    assert chosen(plan) == ["nvidia0", "nvidia2", "nvidia1"]


def test_controllers_answer_is_read_for_this_job_and_node():
    shown = """JobId=8 ArrayJobId=7
     Nodes=gpu07 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:2)
JobId=7 ArrayJobId=7
   NumNodes=3 JOB_GRES=gpu:6
     Nodes=gpu06 CPU_IDs=0-1 Mem=0 GRES=gpu:2(IDX:1-2)
     Nodes=gpu[07,09] CPU_IDs=0-1 Mem=0 GRES=nic:2(IDX:0-1),gpu:a100-sxm:1(IDX:0),gpu:t4:1(IDX:3)"""

    assert ids_on_node(shown, "7", "gpu07") == {"nic": "0,1", "gpu": "0,3"}


@pytest.mark.parametrize(
    ("gpus", "denied", "checks"), [(1, "nvidia-caps/nvidia-cap13", ["step-allocation"]), (2, "nvidia1", [])]
)
def test_tasks_on_instances_of_one_gpu_draw_a_warning_if_they_are_parted(gpus, denied, checks):
    host = SimulatedHost()
    host.nvidia_driver()
    for bus in range(gpus):
        host.gpu(f"0000:1{bus}:00.0")
    host.mig(0, 0), host.mig(0, 1)

    assert [each.check for each in step_plan(host, "", {}, denied, **TWO_TASKS).findings] == checks


NEAR_CORES = "".join(f"Name=nic File=/dev/infiniband/uverbs{n} Cores={n}\n" for n in (0, 1))
BOTH = ["mlx5_0", "mlx5_1"]


@pytest.mark.parametrize(
    ("conf", "jobs", "request_", "names", "checks"),
    [
        (NEAR_CORES, {"nic": "0,1"}, "all", BOTH, []),
        (NEAR_CORES, {"nic": "0,1"}, "auto", BOTH, []),
        (NEAR_CORES, {"nic": "0,1"}, "0,1", BOTH, []),
        (NEAR_CORES, {"nic": "0"}, "all", ["mlx5_0"], []),
        (NEAR_CORES, {}, "all", ["mlx5_0"], ["step-allocation"]),
        ("Name=nic File=/dev/infiniband/uverbs[0-1]", {"nic": "0,1"}, "all", ["mlx5_0"], []),
    ],
)
def test_container_holds_the_adapters_that_are_bound_to_other_tasks(conf, jobs, request_, names, checks):
    request = {"nvidia": "0", "mellanox": request_, "SLURM_STEP_NICS": "mlx4_0"}

    plan = step_plan(gpu_node(), conf, jobs, "infiniband/uverbs1", **request)

    assert (chosen(plan)[1:], [each.check for each in plan.findings]) == (names, checks)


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


@pytest.mark.parametrize(("ids", "drains"), [("0", True), ("3", False)])
def test_prolog_counts_the_jobs_gpus_as_gres_conf_does(ids, drains):
    host = gpu_node()
    host.write("/etc/slurm", **{"gres.conf": "Name=gpu File=/dev/nvidia[3,0-2]"})
    del host.nodes["/dev/nvidia3"]

    assert faults(host, job={"SLURM_JOB_GPUS": ids}) == ["device-node"] * drains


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
