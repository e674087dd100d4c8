"""AMD GPUs on simulated hosts, with no container."""

import errno
import json

import pytest

from devhook.model.spec import Given
from devhook.plan.observing import read_changes
from devhook.policy import Policy
from devhook.samples import amd_slingshot, gpu_node, six_adapters
from devhook.samples.builder import KFD_TOPOLOGY, SimulatedHost
from devhook.snapshot import SnapshotHost
from devhook.snapshot.capture import capture
from tests.support.plans import chosen, given, health_of, notes, plan_for, refused

DIVIDED, WHOLE = "0000:c1:00.0", "0000:05:00.0"
SERIAL = "d7c45e9a3b120f00"
BY_TOOLKIT = {"given": Given(frozenset(["/dev/kfd", "/dev/dri/renderD128", "/dev/dri/card0"]))}
IN_STEP = {"under_enroot": True, "under_slurm": True}
WITH_HOSTS_DEV = {**IN_STEP, "given": Given(whole_dev=True)}


def partitioned():
    """The GPU that was probed first is second on the bus. It uses renderD128 and 129, of four."""
    host = SimulatedHost()
    host.amd_gpu(DIVIDED, partitions=2, slots=4)
    host.amd_gpu(WHOLE, slots=4)
    return host


def failing(host, code, *numbers):
    return host.snapshot() | {
        "errors": {f"/sys/class/kfd/kfd/topology/nodes/{n}/properties": code for n in numbers}
    }


def in_cgroup_without(host, *minors):
    """As kfd has it: the topology does not describe a GPU whose render node is denied."""
    for minor in minors:
        host.nodes[f"/dev/dri/renderD{minor}"]["denied"] = "cgroup"
    lines = [f"drm_render_minor {minor}\n" for minor in minors]
    files = (path for path, text in host.files.items() if any(line in text for line in lines))
    return failing(host, errno.EPERM, *(path.split("/")[-2] for path in files))


def checks(plan):
    assert not plan.problems, refused(plan)
    return [finding.check for finding in plan.at_level("warn")]


@pytest.mark.parametrize(
    ("value", "minors"),
    [
        *((value, [132, 128, 129]) for value in ("all", "All", "ALL", "0-2")),
        ("0", [132]),
        ("+2,1", [129, 128]),
        *((uuid, [128, 129]) for uuid in (f"0x{SERIAL}", f"0X{SERIAL.upper()}", SERIAL, f"GPU-{SERIAL}")),
        ("c1:00.0", [128, 129]),
        ("renderD129 0", [129, 132]),
        (f"^{SERIAL}", [132]),
        ("none", []),
    ],
)
def test_value_selects_by_pci_order_and_then_by_partition(value, minors):
    assert chosen(plan_for(partitioned(), amd=value)) == [f"renderD{minor}" for minor in minors]


def test_partition_gets_kfd_and_the_nodes_beside_each_other():
    assert given(plan_for(partitioned(), amd="2")) == {"kfd", "renderD129", "card1"}
    assert given(plan_for(partitioned(), {"amd": {"card_nodes": False}}, amd="2")) == {"kfd", "renderD129"}


@pytest.mark.parametrize("value", ["renderD130", "3", "0x1234", "1-0", "auto"])
def test_unused_partition_or_unknown_entry_refuses(value):
    assert "no such device" in refused(plan_for(partitioned(), amd=value))


@pytest.mark.parametrize("uuid", ["0x84cb0000000f001", "084CB0000000F001", "GPU-084cb0000000f001"])
def test_uuid_with_a_leading_zero_is_found_and_denied_in_every_spelling(uuid):
    host = partitioned()
    path = f"{KFD_TOPOLOGY}/3/properties"
    host.files[path] = host.files[path].replace(str(int(SERIAL, 16) + 1), str(0x084CB0000000F001))

    assert chosen(plan_for(host, amd=uuid)) == ["renderD132"]
    assert chosen(plan_for(host, {"deny": [uuid]}, amd="all")) == ["renderD128", "renderD129"]


@pytest.mark.parametrize("path", ["/dev/kfd", "/dev/dri/renderD129"])
def test_missing_stale_or_closed_node_refuses(path):
    host = partitioned()
    assert f"{path} is closed to uid 1000" in refused(plan_for(host, uid=1000, amd="2"))
    host.nodes[path]["minor"] += 1
    assert f"{path} is stale" in refused(plan_for(host, amd="2"))
    del host.nodes[path]
    assert f"{path} is missing" in refused(plan_for(host, amd="2"))


