"""Under a scheduler: the hook runs in a cgroup that allows only the job's devices."""

import pytest

from devhook.samples import SimulatedHost, six_adapters
from tests.support.machine import USER
from tests.support.oci import ALLOW_ALL, PROBE, Bundle, nodes, refusal


def confine(machine, *denied):
    """Puts later commands in a container's cgroup, which denies these nodes as Slurm's would."""
    job = Bundle(machine).grant(*denied)
    rules = job.linux["resources"]["devices"]
    rules[:] = [ALLOW_ALL, *({**rule, "allow": False} for rule in rules[1:])]
    job.linux["cgroupsPath"] = f"/{job.name}"
    job.start()
    procs = f"/sys/fs/cgroup/{'devices/' * (machine.cgroup_version == 1)}{job.name}/cgroup.procs"
    machine.enter = (*machine.enter, "sh", "-c", f'echo $$ >{procs} && exec "$@"', "sh")


@pytest.mark.parametrize("cgroup_version", [None, 2])
def test_all_means_the_adapters_that_the_job_has(simulate, enroot_on, cgroup_version):
    machine = simulate(cgroup_version=cgroup_version)
    enroot = enroot_on(machine)
    confine(machine, *(f"/dev/infiniband/uverbs{n}" for n in (0, 1, 2, 5)))

    assert nodes(enroot.start(MELLANOX_VISIBLE_DEVICES="all")) == dict.fromkeys(
        ("uverbs3", "uverbs4", "rdma_cm"), "opens"
    )
    assert "outside this job's cgroup" in refusal(enroot.start(MELLANOX_VISIBLE_DEVICES="0"))
    assert "uverbs4" in nodes(enroot.start(MELLANOX_VISIBLE_DEVICES="4"))


def test_gpu_indices_count_within_the_job(simulate, enroot_on):
    host = six_adapters()
    host.nvidia_driver()
    for number in range(8):
        host.gpu(f"0000:{0x10 + number:02x}:00.0")
    machine = simulate(host)
    enroot = enroot_on(machine)
    confine(machine, *(f"/dev/nvidia{n}" for n in (2, 3, 6, 7)))

    def start(value):
        return enroot.start(PROBE, NVIDIA_VISIBLE_DEVICES=value, ENROOT_RESTRICT_DEV="y")

    assert set(nodes(start("all"))) == {"nvidia0", "nvidia1", "nvidia4", "nvidia5", "nvidiactl"}
    assert set(nodes(start("2"))) == {"nvidia4", "nvidiactl"}
    assert "2 = 0000:14:00.0 (nvidia4), 3 = 0000:15:00.0 (nvidia5)" in refusal(start("4"))
    assert machine.devhook("plan", "NVIDIA_VISIBLE_DEVICES=4", user=USER).returncode == 1


def test_check_passes_a_job_that_has_one_gpu_of_four(simulate):
    host = SimulatedHost()
    host.nvidia_driver()
    for number in range(4):
        host.gpu(f"0000:1{number}:00.0")
    machine = simulate(host)
    confine(machine, *(f"/dev/nvidia{n}" for n in (0, 1, 3)))

    done = machine.devhook("check", env={"SLURM_JOB_ID": "7"})

    assert (done.returncode, done.stdout) == (0, "Every device that shows is usable: /dev/nvidia2\n")
