"""The commands for people, on sample hosts."""

import json
import os
import pty
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from devhook.formats.judge import Validator
from devhook.policy import Policy
from devhook.records import history, messages, stores
from devhook.samples import SAMPLES, VGPU_UUIDS, gpu_node, six_adapters, vgpu
from devhook.samples.builder import SimulatedHost
from devhook.snapshot import SnapshotHost
from devhook.snapshot.capture import capture
from tests.support.plans import plan_for
from tests.support.schemas import SCHEMAS
from tests.support.tools import REPO


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "stores_of", lambda uid: [f"{tmp_path}/store"])
    return tmp_path / "store"


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize(
    "argv",
    [
        ["list"],
        ["plan", "RDMA_VISIBLE_DEVICES=all", "NVIDIA_VISIBLE_DEVICES=0"],
        ["doctor"],
        ["check"],
        ["metrics"],
        ["snapshot"],
    ],
)
def test_json_fits_its_published_schema(devhook, sample, argv):
    Validator(SCHEMAS[argv[0]]).validate(json.loads(devhook(*argv, "--json", "--host", sample)[1]))


def test_refused_plan_lists_no_nodes(devhook):
    status, out, _ = devhook("plan", "--host=six-adapters", "MELLANOX_VISIBLE_DEVICES=0,9", "--json")

    assert (status, json.loads(out)["nodes"], len(json.loads(out)["problems"])) == (1, [], 1)


def test_list_tells_a_kubevirt_admin_where_to_look(devhook, saved):
    first, second = json.loads(devhook("list", "--host=vgpu", "--json")[1])["devices"][1:]
    expected = {"type_id": "nvidia-258", "type_name": "GRID RTX6000-3Q", "parent": "0000:05:00.0", "free": 6}
    expected["kubevirt_resource"] = "nvidia.com/GRID_RTX6000-3Q"
    expected["kubevirt_variable"] = "MDEV_PCI_RESOURCE_NVIDIA_COM_GRID_RTX6000-3Q"
    assert first.items() >= expected.items() and (first["group"], second["group"]) == (70, 71)
    assert "registration with the kubelet" in devhook("list", "--host=vgpu")[1]

    host = vgpu()
    del host.nodes["/dev/vfio/70"]
    out = devhook("list", saved(host))[1]
    assert "registration" not in out and "/dev/vfio/70 is missing" in out


def test_list_names_a_vgpu_type_from_a_free_sibling(devhook, saved):
    host = SimulatedHost()
    host.gpu("0000:41:00.0")
    for function, type_id in ((4, 1147), (5, 0), (6, 0)):
        host.vgpu_function(f"0000:41:00.{function}", "0000:41:00.0", type_id, group=80)
    device = json.loads(devhook("list", saved(host), "--json")[1])["devices"][-1]

    assert (device["type_name"], device["free"], device["parent"]) == ("NVIDIA L40S-4Q", 2, "0000:41:00.0")
    assert "<=2" in devhook("list", saved(host))[1]


def test_list_invents_no_resource_name_for_a_vgpu_on_a_full_gpu(devhook, saved):
    host = SimulatedHost()
    host.gpu("0000:41:00.0")
    host.vgpu_function("0000:41:00.4", "0000:41:00.0", 1147, group=80)
    device = json.loads(devhook("list", saved(host), "--json")[1])["devices"][-1]

    assert (device["free"], device["kubevirt_resource"], device["kubevirt_variable"]) == (0, None, None)


def test_tree_shows_vgpus_and_faults_in_place(devhook, saved):
    host = vgpu()
    host.function("0000:05:01.0", "15b3:101b", "0x020700", "")

    assert devhook("list", "--tree", saved(host))[1].splitlines() == [
        "pci0000:05",
        "+- 0000:05:00.0  GPU nvidia0 (Quadro RTX 6000, numa 0)",
        f"|  +- {VGPU_UUIDS[0]}  vGPU (GRID RTX6000-3Q)",
        f"|  `- {VGPU_UUIDS[1]}  vGPU (GRID RTX6000-3Q)",
        "`- 0000:05:01.0  RDMA (numa 0) broken: it has no driver",
    ]