def test_card_node_that_is_missing_or_closed_is_left_out():
    host = partitioned()
    del host.nodes["/dev/dri/card0"]
    for path in ("/dev/kfd", "/dev/dri/renderD128", "/dev/dri/renderD129"):
        host.nodes[path]["gid"] = 1000

    plan = plan_for(host, uid=1000, amd="1,2")

    assert given(plan) == {"kfd", "renderD128", "renderD129"} and len(notes(plan)) == 2


def test_job_counts_and_gets_only_what_its_cgroup_allows():
    host = in_cgroup_without(partitioned(), 132, 128)

    for value in ("all", "0", DIVIDED, SERIAL):
        assert chosen(plan_for(host, {"expect": {"amd": 2}}, amd=value)) == ["renderD129"]
    for value in (WHOLE, "renderD128", "0xd7c45e9a3b120f01"):
        assert "outside this job's cgroup" in refused(plan_for(host, amd=value))


def test_container_that_tasks_share_has_the_other_tasks_nodes_and_their_nics():
    host = in_cgroup_without(amd_slingshot(), 129, 130, 131)
    step = {"amd": "all", "cxi": "auto", "SLURM_GPUS_PER_TASK": "1"}

    shared = given(plan_for(host, {"deny": ["renderD131"]}, target=IN_STEP, **step))

    assert shared == {"kfd", "card0", "renderD128", "renderD129", "renderD130", "cxi0", "cxi1", "cxi2"}
    assert given(plan_for(host, target=IN_STEP, SLURM_NTASKS="1", **step)) == {
        "kfd",
        "card0",
        "renderD128",
        "cxi0",
    }


def test_container_that_tasks_share_has_their_partitions_and_no_unused_one():
    plan = plan_for(
        in_cgroup_without(partitioned(), 129, 132), target=IN_STEP, amd="0", SLURM_GPU_BIND="single"
    )

    assert given(plan) == {"kfd", "card0", "renderD128", "renderD129", "renderD132"}


def test_unreadable_topology_refuses_what_depends_on_it_and_shifts_no_index():
    host = failing(amd_slingshot(), errno.EIO, 2)

    assert chosen(plan_for(host, amd="0,renderD131")) == ["renderD128", "renderD131"]
    for value in ("1", "2", "all", "0000:43:00.0"):
        assert "nodes/2/properties: Input/output error" in refused(plan_for(host, amd=value))
    assert len(chosen(plan_for(failing(amd_slingshot(), errno.EIO, 0), amd="all"))) == 4


@pytest.mark.parametrize("value", ["none", "0"])
@pytest.mark.parametrize("unread", ["topology", "drm"])
def test_gpu_that_cannot_be_read_is_hidden_like_the_others(value, unread):
    host = amd_slingshot()
    drm = f"{host.functions['0000:43:00.0']}/drm"
    faulted = (
        failing(host, errno.EIO, 2)
        if unread == "topology"
        else host.snapshot() | {"errors": {drm: errno.EIO}}
    )

    sound, plan = (plan_for(each, target=WITH_HOSTS_DEV, amd=value) for each in (host, faulted))

    assert not plan.problems and plan.edits.covers == sound.edits.covers
    assert plan.edits.covers["/dev/dri"].isdisjoint({"renderD129", "card1"})


@pytest.mark.parametrize("value", ["all", DIVIDED, SERIAL])
@pytest.mark.parametrize("node", [1, 2])
def test_unreadable_partition_does_not_drop_out_of_its_gpu(value, node):
    assert "Input/output error" in refused(plan_for(failing(partitioned(), errno.EIO, node), amd=value))


def test_gpu_that_is_divided_anew_during_a_start_refuses_it():
    host = partitioned()
    (seen,) = plan_for(host, amd="2").observations
    assert read_changes(SnapshotHost(host.snapshot()), seen) == []

    host.remove(f"{KFD_TOPOLOGY}/2")

    assert [finding.check.id for finding in read_changes(SnapshotHost(host.snapshot()), seen)] == ["in-flux"]


@pytest.mark.parametrize(("driver", "said"), [("", "it has no driver"), ("amdgpu", "kfd does not list it")])
def test_instinct_that_cannot_compute_refuses_all_and_drains_the_node(driver, said):
    host = SimulatedHost()
    host.function("0000:e0:00.0", "1002:740c", "0x038000", driver)

    assert said in refused(plan_for(host, amd="all"))
    health = health_of(host, job={"SLURM_JOB_GPUS": "0"})
    assert [said in fault.text for fault in health.faults] == [True]


@pytest.mark.parametrize("driver", ["", "radeon", "amdgpu"])
def test_console_card_is_no_gpu_and_no_fault(devhook, saved, driver):
    host = six_adapters()
    host.function("0000:e0:00.0", "1002:515e", "0x030000", driver)

    assert checks(plan_for(host, amd="all")) == [] and plan_for(host, amd="0").problems
    assert devhook("doctor", saved(host))[0] == 0


