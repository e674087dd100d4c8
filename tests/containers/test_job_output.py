"""Warnings on their way to a Slurm job's output, with a stand-in for scontrol. See tests/slurm too."""

import pytest

from devhook.samples import six_adapters
from devhook.slurm.job_output import VOICES
from tests.support.cases import QUIET_POLICY
from tests.support.enroot import Enroot
from tests.support.hosts import unplug
from tests.support.routes import start_enroot

AS_PYXIS = ("sh", "-c", '"$@" 2>/tmp/pyxis.log', "sh")
WARNS = {"MELLANOX_VISIBLE_DEVICES": "4", "NCCL_IB_HCA": "mlx5_0"}


class Node:
    def __init__(self, machine, scontrol='printf "%s\\0" "$*" >>/tmp/told'):
        self.machine, self.enroot = machine, Enroot(machine)
        machine.set_policy(QUIET_POLICY)
        machine.write("/tmp/told", "", 0o666)
        machine.write("/usr/bin/scontrol", f"#!/bin/sh\n{scontrol}\n", 0o755)

    def start(self, rank=0, nodes=1, step=0, launcher=AS_PYXIS, **request):
        job = {"JOB_ID": 7, "STEP_ID": step, "NODEID": rank, "STEP_NUM_NODES": nodes}
        job = {f"SLURM_{name}": value for name, value in job.items()} | {"SLURMD_NODENAME": f"n{rank}"}
        done = start_enroot(self.enroot, *launcher, script="echo ran", **job, **request)
        assert done.stdout == "ran\n"
        return done

    def told(self):
        return self.machine.path("/tmp/told").read_text().split("\0")[:-1]

    def share_home(self):
        """ramfs stands in for a network's file system."""
        script = "mkdir $0; mount -t ramfs home $0; chown 4242 $0; sed -i s,/srv/work/home:,$0:, /etc/passwd"
        self.machine.run("sh", "-ec", script, "/srv/work/shared", check=True)


def test_controller_is_called_only_for_a_warning_that_would_not_show(machine):
    node = Node(machine)

    node.start(MELLANOX_VISIBLE_DEVICES="4")
    assert "NCCL_IB_HCA" in node.start(launcher=(), **WARNS).stderr
    assert node.told() == []
    node.start(**WARNS)
    assert [call.partition(": it")[0] for call in node.told()] == [
        "notify 7 devhook: warning: on n0, NCCL_IB_HCA"
    ]
    machine.set_policy("show_warnings = false")
    node.start(**WARNS)
    assert len(node.told()) == 1


def test_controller_that_never_answers_is_given_up_on(machine):
    node = Node(machine, scontrol="echo $$ >/tmp/told; exec sleep 1000")

    node.start(**WARNS)

    pid = int(machine.path("/tmp/told").read_text())
    assert not machine.run("grep", "-s", "^State:.S", f"/proc/{pid}/status").stdout


@pytest.mark.parametrize("is_shared", [False, True], ids=["own-homes", "shared-home"])
def test_large_job_hears_a_common_warning_a_few_times_and_one_nodes_own_too(simulate, is_shared):
    node = Node(simulate(unplug(six_adapters(), "mlx5_5")))
    if is_shared:
        node.share_home()

    for rank in (0, 1, 2, 3, 4, 500, 999):
        node.start(rank, 1000, **WARNS)
    assert len(node.told()) == VOICES
    node.start(700, 1000, MELLANOX_VISIBLE_DEVICES="5", NCCL_IB_HCA="mlx5_0")
    assert "on n700, 0000:82:00.1 (mlx5_5)" in node.told()[-1] and "NCCL" not in node.told()[-1]


def test_nodes_that_share_a_home_limit_a_devices_fault_too_and_each_step_hears_anew(simulate):
    node = Node(simulate(unplug(six_adapters(), "mlx5_5")))
    node.share_home()

    for rank in range(500, 506):
        node.start(rank, 1000, MELLANOX_VISIBLE_DEVICES="5")
    node.start(999, 1000, step=1, **WARNS)
    node.start(999, 1000, MELLANOX_VISIBLE_DEVICES="5", SLURM_RESTART_COUNT="1")

    assert ["port-down" in call for call in node.told()] == [True] * VOICES + [False, True]
