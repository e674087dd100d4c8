"""What the tasks of a step find in the container that they share."""

import re
from collections import defaultdict

import pytest

from tests.support.machine import USER
from tests.support.probed import LOG, TESTED, furnish
from tests.support.waiting import eventually

AUTO = {"NVIDIA_VISIBLE_DEVICES": "all", "MELLANOX_VISIBLE_DEVICES": "auto"}
ONE_GPU_EACH = ("--label", "--gpus-per-task=1")

either_dev = pytest.mark.parametrize(
    "dev", [{}, {"ENROOT_RESTRICT_DEV": "y"}], ids=["whole-dev", "restricted"]
)


def opened(output, kind):
    """For each task in turn, the numbers of the nodes of that kind that it can open."""
    tasks = defaultdict(set)
    for task, name, result in re.findall(r"(?m)^(\d+): node (?:infiniband/)?(\S+) (\w+)$", output):
        is_wanted = result == "opens" and re.fullmatch(rf"{kind}\d+", name)
        tasks[int(task)] |= {int(name.removeprefix(kind))} if is_wanted else set()
    return [tasks[task] for task in sorted(tasks)]


def assert_each_has_its_gpu_and_adapter(output, gpus):
    assert opened(output, "nvidia") == [{gpu} for gpu in gpus], output
    for gpu, adapters in zip(gpus, opened(output, "uverbs"), strict=True):
        assert gpu // 2 in adapters, output


def run(cluster, *options, **env):
    done = cluster.submit(*cluster.pyxis.srun(*options), **env)
    assert done.returncode == 0, done.stderr
    return done.stdout


def occupy_gpus(cluster, count):
    job = cluster.sbatch("-w", "node1", f"--gpus={count}", step=["sleep", "600"])
    eventually(lambda: cluster.job(job, "State") == ["RUNNING"], "the other job to start")


@either_dev
def test_four_tasks_each_open_their_own_gpu_and_its_adapter(cluster, dev):
    output = run(cluster, "-n4", *ONE_GPU_EACH, **AUTO, **dev)

    assert_each_has_its_gpu_and_adapter(output, [0, 1, 2, 3])


@either_dev
def test_four_tasks_with_adapters_as_a_gres(gres_cluster, dev):
    output = run(gres_cluster, "-n4", *ONE_GPU_EACH, "--gres=nic:2", **AUTO, **dev)

    assert_each_has_its_gpu_and_adapter(output, [0, 1, 2, 3])


@either_dev
def test_tasks_that_are_each_bound_to_an_adapter(socket_cluster, dev):
    binding = ("--gres=nic:2", "--tres-bind=gres/nic:closest", "--cpu-bind=map_cpu:0,1")

    output = run(socket_cluster, "-n2", *ONE_GPU_EACH, *binding, **AUTO, **dev)

    assert (opened(output, "nvidia"), opened(output, "uverbs")) == ([{0}, {2}], [{0}, {1}])


def test_tasks_that_are_bound_to_gpus_share_all_of_the_steps_adapters(gres_cluster):
    output = run(gres_cluster, "-n2", *ONE_GPU_EACH, "--gres=nic:2", **dict.fromkeys(AUTO, "all"))

    assert (opened(output, "nvidia"), opened(output, "uverbs")) == ([{0}, {1}], [{0, 1}] * 2)


@either_dev
def test_step_that_shares_its_node_with_another_job(cluster, dev):
    occupy_gpus(cluster, 1)

    output = run(cluster, "-w", "node1", "-n2", *ONE_GPU_EACH, **AUTO, **dev)

    assert_each_has_its_gpu_and_adapter(output, [1, 2])


def test_step_of_a_batch_job_whose_nodes_give_it_different_gpus(cluster):
    occupy_gpus(cluster, 2)
    shape = ("-N2", "--ntasks-per-node=2", "--gpus-per-task=1")

    job = cluster.sbatch(*shape, step=cluster.pyxis.srun("--label"), **AUTO, ENROOT_RESTRICT_DEV="y")

    assert_each_has_its_gpu_and_adapter(cluster.finish(job)[1], [2, 3, 0, 1])


def test_step_with_a_part_of_its_jobs_gpus(cluster):
    occupy_gpus(cluster, 1)
    step = cluster.pyxis.srun("--label", "-n2")

    job = cluster.sbatch(
        "-w", "node1", "-n3", "--gpus-per-task=1", step=step, **AUTO, ENROOT_RESTRICT_DEV="y"
    )

    assert_each_has_its_gpu_and_adapter(cluster.finish(job)[1], [1, 2])