def test_gpu_that_has_fallen_off_the_bus_refuses():
    host = partitioned()

    assert "fallen off" in refused(plan_for(host.snapshot() | {"off_bus": [host.functions[WHOLE]]}, amd="0"))


def test_expect_counts_gpus_and_not_partitions_even_on_a_host_with_none(devhook, saved):
    host = partitioned()
    host.policy = {"expect": {"amd": 3}}

    assert "2 of the 3 expected AMD GPUs" in refused(plan_for(host, amd="all"))
    assert devhook("doctor", saved(host))[0] == 1
    assert "0 of the 3" in refused(plan_for(six_adapters(), host.policy, amd="all"))
    assert "2 of the 3" in refused(plan_for(host, target=BY_TOOLKIT, amd="all"))


@pytest.mark.parametrize("value", ["0", "0-7", "0xabc", "bogus"])
def test_host_without_amd_gpus_refuses_what_is_named(value):
    assert "no such device" in refused(plan_for(gpu_node(), amd=value, nvidia="0"))


@pytest.mark.parametrize("value", ["all", "1"])
def test_beside_the_toolkit_nothing_is_added(value):
    plan = plan_for(partitioned(), target=BY_TOOLKIT, amd=value)

    assert (checks(plan), plan.nodes, plan.edits.covers) == ([], {}, {})


def test_entry_that_the_toolkit_has_skipped_refuses():
    assert "no such device" in refused(plan_for(partitioned(), target=BY_TOOLKIT, amd="1,9"))


@pytest.mark.parametrize(
    ("mode", "target", "injects"),
    [
        ("auto", {"namespace": "training"}, False),
        ("inject", {"namespace": "training"}, True),
        ("inject", {"namespace": "other"}, False),
        ("inject", BY_TOOLKIT, True),
        ("verify", {}, False),
    ],
)
def test_mode_says_who_gives_the_gpus(mode, target, injects):
    policy = {"amd": {"mode": mode}, "allow_namespaces": ["training"]}

    assert ("renderD132" in given(plan_for(partitioned(), policy, target=target, amd="0"))) == injects


def test_auto_follows_the_gpus_of_both_vendors():
    host = gpu_node()
    host.amd_gpu("0000:b5:00.0", bridges=["0000:ae:00.0", "0000:af:00.0", "0000:b0:03.0"], numa=1)
    holding = {"given": Given(frozenset(["/dev/kfd", "/dev/dri/renderD132"]))}

    assert chosen(plan_for(host, amd="0", rdma="auto")) == ["renderD132", "mlx5_1"]
    assert chosen(plan_for(host, target=holding, rdma="auto")) == ["mlx5_1"]
    assert chosen(plan_for(host, nvidia="0", rdma="auto")) == ["nvidia0", "mlx5_0"]
    assert chosen(plan_for(host, amd="0", nvidia="0", rdma="auto"))[2:] == ["mlx5_0", "mlx5_1"]


def test_list_draws_partitions_below_their_gpu(devhook, saved):
    rows = json.loads(devhook("list", "--json", saved(partitioned()))[1])["devices"]

    assert [(row["index"], row["compute_partition"], row.get("parent")) for row in rows] == [
        (0, "SPX", None),
        (1, "DPX", DIVIDED),
        (2, "DPX", DIVIDED),
    ]
    assert "`- renderD129  AMD GPU" in devhook("list", "--tree", saved(partitioned()))[1]


def test_doctor_finds_a_narrow_link_once_for_all_partitions(devhook, saved):
    host = partitioned()
    host.write(host.functions[DIVIDED], current_link_width=4, max_link_width=16)

    assert devhook("doctor", saved(host))[1].count("its PCIe link has 4 lanes") == 1


@pytest.mark.parametrize("denied", [(), (132,)])
def test_snapshot_has_no_serial_number_and_replays_the_policy(denied):
    host, policy = in_cgroup_without(partitioned(), *denied), {"deny": [f"GPU-{SERIAL}"]}

    snapshot = capture(SnapshotHost(host), Policy(policy))

    text = json.dumps(snapshot).lower()
    assert SERIAL[:-2] not in text and str(int(SERIAL, 16))[:-4] not in text
    assert given(plan_for(snapshot, amd="all")) == given(plan_for(host, policy, amd="all"))
    assert "policy denies it" in refused(plan_for(snapshot, amd="renderD129"))


