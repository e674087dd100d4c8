"""The hook on a real kernel: real RDMA, VFIO and mdev devices, and real traffic."""

import json
import os
import re
from pathlib import Path

import pytest

from devhook.samples.builder import SimulatedHost
from devhook.snapshot import SnapshotHost
from tests.support.driver import compiled
from tests.support.oci import refusal, shown

from ..lab.layout import HCA_FUNCTIONS, MDEV_PARENT, SHARED_SIBLING
from ..lab.tools import run
from . import pci
from .containers import container, names, opened, with_host_programs

both_kernels = pytest.mark.boots("6.1-v2", "6.12-v2")


@both_kernels
def test_data_moves_and_only_the_selected_device_is_listed(machine, rxes):
    rxe = rxes[1]
    pingpong = f"ibv_rc_pingpong -g {rxe.gid_index} -n 3 -e"
    rping = f"rping -a {rxe.address} -C 1 -v"
    script = f"""
        converse() {{ $1 >/dev/null & until $3 | grep -q LISTEN; do sleep 0.2; done; $2; wait; }}
        converse "{pingpong}" "{pingpong} {rxe.address}" "ss -Hltn"
        converse "{rping} -s" "{rping} -c" "rdma resource show cm_id"
        ibv_devices; ibstat
    """
    done = with_host_programs(container(machine, RDMA_VISIBLE_DEVICES=rxe.netdev)).run(script)

    assert "3 iters" in done.stdout and "ping data" in done.stdout, done
    assert re.findall(r"rxe\d", done.stdout) == [rxe.name] * 2


@both_kernels
def test_dual_port_card_and_its_neighbour_keep_their_own_nodes_across_a_rebind(machine, hcas):
    seen = []
    for order in (HCA_FUNCTIONS, HCA_FUNCTIONS[::-1]):
        hcas.unbind_all()
        for hca in [hcas.bind(bdf, ports=2 if bdf == HCA_FUNCTIONS[0] else 1) for bdf in order]:
            done = container(machine, "crun", RDMA_VISIBLE_DEVICES=hca.bdf).run()
            assert opened(done) == names(hca) | {"rdma_cm"}
            assert shown(done) == names(hca) | {hca.name}
            seen.append((hca.bdf, hca.uverbs.name, len(hca.umads)))
    first, second = HCA_FUNCTIONS
    assert seen == [
        (first, "uverbs0", 2),
        (second, "uverbs1", 1),
        (second, "uverbs0", 1),
        (first, "uverbs1", 2),
    ]


@both_kernels
@pytest.mark.parametrize("by_parent", [False, True])
def test_container_gets_a_descriptor_for_an_mdev(machine, mdevs, by_parent):
    bundle = container(machine, VFIO_VISIBLE_DEVICES=MDEV_PARENT if by_parent else mdevs[1].name)
    machine.write(f"{bundle.rootfs}/bin/vfio-open", compiled("vfio-open.c", "-static"), 0o755)

    done = bundle.run("; ".join(f"vfio-open {mdev.node} {mdev.name}" for mdev in mdevs))

    first = "device descriptor" if by_parent else "group: No such file or directory"
    assert done.stdout.splitlines() == [first, "device descriptor"], done


@both_kernels
def test_group_that_is_not_viable_is_refused(machine, unviable_vfio_device):
    machine.set_policy("[vfio]\npassthrough = true\n")
    bundle = container(machine, VFIO_VISIBLE_DEVICES=unviable_vfio_device.name)
    assert f"its member {SHARED_SIBLING} is bound to virtio-pci" in refusal(bundle.run())

    pci.unbind(SHARED_SIBLING)

    assert {"vfio/vfio", f"vfio/{unviable_vfio_device.group}"} <= opened(bundle.run())


@both_kernels
@pytest.mark.parametrize("wrapper", [False, True])
def test_exclusive_mode_accepts_only_what_is_in_the_containers_namespace(
    machine, exclusive_netns, hcas, wrapper
):
    moved, left = (hcas.bind(bdf) for bdf in HCA_FUNCTIONS)
    run("ip", "netns", "add", "job")
    run("rdma", "dev", "set", moved.name, "netns", "job")

    def start(value, namespace=True):
        bundle = container(machine, "crun", RDMA_VISIBLE_DEVICES=value)
        if namespace:
            bundle.linux["namespaces"].append({"type": "network", "path": "/run/netns/job"})
        return (bundle.through_wrapper() if wrapper else bundle).run()

    assert opened(start(moved.bdf)) == opened(start("all")) == names(moved) | {"rdma_cm"}
    assert "in another network namespace" in refusal(start(left.bdf))
    assert "in another network namespace" in refusal(start(moved.bdf, namespace=False))


