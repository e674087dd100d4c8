"""The real Apptainer in a job. Each task has a container of its own."""

import pytest

from devhook.slurm.job_output import VOICES
from tests.support.apptainer import Apptainer
from tests.support.cases import QUIET_POLICY
from tests.support.oci import PROBE, nodes, refusal, shown
from tests.support.waiting import eventually

from .test_steps import AUTO, ONE_GPU_EACH, opened

ALL = {"MELLANOX_VISIBLE_DEVICES": "all"}
ONE_ADAPTER = ("srun", "-w", "node1", "--gres=nic:1")


@pytest.fixture(scope="module")
def installed(clusters):
    apptainers = [Apptainer(node) for node in clusters("gres-adapters").nodes]
    sif, _ = (each.sif() for each in apptainers)
    return apptainers[0], sif


@pytest.fixture
def site(gres_cluster, installed):
    for node in gres_cluster.nodes:
        node.set_policy(QUIET_POLICY)
    return gres_cluster


@pytest.fixture
def command(installed):
    apptainer, sif = installed
    return lambda *options, **more: apptainer.command(*options, **{"image": sif, **more})


def adapters(done):
    return {name for name in shown(done) if name.startswith("mlx")}


@pytest.mark.parametrize("options", [[], ["--contain"]], ids=["whole-dev", "contained"])
def test_job_with_one_adapter_of_two_sees_and_opens_only_that_one(site, command, options):
    done = site.submit(*ONE_ADAPTER, *command(*options), **ALL)

    found = {name: result for name, result in nodes(done).items() if not name.startswith(("nvidia", "dri"))}
    assert (found, adapters(done)) == ({"uverbs0": "opens", "rdma_cm": "opens"}, {"mlx5_0"})
    assert "devhook" not in done.stderr


def test_job_that_sets_no_variable_sees_a_port_that_does_not_open_until_policy_has_a_default(site, command):
    before = site.submit(*ONE_ADAPTER, *command())
    site.nodes[0].set_policy(f'{QUIET_POLICY}[defaults]\nMELLANOX_VISIBLE_DEVICES = "none"\n')
    after = site.submit(*ONE_ADAPTER, *command())

    assert (nodes(before)["uverbs1"], adapters(before)) == ("denied", {"mlx5_0", "mlx5_1"})
    assert (nodes(after)["uverbs0"], "uverbs1" in nodes(after), adapters(after)) == (
        "opens",
        False,
        {"mlx5_0"},
    )


@pytest.mark.parametrize("launcher", ["", "srun -n1", "srun -n2 --gpus-per-task=1 --gres=nic:1", "pyxis"])
@pytest.mark.parametrize("node", ["uverbs0", "rdma_cm", "uverbs1"])
def test_missing_node_refuses_only_the_job_whose_adapter_needs_it(site, command, node, launcher):
    argv = [*launcher.split(), *command(script="echo ran")]
    if launcher == "pyxis":
        argv = site.pyxis.srun("-n2", "--gpus-per-task=1", "--gres=nic:1", script="echo ran")
    bad, gate = site.nodes[0], f"{site.login.scratch}/go"
    waiting = ["sh", "-c", f'touch {gate}; while [ -e {gate} ]; do sleep 0.1; done; "$@"; true', "sh"]
    job = site.sbatch("-w", "node1", "-n2", "--gres=nic:1,gpu:2", step=[*waiting, *argv], **ALL)
    eventually(bad.path(gate).exists, "the prolog to pass")

    with bad.without(f"/dev/infiniband/{node}"):
        bad.path(gate).unlink()
        _, output = site.finish(job)

    if node == "uverbs1":
        assert "ran\n" in output and "devhook" not in output
    else:
        assert "ran\n" not in output and f"{node} is missing" in output
        assert f"{node} is missing" in site.login.devhook("why", job).stdout


def test_each_task_has_its_own_gpu_and_the_adapter_near_it(site, command):
    done = site.submit("srun", "-n4", *ONE_GPU_EACH, "--gres=nic:2", *command("--nv"), **AUTO)

    assert opened(done.stdout, "nvidia") == [{0}, {1}, {2}, {3}], done.stderr
    assert opened(done.stdout, "uverbs") == [{0}, {0}, {1}, {1}]


def test_tasks_that_share_a_container_each_find_their_adapter_in_it(site, command):
    # The container ends with the task that made it, so they wait for each other, as MPI's would.
    meet = "j=/tmp/$SLURM_JOB_ID; touch $j.$$; until [ $(ls $j.* | grep -c .) = 4 ]; do sleep 0.1; done"
    argv = command("--sharens", "--nv", script=f"{PROBE}{meet}")

    done = site.submit("srun", "-n4", *ONE_GPU_EACH, "--gres=nic:2", *argv, **AUTO)

    assert opened(done.stdout, "nvidia") == [{0}, {1}, {2}, {3}], done.stderr
    assert opened(done.stdout, "uverbs") == [{0, 1}] * 4


def test_adapter_on_the_other_socket_warns(site, command):
    near, far = (
        site.submit(*ONE_ADAPTER[:3], f"--gres=gpu:{count},nic:1", *command("--nv", script="true"), **AUTO)
        for count in (2, 3)
    )

    assert "[affinity]" not in near.stderr
    assert "it pairs nvidia2 with mlx5_0, on another NUMA node" in far.stderr and far.returncode == 0


def test_many_tasks_do_not_flood_their_user(site, command):
    argv = ["srun", "-N2", "-n8", "--gres=nic:1", *command(script="true")]

    done = site.submit(*argv, **ALL, NCCL_IB_DISABLE="1")

    assert done.returncode == 0 and 1 <= done.stderr.count("NCCL_IB_DISABLE:") <= VOICES
    assert not site.nodes[0].path(f"{site.login.scratch}/home/.cache").stat().st_mode & 0o022


def test_nor_do_the_ranks_that_mpirun_starts(site, command):
    ranks = 'for n in 0 1 2 3 4 5; do PMI_RANK=$n PMI_SIZE=6 "$@" & done; wait'
    step = ["sh", "-c", ranks, "sh", *command(script="true")]

    _, output = site.finish(site.sbatch("-N2", "--gres=nic:1", step=step, **ALL, NCCL_IB_DISABLE="1"))

    assert output.count("NCCL_IB_DISABLE:") == VOICES


def test_refusal_names_the_job(site, command):
    done = site.submit(*ONE_ADAPTER, *command(), MELLANOX_VISIBLE_DEVICES="mlx5_1")

    assert f"job {site.last_job()}.0 of tester on node1" in refusal(done)
