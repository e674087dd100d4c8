"""The prolog and the health check, as slurmd runs them."""

import pytest

from tests.support.waiting import eventually

from .cluster import IDLE

UVERBS = "/dev/infiniband/uverbs1"


def drained(cluster, node):
    """The reason."""
    eventually(lambda: cluster.state(node)[0] == "drained", f"{node.name} to drain")
    return cluster.state(node)[1]


def in_service(cluster, node):
    # Slurm marks a resumed node with a star until it has answered.
    state, reason = cluster.state(node)
    return not state.startswith(("drain", "down")) and reason == IDLE[1]


@pytest.mark.parametrize(("kind", "options"), [("cluster", []), ("gres_cluster", ["--gres=nic:2"])])
def test_job_on_a_bad_node_moves_and_the_node_drains_until_mended(request, kind, options):
    cluster = request.getfixturevalue(kind)
    bad, good = cluster.nodes

    with bad.without(UVERBS):
        job = cluster.sbatch(*options, step=cluster.pyxis.srun(), MELLANOX_VISIBLE_DEVICES="all")
        node, output = cluster.finish(job)

        assert node is good and cluster.job(job, "RestartCnt") == ["1"]
        assert "uverbs0 opens" in output and "uverbs1 opens" in output
        bad.await_health_check()
        reason = drained(cluster, bad)
        assert reason.startswith("devhook: ") and "mlx5_1" in reason and "uverbs1" in reason

    bad.await_health_check()
    assert in_service(cluster, bad)
    assert cluster.submit(*cluster.pyxis.srun("-w", bad.name), MELLANOX_VISIBLE_DEVICES="all").returncode == 0


def test_prolog_names_a_faulty_gpu_and_only_for_a_job_that_has_it(cluster):
    bad = cluster.nodes[0]

    with bad.without("/dev/nvidia3"):
        assert cluster.submit("srun", "-w", bad.name, "--gpus=1", "true").returncode == 0
        assert in_service(cluster, bad)
        cluster.sbatch("-w", bad.name, "--gpus=4", step=["true"])

        assert "nvidia3" in drained(cluster, bad)


def test_health_check_drains_an_idle_node(cluster):
    bad, good = cluster.nodes

    with bad.without(UVERBS):
        bad.await_health_check()
        good.await_health_check()

    assert "uverbs1" in drained(cluster, bad) and in_service(cluster, good)


def test_gpu_that_cannot_be_asked_keeps_its_own_drain(cluster):
    """The simulated driver's NVML does not load. That holds up no drain for an adapter, as above."""
    node = cluster.nodes[0]

    with node.without("/dev/nvidia3"):
        node.await_health_check()
    node.await_health_check()

    assert "nvidia3" in drained(cluster, node)


@pytest.mark.parametrize("ours_first", [False, True], ids=["admin-first", "devhook-first"])
def test_admins_own_drain_is_untouched(cluster, ours_first):
    node = cluster.nodes[0]

    with node.without(UVERBS):
        if ours_first:
            node.await_health_check()
        cluster.slurm("scontrol", "update", f"nodename={node.name}", "state=drain", "reason=new fans")
        node.await_health_check()
        assert drained(cluster, node) == "new fans"

    node.await_health_check()
    assert cluster.state(node) == ("drained", "new fans")


@pytest.mark.parametrize("policy", ["[rdma\n", "[expect]\nnvidia = 40\n"], ids=["unreadable", "mistaken"])
def test_bad_policy_is_reported_and_drains_nothing(cluster, policy):
    for node in cluster.nodes:
        node.set_policy(policy)

    assert cluster.submit("srun", "-N2", "--gpus-per-node=1", "true").returncode == 0
    done = cluster.submit(*cluster.pyxis.srun("--gpus=1"), NVIDIA_VISIBLE_DEVICES="all")

    assert done.returncode != 0 and "policy" in done.stderr
    for node in cluster.nodes:
        node.await_health_check()
        assert in_service(cluster, node)


def test_report_only_drains_nothing(cluster):
    node = cluster.nodes[0]
    node.set_policy("enforce = false\n")

    with node.without(UVERBS):
        done = cluster.submit(*cluster.pyxis.srun("-w", node.name), MELLANOX_VISIBLE_DEVICES="all")
        node.await_health_check()

    assert done.returncode == 0 and "uverbs0 opens" in done.stdout
    assert in_service(cluster, node)


@pytest.mark.parametrize("crash", ["kill -SEGV $$", "exit 127", "echo Traceback >&2; exit 1"])
def test_crash_drains_nothing(cluster, crash):
    node, program = cluster.nodes[0], "/usr/lib/devhook/devhook"
    node.run("mount", "--bind", node.write("/srv/crash", f"#!/bin/sh\n{crash}\n", 0o755), program, check=True)
    try:
        assert cluster.submit("srun", "-w", node.name, "true").returncode == 0
        assert node.run("/usr/libexec/devhook/slurm-health", "--no-drain").returncode == 0
    finally:
        node.run("umount", program, check=True)

    assert in_service(cluster, node)


@pytest.mark.parametrize("works", [True, False])
def test_prolog_makes_a_node_that_the_job_could_not_or_else_drains(cluster, works):
    node, uvm = cluster.nodes[0], "/dev/nvidia-uvm"
    request = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute"}
    maker = f'#!/bin/sh\n[ "$(id -u)" = 0 ] && {str(works).lower()} && cp -a /dev/.kept {uvm}\n'
    node.write("/usr/bin/nvidia-modprobe", maker, 0o755)
    try:
        with node.without(uvm):
            job = cluster.sbatch("--gpus=1", step=cluster.pyxis.srun(), **request)
            ran_on, output = cluster.finish(job)
    finally:
        node.path("/usr/bin/nvidia-modprobe").unlink()

    assert "nvidia-uvm opens" in output and (ran_on is node) == works
    assert in_service(cluster, node) if works else "nvidia-uvm" in drained(cluster, node)


def test_line_for_node_health_check_only_says_the_fault(cluster):
    node = cluster.nodes[0]

    with node.without(UVERBS):
        done = node.run("/usr/libexec/devhook/slurm-health", "--no-drain")

    assert done.returncode == 1 and "uverbs1" in done.stdout and in_service(cluster, node)


def test_admins_request_for_a_reboot_is_not_cancelled(cluster):
    node = cluster.nodes[0]
    job = cluster.sbatch("-w", node.name, step=["sleep", "600"])
    eventually(node.path(f"{node.scratch}/{job}.out").exists, "the job that holds up the reboot")
    with node.without(UVERBS):
        node.await_health_check()
    cluster.slurm("scontrol", "reboot", "ASAP", node.name)
    try:
        node.await_health_check()

        assert "+REBOOT" in cluster.slurm("scontrol", "show", "node", node.name)
    finally:
        cluster.slurm("scontrol", "cancel_reboot", node.name)