@both_kernels
def test_shared_mode_serves_a_container_with_its_own_network(machine, hcas):
    hca, _ = (hcas.bind(bdf) for bdf in HCA_FUNCTIONS)
    bundle = container(machine, RDMA_VISIBLE_DEVICES=hca.name)
    bundle.linux["namespaces"].append({"type": "network"})
    pid = bundle.start()

    assert (opened(bundle.exec()), shown(bundle.exec())) == (
        names(hca) | {"rdma_cm"},
        names(hca) | {hca.name},
    )
    report = machine.json("check", "--pid", pid)
    assert (report["usable"], report["problems"]) == ([hca.name], [])


@both_kernels
def test_snapshot_gives_the_same_plans_as_the_live_guest(machine, hcas, rxes, mdevs, unviable_vfio_device):
    hca = hcas.bind(HCA_FUNCTIONS[0], ports=2)
    snapshot = machine.devhook("snapshot", check=True).stdout
    path = machine.write(f"{machine.scratch}/snapshot.json", snapshot)

    for argv in (
        ["plan", "RDMA_VISIBLE_DEVICES=all", f"VFIO_VISIBLE_DEVICES={MDEV_PARENT}"],
        ["plan", f"MELLANOX_VISIBLE_DEVICES={hca.bdf},{rxes[0].netdev}", "--user=1000"],
        ["plan", f"VFIO_VISIBLE_DEVICES={unviable_vfio_device.name}", "RDMA_VISIBLE_DEVICES=9"],
        ["list"],
    ):
        live = machine.devhook(*argv, "--json").stdout
        replayed = machine.devhook(*argv, "--json", "--host", path).stdout
        assert json.loads(live) == json.loads(
            replayed.replace(f"the policy in {path}", "/etc/devhook/policy.toml")
        )
        assert HCA_FUNCTIONS[0] in live or SHARED_SIBLING in live
    guid = Path(f"/sys/class/infiniband/{rxes[0].name}/node_guid").read_text().strip()
    assert guid not in snapshot and rxes[0].address not in snapshot


@both_kernels
def test_simulated_hosts_are_laid_out_like_real_sysfs(machine, hcas, mdevs):
    hca = hcas.bind(HCA_FUNCTIONS[0], ports=2)
    simulated = SimulatedHost()
    function = simulated.function(hca.bdf, "1b36:0005", "0x00ff00", pci.driver(hca.bdf))
    simulated.rdma_device(function, hca.name, ports=2)
    simulated.function(MDEV_PARENT, "1b36:0005", "0x00ff00", "")
    for mdev in mdevs:
        simulated.mdev(MDEV_PARENT, mdev.name, "pci-1", "Single port serial", int(mdev.group))

    for path, target in simulated.links.items():
        assert os.readlink(path) == target
    # What differs between two real machines too.
    incidental = ("numa_node", "node_guid", "state", "available_instances", "class", "vendor", "device")
    incidental += ("fw_ver", "rate")
    for path, text in simulated.files.items():
        real = Path(path).read_text()
        dynamic = "/virtual/" in path and path.endswith(("/dev", "/uevent"))
        if not path.endswith(incidental) and not dynamic:
            assert set(text.split()) <= set(real.split()), path
    for path, node in simulated.nodes.items():
        assert os.stat(path).st_mode & 0o777 == node["mode"], path
    replay = SnapshotHost(simulated.snapshot())
    for directory in ("infiniband", "infiniband_verbs", "infiniband_mad", "vfio"):
        assert replay.entries(f"/sys/class/{directory}") == sorted(os.listdir(f"/sys/class/{directory}"))


@pytest.mark.boots("6.12-v2")
def test_cdi_watch_follows_real_device_events(machine, hcas):
    watcher = machine.spawn(
        "/usr/lib/devhook/devhook", "cdi", "--watch", "--output", f"{machine.scratch}/cdi"
    )
    try:
        assert watcher.stdout.readline() == "no devices\n"
        hca = hcas.bind(HCA_FUNCTIONS[0])
        assert "1 devices" in watcher.stdout.readline()
    finally:
        watcher.terminate()
    assert str(hca.uverbs) in Path(machine.scratch, "cdi/devhook.io-rdma.json").read_text()
