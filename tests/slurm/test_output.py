"""What a job's user is told, with no configuration for it."""

import pytest

from tests.support.waiting import eventually

WARNS = {"MELLANOX_VISIBLE_DEVICES": "0", "NCCL_IB_HCA": "mlx5_1"}
WARNING = "NCCL_IB_HCA: it names mlx5_1"


@pytest.mark.parametrize("launcher", [[], ["salloc", "-N2", "-n4"]], ids=["srun", "salloc"])
def test_warning_reaches_srun_once_for_each_node(cluster, launcher):
    done = cluster.submit(*launcher, *cluster.pyxis.srun("-N2", "-n4", script="sleep 1; echo ran"), **WARNS)

    assert (done.returncode, done.stdout) == (0, "ran\n" * 4)
    assert [done.stderr.count(f"on {node.name}, {WARNING}") for node in cluster.nodes] == [1, 1], done.stderr


def test_warning_reaches_the_user_of_a_job_that_ends_at_once(cluster):
    runs = [cluster.submit(*cluster.pyxis.srun(script="true"), **WARNS) for _ in range(5)]

    assert [done.stderr.count(WARNING) for done in runs] == [1] * 5


def test_warning_reaches_a_batch_jobs_output(cluster):
    _, output = cluster.finish(cluster.sbatch(step=cluster.pyxis.srun(script="echo ran"), **WARNS))

    assert output.count(WARNING) == 1 and "ran\n" in output


def test_prologs_reason_reaches_srun(cluster):
    bad = cluster.nodes[0]

    with bad.without("/dev/infiniband/uverbs1"):
        done = cluster.submit("srun", "-w", bad.name, "true")

    assert done.returncode and "uverbs1 is missing" in done.stderr and f"start on {bad.name}" in done.stderr


def test_slow_port_that_refuses_jobs_drains_its_node_and_they_run_elsewhere(cluster):
    bad, good = cluster.nodes
    rate = bad.path("/sys/class/infiniband/mlx5_1/ports/1/rate")
    healthy = rate.read_text()
    for node in cluster.nodes:
        node.set_policy('expect.link_gbps = 200\nchecks.link-degraded = "refuse"\n')
    rate.write_text("50 Gb/sec (1X HDR)\n")
    try:
        jobs = [cluster.sbatch(step=cluster.pyxis.srun(), MELLANOX_VISIBLE_DEVICES="all") for _ in range(3)]

        assert [cluster.finish(job)[0] for job in jobs] == [good] * 3
        assert "runs at 50 of the 200" in cluster.state(bad)[1]
    finally:
        rate.write_text(healthy)


def test_running_job_is_told_in_its_output_of_a_link_that_goes_down(cluster):
    node = cluster.nodes[0]
    state, gate = node.path("/sys/class/infiniband/mlx5_1/ports/1/state"), "/sys/class/infiniband/mlx5_1/done"
    script = f"until [ -e {gate} ]; do sleep 0.2; done; sleep 1"
    job = cluster.sbatch(
        "-w", node.name, step=cluster.pyxis.srun(script=script), MELLANOX_VISIBLE_DEVICES="1"
    )
    eventually(lambda: node.json("ps")["containers"], "the job to start")

    state.write_text("1: DOWN\n")
    try:
        node.await_health_check()
    finally:
        state.write_text("4: ACTIVE\n")
        node.path(gate).touch()
    _, output = cluster.finish(job)
    node.path(gate).unlink()

    assert output.count("during this job") == 1 and "(mlx5_1): its port 1 is not active" in output
