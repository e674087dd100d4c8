"""`why` on the login node, which has no record of its own."""

import json

from tests.support.machine import USER
from tests.support.schemas import SCHEMAS, conforms
from tests.support.waiting import eventually

ABSENT = {"MELLANOX_VISIBLE_DEVICES": "mlx5_9"}


def why(cluster, job, *options):
    return cluster.login.devhook("why", job, *options, user=USER)


def test_refusal_is_shown_with_its_node_and_remedy(cluster):
    cluster.submit(*cluster.pyxis.srun("-w", "node2"), **ABSENT)
    job = cluster.last_job()

    done = why(cluster, job)

    assert done.returncode == 0 and "on node2" in done.stdout
    assert "mlx5_9" in done.stdout and "\n    try: " in done.stdout
    assert [why(cluster, f"{job}.{step}").returncode for step in (0, 1)] == [0, 1]
    assert conforms(json.loads(why(cluster, job, "--json").stdout), SCHEMAS["why"])


def test_requeued_job_shows_the_fault_of_the_node_that_it_left(cluster):
    bad, good = cluster.nodes
    with bad.without("/dev/infiniband/uverbs1"):
        job = cluster.sbatch("--comment=mine", step=["true"])
        assert cluster.finish(job)[0] == good

    for machine, user in ((cluster.login, USER), (good, USER), (bad, USER), (bad, None)):
        said = machine.devhook("why", job, user=user).stdout
        assert "uverbs1 is missing" in said and "cannot start on node1" in said
    assert cluster.job(job, "Comment") == ["mine"]


def test_users_own_comment_stays_and_why_names_the_node(cluster):
    cluster.submit(*cluster.pyxis.srun("-w", "node2", "--comment=project=x"), **ABSENT)
    job = cluster.last_job()

    done = why(cluster, job)

    assert done.returncode == 1 and f"job {job} ran on node2" in done.stderr
    assert cluster.job(job, "Comment") == ["project=x"]


def test_other_part_of_a_heterogeneous_job_keeps_its_comment(cluster):
    first = cluster.pyxis.srun("-w", "node1")

    cluster.submit(*first, ":", "-w", "node2", "--comment=mine", "true", **ABSENT)
    last = int(cluster.last_job())

    assert "mine" in cluster.slurm("scontrol", "show", "job", str(last))
    assert "mlx5_9" in why(cluster, str(last - 1)).stdout


def test_only_the_refused_task_of_an_array_has_the_answer(cluster):
    script = 'export MELLANOX_VISIBLE_DEVICES=$((SLURM_ARRAY_TASK_ID / 2 * 9)); exec "$@"'
    job = cluster.sbatch("--array=0-2", step=["sh", "-c", script, "sh", *cluster.pyxis.srun(script="true")])
    eventually(lambda: cluster.slurm("squeue", "-h") == "", "the array to end", 90)

    assert [why(cluster, f"{job}_{task}").returncode for task in range(3)] == [1, 1, 0]


def test_step_ends_when_one_of_its_nodes_is_refused(cluster):
    cluster.nodes[1].set_policy('deny = ["mlx5_0"]\n')

    done = cluster.submit(*cluster.pyxis.srun("-N2", script="sleep 600"), MELLANOX_VISIBLE_DEVICES="mlx5_0")

    assert done.returncode and "on node2" in why(cluster, cluster.last_job()).stdout


def test_doctor_names_what_this_cluster_lacks(cluster):
    rows = cluster.nodes[0].json("doctor", "--engine=slurm")["findings"]

    remedies = [row["remedy"] for row in rows if row["subject"] == "slurm"]
    assert remedies[0] == "add PropagateResourceLimitsExcept=MEMLOCK to /etc/slurm/slurm.conf"
    assert all("LimitMEMLOCK" in remedy for remedy in remedies[1:])