@pytest.mark.parametrize(("ids", "faults"), [("0", 1), ("2", 1), ("", 0)])
def test_prolog_of_a_job_with_any_gpu_looks_at_them_all(monkeypatch, ids, faults):
    monkeypatch.setattr("devhook.container.waiting.await_nodes", lambda nodes: None)
    host = amd_slingshot()
    host.files["/etc/slurm/gres.conf"] = "Name=gpu File=/dev/dri/renderD[130,131,128,129]\n"
    del host.nodes["/dev/dri/renderD130"]

    health = health_of(host, job={"SLURM_JOB_GPUS": ids})

    assert ["renderD130 is missing" in fault.text for fault in health.faults] == [True] * faults


@pytest.mark.parametrize("target", [WITH_HOSTS_DEV, IN_STEP])
def test_index_counts_the_jobs_gpus_and_not_slurms_ids(target):
    host = in_cgroup_without(amd_slingshot(), 128, 129, 131)

    assert "no such device" in refused(plan_for(host, target=target, amd="2"))
    assert chosen(plan_for(host, target=target, amd="0", cxi="auto")) == ["renderD130", "cxi2"]


def test_toolkit_behind_the_wrapper_is_left_to_give_the_gpus_that_auto_follows():
    target = {"later_runtime": frozenset(["amd-container-runtime"])}

    assert given(plan_for(amd_slingshot(), target=target, amd="2-3", cxi="auto")) == {"cxi2", "cxi3"}
    by_default = plan_for(amd_slingshot(), {"defaults": {"AMD_VISIBLE_DEVICES": "0"}}, target=target)
    assert "renderD128" in given(by_default)


PER_TASK = {"SLURM_GPUS_PER_TASK": "1", "SLURM_NTASKS": "4", "SLURM_GPUS_ON_NODE": "4"}


@pytest.mark.parametrize("value", ["0-3", "2", "0000:43:00.0", "0000:43:00.0,0000:03:00.0"])
def test_container_that_tasks_share_may_name_the_other_tasks_gpus(value):
    host = in_cgroup_without(amd_slingshot(), 129, 130, 131)

    restricted, whole = (plan_for(host, target=t, amd=value, **PER_TASK) for t in (IN_STEP, WITH_HOSTS_DEV))

    assert given(restricted) >= {f"renderD{minor}" for minor in range(128, 132)}
    assert checks(restricted) == ["step-allocation"] and len(checks(whole)) == 1
    assert all("renderD128" in kept for kept in whole.edits.covers.values())
    assert plan_for(host, target=IN_STEP, amd=value, **PER_TASK | {"SLURM_GPUS_ON_NODE": "1"}).problems


@pytest.mark.parametrize("how", ["missing", "stale"])
def test_container_that_tasks_share_is_told_of_a_bad_node_that_may_be_another_tasks(how):
    host = in_cgroup_without(amd_slingshot(), 129, 130, 131)
    assert checks(plan_for(host, target=IN_STEP, amd="all", **PER_TASK)) == []
    host["nodes"]["/dev/dri/renderD130"]["minor"] += 9
    if how == "missing":
        del host["nodes"]["/dev/dri/renderD130"]

    plan = plan_for(host, target=IN_STEP, amd="all", **PER_TASK)

    assert checks(plan) == ["step-allocation"] and f"renderD130 is {how}" in plan.warnings[0]


def test_container_that_tasks_share_is_told_of_a_partition_that_policy_may_deny():
    host, policy = in_cgroup_without(partitioned(), 129, 132), {"deny": [WHOLE]}

    (warning,) = plan_for(host, policy, target=IN_STEP, amd="all", **PER_TASK).warnings

    assert "renderD129 may be part of a GPU that policy denies" in warning
    assert checks(plan_for(host, policy, target=WITH_HOSTS_DEV, amd="all", **PER_TASK)) == []
    by_name = plan_for(host, {"deny": ["renderD129"]}, target=IN_STEP, amd="all", **PER_TASK)
    assert "renderD129" not in given(by_name)


@pytest.mark.parametrize("variable", ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"])
@pytest.mark.parametrize(
    ("value", "inner", "warns"),
    [
        ("2", "2", True),
        ("2", f"GPU-{SERIAL}", True),
        ("2", "0", False),
        ("all", "2,3", False),
        ("0", f"GPU-{SERIAL}", False),
        ("2", "-1", False),
    ],
)
def test_rocm_that_counts_the_hosts_gpus_draws_a_warning_and_keeps_them(variable, value, inner, warns):
    plan = plan_for(amd_slingshot(), target=WITH_HOSTS_DEV, amd=value, **{variable: inner})

    assert checks(plan) == ["app-selection"] * warns
    assert ("/dev/dri" in plan.edits.covers) == (value != "all" and not warns)