def test_tasks_that_share_their_gpus_get_only_the_adapter_near_them(cluster):
    output = run(cluster, "--label", "-n2", "--gres=gpu:2", **AUTO, ENROOT_RESTRICT_DEV="y")

    assert (opened(output, "nvidia"), opened(output, "uverbs")) == ([{0, 1}] * 2, [{0}] * 2)


def test_variables_open_nothing_that_slurm_did_not_allocate(gres_cluster):
    stale = {"SLURM_JOB_GPUS": "0,1,2,3", "SLURM_STEP_NICS": "mlx4_0,mlx4_1"}
    request = dict.fromkeys(AUTO, "all")

    output = run(gres_cluster, "-n2", *ONE_GPU_EACH, **request, **stale, ENROOT_RESTRICT_DEV="y")

    assert (opened(output, "nvidia"), opened(output, "uverbs")) == ([{0}, {1}], [set(), set()])


def test_default_of_none_hides_the_ports_that_a_job_cannot_open(gres_cluster):
    gres_cluster.nodes[0].set_policy('[defaults]\nMELLANOX_VISIBLE_DEVICES = "none"\n')

    output = run(gres_cluster, "-w", "node1", "--gres=nic:1")

    assert "uverbs0 opens" in output and "shows mlx5_0" in output and "mlx5_1" not in output


@pytest.mark.parametrize("name", ["", "mine"], ids=["unnamed", "named"])
def test_why_finds_a_refusal_by_its_job(cluster, name):
    node = cluster.nodes[1]

    done = cluster.submit(*cluster.pyxis.srun("-w", node.name, name=name), MELLANOX_VISIBLE_DEVICES="mlx5_9")
    job = cluster.last_job()

    assert done.returncode != 0 and "mlx5_9" in done.stderr
    for asker in (USER, None):
        assert "mlx5_9" in node.devhook("why", job, user=asker).stdout
    elsewhere = cluster.login.devhook("why", job, user=USER)
    assert node.name in elsewhere.stdout + elsewhere.stderr
    assert cluster.state(node)[1] == "none"


def test_why_finds_a_task_of_an_array_by_the_name_that_squeue_gives_it(cluster):
    node = cluster.nodes[0]

    job = cluster.sbatch(
        "--array=3", "-w", node.name, step=cluster.pyxis.srun(), MELLANOX_VISIBLE_DEVICES="9"
    )
    eventually(lambda: cluster.job(job, "State") == ["FAILED"], "the job to fail")

    assert "no such device" in node.devhook("why", f"{job}_3", user=USER).stdout
    assert f"on {node.name}" in cluster.login.devhook("why", f"{job}_3", user=USER).stdout


def test_memlock_is_judged_by_the_submitters_limit(cluster):
    step = cluster.pyxis.srun("-w", "node1", script="ulimit -l")

    done = cluster.submit("prlimit", "--memlock=65536", *step, MELLANOX_VISIBLE_DEVICES="all")

    assert done.stdout == "64\n", done.stderr
    said = cluster.nodes[0].devhook("why", cluster.last_job(), user=USER).stdout
    assert "64 KiB" in said and "PropagateResourceLimitsExcept" in said


def test_a_step_is_tested_once_in_its_first_task(cluster):
    """Its libraries are stand-ins."""
    image = cluster.pyxis.another_image(
        cluster.machines, lambda *at: furnish(*at, "libibverbs.so.1", "libcuda.so.1")
    )
    command = cluster.pyxis.srun("-N1", "-n2", "--gpus-per-task=1", script=f"cat {LOG}", image=image)
    asking = {
        "NVIDIA_VISIBLE_DEVICES": "all",
        "MELLANOX_VISIBLE_DEVICES": "0",
        "ENROOT_ROOTFS_WRITABLE": "y",
        **TESTED,
    }

    done = cluster.submit(*command, **asking)
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == ["gpu 0 of 0"] * 2 + ["open mlx5_0"] * 2
    assert done.stderr.count("it was not tested: it is another task's") == 1

    done = cluster.submit(*command, **asking, STAND_IN="crash", STAND_IN_AT="cuInit")
    assert (
        done.returncode
        and "failed its test at the step `initialise`: it was killed by signal 11" in done.stderr
    )
