"""OCI containers in a job: Slurm's own `--container`, and rootless podman."""

import pytest

from tests.support.cases import QUIET_POLICY
from tests.support.machine import PROGRAM, USER
from tests.support.oci import PROBE, Bundle, refusal, shown, usable
from tests.support.podman import Podman
from tests.support.slurm_manual import manuals_files
from tests.support.waiting import eventually

ONE_ADAPTER = ("-w", "node1", "--gres=nic:1")
ROUTES = ["--container", "podman", "current-podman"]


@pytest.fixture(scope="module", params=ROUTES)
def step(request, clusters):
    """Returns the command line of a step with one adapter, and the variables to submit it with."""
    cluster = clusters("gres-adapters")
    node = cluster.nodes[0]
    if request.param == "--container":
        yield native(cluster, node)
        return
    podman = Podman(node, request.param, request.param.replace("podman", "crun"), rootless=True)
    podman.install()
    common = ("run", "--rm", "-i", "--network=host", "--volume=/sys:/sys:ro", "--cgroups=disabled")

    def command(adapters, script=PROBE):
        run = [*podman.argv, *common, f"--env=MELLANOX_VISIBLE_DEVICES={adapters}", "--rootfs", podman.rootfs]
        return ["srun", *ONE_ADAPTER, *run, "sh", "-c", script], podman.env

    yield command
    podman.close()
    node.devhook("uninstall", "podman", check=True)
    node.run("rm", "-rf", podman.rootfs, f"{podman.env['HOME']}/.local", check=True)


def native(cluster, node):
    for machine in cluster.machines:
        machine.write("/etc/slurm/oci.conf", manuals_files()["oci.conf"])
    node.path("/usr/bin/devhook-runtime").symlink_to(f"{PROGRAM}-runtime")
    bundle = Bundle(node, owner=USER)
    bundle.hooks.clear()
    bundle.in_user_namespace(USER)
    del bundle.linux["resources"]
    for kind in ("uid", "gid"):
        bundle.linux[f"{kind}Mappings"][0]["size"] = 1
    bundle.save()
    cluster.slurm("scontrol", "reconfigure")

    def command(adapters, script=PROBE):
        argv = ["srun", *ONE_ADAPTER, f"--container={bundle.directory}", "/bin/sh", "-c", script]
        return argv, {"MELLANOX_VISIBLE_DEVICES": adapters}

    return command


def submit(cluster, step, *arguments):
    argv, env = step(*arguments)
    return cluster.submit(*argv, **env)


def test_container_has_the_jobs_adapter_alone(gres_cluster, step):
    gres_cluster.nodes[0].set_policy(QUIET_POLICY)

    done = submit(gres_cluster, step, "all")

    assert usable(done) == {"uverbs0", "rdma_cm"} and "mlx5_1" not in shown(done)
    assert "devhook" not in done.stderr


def test_refusal_is_recorded_under_the_jobs_id(gres_cluster, step):
    done = submit(gres_cluster, step, "mlx5_1")
    job = gres_cluster.last_job()

    assert f"job {job}.0 of tester on node1" in refusal(done)
    for machine in (gres_cluster.nodes[0], gres_cluster.login):
        assert "mlx5_1" in machine.devhook("why", job, user=USER, check=True).stdout


def test_low_memlock_has_a_remedy_that_works_in_a_job(gres_cluster, step):
    node = gres_cluster.nodes[0]
    node.set_policy('checks.memlock = "refuse"\n')
    argv, env = step("all")

    said = refusal(gres_cluster.submit("prlimit", "--memlock=65536:", *argv, **env))

    assert "PropagateResourceLimitsExcept=MEMLOCK" in said
    assert "--ulimit" not in said and "--exclude" not in said


def test_warning_and_holder_are_known_by_the_jobs_id(gres_cluster, step):
    node = gres_cluster.nodes[0]
    argv, env = step("all", "echo up; cat")
    running = gres_cluster.login.spawn(*argv, user=USER, env=env, cwd=gres_cluster.login.scratch)
    try:
        eventually(lambda: node.json("ps")["containers"], "the container to start")
        job = gres_cluster.last_job()

        assert [each["slurm_job"] for each in node.json("ps")["containers"]] == [job]
        assert "no libibverbs" in node.devhook("why", job, user=USER).stdout
    finally:
        running.stdin.close()
    assert running.stdout.read().count("no libibverbs") == 1
