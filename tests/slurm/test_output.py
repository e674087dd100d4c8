"""What a job's user is told, with no configuration for it."""

import pytest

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