@pytest.mark.parametrize(("env", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_on_a_terminal_honours_no_color(env, coloured):
    ours, theirs = pty.openpty()
    subprocess.run(
        [sys.executable, "-m", "devhook", "list", "--tree", "--host=vgpu"], stdout=theirs, env=env, check=True
    )

    assert (b"\x1b[" in os.read(ours, 4096)) == coloured


def test_doctor_gives_one_line_for_six_of_eight_adapters(devhook, saved):
    host = six_adapters()
    assert devhook("doctor", "--quiet", saved(host)) == (0, "", "")

    host.policy = {"expect": {"mellanox": 8}}

    assert devhook("doctor", "--quiet", saved(host))[:2] == (
        1,
        "devhook: this host: it has 6 of the 8 expected Mellanox adapters\n",
    )


@pytest.mark.parametrize(
    ("gone", "level", "remedy"),
    [
        ("/dev/infiniband/umad1", "error", "udevadm trigger"),
        ("/sys/class/misc/rdma_cm", "error", "modprobe rdma_ucm"),
        ("/sys/class/infiniband_verbs", "error", "modprobe ib_uverbs"),
        ("/sys/class/infiniband_mad", "warning", "modprobe ib_umad"),
        ("/sys/class", "error", "modprobe mlx5_ib"),
        ("/dev/nvidia-uvm", "error", "nvidia-modprobe -u"),
        ("/usr/lib64", "error", "install that driver's libraries"),
    ],
)
def test_doctor_gives_each_finding_a_remedy(devhook, saved, gone, level, remedy):
    host = gpu_node()
    host.remove(gone)

    status, out, _ = devhook("doctor", "--json", saved(host))

    assert any(f["level"] == level and remedy in f["remedy"] for f in json.loads(out)["findings"])
    assert status == (level == "error")


@pytest.mark.parametrize(
    ("policy", "status"),
    [
        ({}, 0),
        ({"rdma": {"port_down": "refuse"}}, 1),
        ({"rdma": {"port_down": "refuse"}, "deny": ["mlx5_6"]}, 0),
    ],
)
def test_doctor_judges_a_dead_port_by_policy(devhook, saved, policy, status):
    host = six_adapters()
    host.mellanox("0000:90:00.0", state="1: DOWN")
    host.policy = policy

    assert devhook("doctor", saved(host))[0] == status


def test_doctor_fails_where_policy_would_refuse_every_request(devhook, saved):
    host = SAMPLES["aws-p4d"]()
    host.policy["rdma"]["umad"] = "required"
    host.nodes["/dev/infiniband/rdma_cm"]["mode"] = 0o600

    status, out, _ = devhook("doctor", saved(host))

    assert status == 1 and "policy requires umad" in out and "rdma_cm has mode 0600" in out


def test_doctor_does_not_judge_what_policy_never_hands_out(devhook, saved):
    host = six_adapters()
    host.function("0000:d1:00.0", "10de:1eb8", "0x030200", "")
    host.function("0000:d2:00.0", "8086:1521", "0x020000", "vfio-pci")
    host.policy = {"nvidia": {"mode": "off"}}

    assert devhook("doctor", saved(host))[0] == 0


@pytest.mark.parametrize("sample", SAMPLES)
def test_snapshot_replays_every_plan(sample):
    host = SAMPLES[sample]()
    snapshot = capture(SnapshotHost(host.snapshot()), Policy(host.policy or {}))

    for env in (
        {"rdma": "all", "nvidia": "all"},
        {"nvidia": "1", "rdma": "auto"},
        {"vfio": VGPU_UUIDS[0]},
        {"mellanox": "ib1"},
    ):
        live, replayed = (
            plan_for(source, NVIDIA_DRIVER_CAPABILITIES="all", **env) for source in (host, snapshot)
        )
        assert (live.nodes.keys(), live.edits.covers, live.warnings) == (
            replayed.nodes.keys(),
            replayed.edits.covers,
            replayed.warnings,
        )
        assert (live.edits.files, live.problems) == (replayed.edits.files, replayed.problems)


def test_snapshot_holds_nothing_that_identifies_the_machine():
    host = gpu_node()
    host.rdma_device("/sys/devices/virtual", "rocex0c42a1fffe9d3e10")
    host.write(f"{host.functions['0000:1c:00.0']}/net/enx0c42a19d3e10", address="0c:42:a1:9d:3e:10")
    host.rdma_device("/sys/devices/virtual", "opax0c42a1fffe9d3e11")
    host.files["/etc/ld.so.conf.d/node17.conf"] = "/net/node17/lib\n"
    host.files["/net/node17/lib/libmpi.so"] = ""
    host.remove("/sys/module/nvidia")
    host.write("/proc/driver/nvidia", version="NVRM version: Kernel Module  550.54.15  (root@node17)")
    host.files["/dev/node17-vg/root"] = ""
    host.files["/etc/t.xml"] = (
        '<system><cpu host_hash="node17" numaid="0"><pci busid="1c:00.0" guid="0xb859"/></cpu></system>'
    )
    policy = Policy({"deny": [host.nvml[0]["uuid"]], "rdma": {"topology_file": "/etc/t.xml"}})

    snapshot = capture(SnapshotHost(host.snapshot()), policy)

    assert [
        secret for secret in ("0c42", "0c:42", "node17", "5a3c9e1", "b859") if secret in json.dumps(snapshot)
    ] == []
    assert [device.name for device in plan_for(snapshot, nvidia="all").devices] == [
        "nvidia1",
        "nvidia2",
        "nvidia3",
    ]


def test_format_1_snapshot_still_opens(devhook):
    out = devhook("plan", "--json", "MELLANOX_VISIBLE_DEVICES=1", "--host", REPO / "examples/snapshot.json")[
        1
    ]

    assert [node["minor"] for node in json.loads(out)["nodes"]] == [193, 2, 3, 66, 67, 58]


def test_cdi_leaves_out_an_incomplete_device_and_removes_an_empty_spec(devhook, saved, tmp_path):
    host = six_adapters()
    del host.nodes["/dev/infiniband/umad4"]
    output = tmp_path / "cdi"
    assert devhook("cdi", "--host=vgpu", "--output", output)[0] == 0
    vfio = json.loads((output / "devhook.io-vfio.json").read_text())
    assert (vfio["kind"], [device["name"] for device in vfio["devices"]]) == (
        "devhook.io/vfio",
        [*VGPU_UUIDS, "all"],
    )

    status, out, _ = devhook("cdi", saved(host), "--output", output, "--json")

    Validator(SCHEMAS["cdi"]).validate(json.loads(out))
    assert status == 1 and [path.name for path in output.iterdir()] == ["devhook.io-rdma.json"]
    assert "uverbs4" not in (output / "devhook.io-rdma.json").read_text()


def test_refusals_are_bounded_and_counted_under_concurrent_starts(devhook, store):
    with ThreadPoolExecutor(8) as pool:
        list(
            pool.map(
                lambda n: messages.record_refusal({"container": f"../{n}"}, f"reason {n}", []), range(300)
            )
        )
    messages.record_refusal({"container": "abcdef"}, "the last", [])

    assert len(list((store / "refusals").iterdir())) == messages.KEPT
    assert history.tally_of(os.geteuid())[0] == 301
    assert devhook("why", "abc")[1].endswith("\nthe last\n") and devhook("why")[1].endswith("\nthe last\n")
    assert devhook("why", "../0")[0] == 1
    Validator(SCHEMAS["why"]).validate(json.loads(devhook("why", "--json")[1]))
