"""`devhook check`, from the host and from inside."""

import pytest

from devhook.samples import gpu_node
from tests.support.cases import FIFTH, QUIET_POLICY
from tests.support.machine import PROGRAM
from tests.support.oci import Bundle


def check(machine, pid):
    machine.set_policy(QUIET_POLICY)
    done = machine.devhook("check", "--pid", pid)
    return done.returncode, done.stdout + done.stderr


def test_finds_healthy_looking_ports_in_a_container_that_devhook_never_touched(machine):
    status, said = check(machine, Bundle(machine).start())

    assert status == 1
    assert "mlx5_4: it shows in /sys/class/infiniband, but /dev/infiniband/uverbs4 is missing" in said


@pytest.mark.parametrize("user_namespace", [False, True])
def test_passes_a_container_that_the_hook_served(machine, user_namespace):
    bundle = Bundle(machine, owner=200000 * user_namespace, **FIFTH).run_as(1000)
    pid = (bundle.in_user_namespace() if user_namespace else bundle).start()

    assert check(machine, pid) == (0, "Every device that shows is usable: mlx5_4\n")


def test_passes_an_enroot_job(machine, enroot_on):
    job = enroot_on(machine).spawn(**FIFTH)

    assert check(machine, job.pid) == (0, "Every device that shows is usable: mlx5_4\n")


def test_sees_past_a_cover_on_the_class_and_reports_both_directions(machine):
    bundle = Bundle(machine).grant("/dev/infiniband/uverbs4", "/dev/infiniband/rdma_cm")
    bundle.mounts.append({"destination": "/sys/class/infiniband", "type": "tmpfs", "source": "tmpfs"})
    status, said = check(machine, bundle.start())

    assert status == 1
    assert "mlx5_0: it shows in /sys/bus/pci/devices/0000:03:00.0, but" in said
    assert "/dev/infiniband/uverbs4: it opens, but /sys/class/infiniband shows no device for it" in said


@pytest.mark.parametrize("cgroup_version", [None, 2])
def test_answers_for_the_containers_cgroup(simulate, cgroup_version):
    machine = simulate(cgroup_version=cgroup_version)

    assert (
        "uverbs0 is there, but the container's cgroup denies it"
        in check(machine, Bundle(machine).bind("/dev").start())[1]
    )


@pytest.mark.parametrize(("env", "status"), [({}, 1), (FIFTH, 0)])
def test_runs_inside_a_container(machine, env, status):
    bundle = Bundle(machine, **env)
    for path in ("/usr", "/lib", "/lib64", "/srv/venv", "/srv/site", "/srv/repo"):
        # The packaged build must do without the checkout and its Python.
        if machine.path(path).exists() and (machine.build == "source" or not path.startswith("/srv")):
            bundle.bind(path)
    done = bundle.run(f"{PROGRAM} check")

    assert done.returncode == status and "mlx5_4" in done.stdout, done.stderr


@pytest.mark.parametrize("rule", [True, False])
def test_finds_gpus_that_have_lost_their_rules(simulate, rule):
    machine = simulate(gpu_node())
    _, said = check(machine, Bundle(machine).grant("/dev/nvidia0", "/dev/nvidiactl", rule=rule).start())

    assert ("/dev/nvidia0: it is there, but does not open" in said) != rule
