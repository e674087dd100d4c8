"""The lab itself, without devhook: when one of these fails, other guest failures mean little."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from ..lab.layout import BOOTS, HCA_FUNCTIONS, MDEV_PARENT, SHARED_SIBLING
from ..lab.tools import run
from . import pci

both_kernels = pytest.mark.boots("6.1-v2", "6.12-v2")


def test_guest_is_the_one_asked_for(boot):
    series, cgroup_version = BOOTS[boot]
    mounts = dict(line.split()[1:3] for line in Path("/proc/mounts").read_text().splitlines())

    assert os.uname().release.startswith(f"{series}.")
    assert os.geteuid() == 0
    assert Path("/proc/1/comm").read_text() == "systemd\n"
    assert {"cgroup", "cgroup2"} & {*mounts.values()} == {"cgroup2" if cgroup_version == 2 else "cgroup"}
    assert mounts["/sys/fs/bpf"] == "bpf"
    assert os.listdir("/sys/class/net") == ["lo"]


@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_container_runs_in_a_systemd_scope(runtime, tmp_path):
    (tmp_path / "rootfs").mkdir()
    shutil.copy("/bin/busybox", tmp_path / "rootfs")
    run(runtime, "spec", cwd=tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["process"] |= {"terminal": False, "args": ["/busybox", "cat", "/proc/self/cgroup"]}
    config["linux"]["cgroupsPath"] = f"system.slice:lab:{runtime}"
    config["linux"]["namespaces"] = [{"type": "mount"}, {"type": "pid"}, {"type": "uts"}]
    (tmp_path / "config.json").write_text(json.dumps(config))

    assert f"/lab-{runtime}.scope" in run(runtime, "--systemd-cgroup", "run", "lab", cwd=tmp_path)


def test_systemd_reloads():
    run("systemctl", "daemon-reload")


@both_kernels
def test_dual_port_hca_has_nodes_for_both_ports(hcas):
    hca = hcas.bind(HCA_FUNCTIONS[0], ports=2)

    assert (len(hca.umads), len(hca.issms)) == (2, 2)
    for node in [hca.uverbs, *hca.umads]:
        os.close(os.open(node, os.O_RDWR))
    assert "Number of ports: 2" in run("ibstat", hca.name)


@both_kernels
def test_binding_in_the_other_order_swaps_numbers(hcas):
    before = [hcas.bind(bdf) for bdf in HCA_FUNCTIONS]
    hcas.unbind_all()
    after = [hcas.bind(bdf) for bdf in reversed(HCA_FUNCTIONS)]

    assert [hca.uverbs for hca in after] == [hca.uverbs for hca in before]


@both_kernels
def test_hca_moves_to_another_network_namespace(exclusive_netns, hcas):
    hca = hcas.bind(HCA_FUNCTIONS[0])
    run("ip", "netns", "add", "lab")
    run("rdma", "dev", "set", hca.name, "netns", "lab")

    assert hca.name not in run("rdma", "dev")
    assert hca.name in run("ip", "netns", "exec", "lab", "rdma", "dev")


@both_kernels
def test_each_rxe_carries_verbs_traffic(rxes):
    for rxe in rxes:
        pingpong = ["ibv_rc_pingpong", "-d", rxe.name, "-g", str(rxe.gid_index), "-n", "3", "-e"]
        assert "3 iters" in converse(pingpong, [*pingpong, rxe.address], ["ss", "-Hltn"])


@both_kernels
def test_each_rxe_carries_rdma_cm_traffic(rxes):
    for rxe in rxes:
        rping = ["rping", "-a", rxe.address, "-C", "1", "-v"]
        assert "ping data" in converse([*rping, "-s"], [*rping, "-c"], ["rdma", "resource", "show", "cm_id"])


@both_kernels
def test_lone_function_is_viable(vfio_device):
    assert os.listdir(f"/sys/kernel/iommu_groups/{vfio_device.group}/devices") == [vfio_device.name]
    assert vfio_device.is_viable()


@both_kernels
def test_sibling_on_a_host_driver_spoils_the_group(unviable_vfio_device):
    assert not unviable_vfio_device.is_viable()
    pci.unbind(SHARED_SIBLING)
    assert unviable_vfio_device.is_viable()


@both_kernels
def test_mdevs_are_under_a_pci_function(mdevs):
    assert len({mdev.group for mdev in mdevs}) == 2
    for mdev in mdevs:
        assert (pci.sysfs(MDEV_PARENT) / mdev.name).is_dir()
        assert mdev.is_viable()


def converse(server: list[str], client: list[str], list_listeners: list[str]) -> str:
    with subprocess.Popen(server) as process:
        try:
            while "LISTEN" not in run(*list_listeners):
                assert process.poll() is None
                time.sleep(0.1)
            return run("timeout", "30", *client)
        finally:
            process.kill()
