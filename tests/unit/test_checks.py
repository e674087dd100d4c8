"""Each check's conditions, levels and remedies, on plans for simulated hosts."""

import json
import marshal

import pytest

from devhook.checks.inside import verified
from devhook.families.rdma import links, scan
from devhook.linux import network
from devhook.model.device import NodeView
from devhook.model.spec import DeviceRule, Given
from devhook.plan.observing import observe
from devhook.samples import SAMPLES, gpu_node, six_adapters
from devhook.snapshot import SnapshotHost
from tests.support import hosts
from tests.support.plans import plan_for
from tests.support.routes import plugin_nodes

NAMES = [f"mlx5_{number}" for number in range(6)]
POD, SLURM = {"namespace": "default"}, {"under_enroot": True, "under_slurm": True}
GID = "fe80:0000:0000:0000:0a00:27ff:fe00:0001"


def holding(*numbers):
    return {**POD, "given": Given(frozenset(plugin_nodes(*numbers)), rules=(DeviceRule(True, "c"),))}


def checks(plan):
    return sorted(finding.check for finding in plan.findings)


def zero_guid():
    host = six_adapters()
    host.write(hosts.entry(host, "mlx5_4"), node_guid="0000:0000:0000:0000")
    return host


def slow():
    return hosts.set_port(six_adapters(), "mlx5_4", rate="2.5 Gb/sec (1X SDR)")


# The check, a host, what policy expects, the container's facts and variables, and the cause of a refusal.
CASES = [
    (
        "port-down",
        lambda: hosts.unplug(six_adapters(), "mlx5_4"),
        {},
        {},
        {},
        "(mlx5_4): it has no active port",
    ),
    ("link-degraded", slow, {"link_gbps": 200}, {}, {}, "(mlx5_4): its port 1 runs at 2.5 of the 200"),
    ("memlock", six_adapters, {}, {"memlock": 8 << 20}, {}, "the memlock limit is 8192 KiB"),
    ("addressing", zero_guid, {}, {}, {}, "(mlx5_4): its node GUID is zero"),
    ("app-selection", six_adapters, {}, {}, {"UCX_NET_DEVICES": "mlx5_0:1"}, "DEVICES: it names mlx5_0"),
]


@pytest.mark.parametrize(
    ("check", "host", "expect", "facts", "env", "cause"), CASES, ids=[c[0] for c in CASES]
)
@pytest.mark.parametrize(
    ("target", "value"),
    [({}, "mlx5_4"), (SLURM, "mlx5_4"), (holding(4), "mlx5_4"), (holding(4), "all"), (holding(4), "void")],
    ids=["plain", "slurm", "pod-names", "pod-all", "pod-void"],
)
def test_check_warns_by_default_and_follows_policy(check, host, expect, facts, env, cause, target, value):
    def plan(level=None, **more):
        policy = {"expect": expect, "checks": {check: level} if level else {}}
        return plan_for(host(), policy, target=target | facts, rdma=value, **env, **more)

    assert [(finding.check, finding.level) for finding in plan().findings] == [(check, "warn")]
    assert checks(plan("ignore")) == checks(plan("ignore", DEVHOOK_STRICT="1")) == []
    assert checks(plan(DEVHOOK_STRICT="0")) == [check] and not plan(DEVHOOK_STRICT="0").problems
    for refused in (plan("refuse"), plan(DEVHOOK_STRICT="1"), plan("refuse", DEVHOOK_STRICT="0")):
        assert cause in refused.refusal().summary and refused.refusal().summary.endswith(")")


def test_checks_table_wins_over_a_familys_own_key():
    policy = {"rdma": {"port_down": "refuse"}, "checks": {"port-down": "ignore"}}

    assert checks(plan_for(hosts.unplug(six_adapters(), "mlx5_4"), policy, rdma="4")) == []


@pytest.mark.parametrize("target", [{}, holding(*range(6))], ids=["injecting", "verifying"])
def test_all_minds_ports_that_are_down_alike_only_if_too_few_are_left(target):
    def findings(expected, *down):
        policy = {"expect": {"active_ports": expected}}
        plan = plan_for(hosts.unplug(six_adapters(), *down), policy, target=target, rdma="all")
        return [finding.text for finding in plan.findings]

    assert findings(0, *NAMES[:5]) == findings(3, *NAMES[1::2]) == []
    assert findings(6, *NAMES[1::2]) == ["it has 3 of the 6 expected active ports"]
    assert findings(6, *NAMES) == ["none of the 6 has an active port"]


def test_adapter_is_not_called_down_because_the_active_one_before_it_does_not_open():
    host = six_adapters()
    plan = plan_for(host, target={**POD, "given": Given(frozenset(["/dev/infiniband"]))}, rdma="all")
    (grant,) = plan.grants
    views = {node.path: node.view() for audit in grant.audits for node in audit.nodes}

    held, findings = verified(grant, views | {"/dev/infiniband/uverbs0": NodeView()})
    seen = observe(plan.condition, grant, held, lambda: None, findings)

    assert len(held) == 5 and checks(plan.then((), [seen])) == []


@pytest.mark.parametrize(("index", "empty"), [("0", False), ("1", True), ("255", True), ("-1", False)])
@pytest.mark.parametrize("variable", ["NCCL_IB_GID_INDEX", "UCX_IB_GID_INDEX"])
def test_gid_index_must_name_an_address(variable, index, empty):
    assert checks(plan_for(hosts.roce(GID), rdma="all", **{variable: index})) == ["addressing"] * empty


def test_gid_index_means_nothing_to_infiniband():
    assert checks(plan_for(six_adapters(), rdma="all", NCCL_IB_GID_INDEX="3")) == []


def test_virtual_function_with_a_zero_guid_warns_and_efa_does_not():
    host = six_adapters()
    path = host.function("0000:03:00.2", "15b3:101c", "0x020700", "mlx5_core", physfn="0000:03:00.0")
    host.rdma_device(path, "mlx5_6")
    host.write(hosts.entry(host, "mlx5_6"), node_guid="0000:0000:0000:0000")

    assert checks(plan_for(host, mellanox="0000:03:00.2")) == ["addressing"]
    assert checks(plan_for(hosts.efa(), rdma="all")) == []


def test_zero_guid_is_found_on_an_adapter_that_only_the_pods_network_namespace_shows(monkeypatch):
    inside, host = SnapshotHost(zero_guid().snapshot()), zero_guid()
    host.remove(hosts.entry(host, "mlx5_4"))
    host.remove("/sys/class/infiniband/mlx5_4")
    host.write("/sys/module/ib_core/parameters", netns_mode="N")
    monkeypatch.setattr(network, "run_in_network_of", lambda pid, look: marshal.loads(marshal.dumps(look())))
    for module in (links, scan):
        monkeypatch.setattr(module, "Host", lambda: inside)

    plan = plan_for(host, target={**holding(4), "own_network": True, "pid": 7}, rdma="void")

    assert checks(plan) == ["addressing"]


@pytest.mark.parametrize(
    ("host", "policy", "env", "why"),
    [
        (hosts.efa, {}, {"mellanox": "all"}, "the variable counts none of them"),
        (six_adapters, {"deny": NAMES}, {"rdma": "all"}, "policy denies them"),
        (hosts.roce, {}, {"rdma": "all,^mlx5_0"}, "the request excludes them"),
    ],
)
def test_request_that_gives_nothing_says_why(host, policy, env, why):
    (finding,) = plan_for(host(), policy, **env).findings

    assert finding.check == "nothing-granted" and finding.text.endswith(why)


def test_nothing_is_missed_where_nothing_was_wanted_or_only_nvlink_has_adapters():
    assert checks(plan_for(six_adapters(), rdma="none")) == []
    assert checks(plan_for(hosts.hgx_b200(adapters=()), mellanox="all")) == []


@pytest.mark.parametrize(
    ("target", "memlock", "network"),
    [
        ({}, "--ulimit", "--network host"),
        (holding(0), "IPC_LOCK", "hostNetwork"),
        ({"under_enroot": True}, "ulimit -l", "ENROOT_UNSHARE_NET"),
        (SLURM, "as the cluster's admin", "ENROOT_UNSHARE_NET"),
    ],
)
def test_remedy_suits_its_reader(target, memlock, network):
    plan = plan_for(hosts.roce(), target={**target, "memlock": 65536, "own_network": True}, rdma="0")

    remedies = {finding.check: finding.remedy for finding in plan.findings}

    assert memlock in remedies["memlock"] and network in remedies["addressing"]
    assert not target or "--" not in " ".join(remedies.values())


@pytest.fixture
def ask(devhook, tmp_path):
    def run(host, *arguments):
        (tmp_path / "host.json").write_text(json.dumps(host.snapshot()))
        return devhook(*arguments, "--host", tmp_path / "host.json")[1]

    return run


@pytest.fixture
def doctor(ask):
    def run(host):
        findings = json.loads(ask(host, "doctor", "--json"))["findings"]
        return [(each["check"], each["level"]) for each in findings if each["level"] != "ok"]

    return run


@pytest.mark.parametrize("host", [*SAMPLES.values(), hosts.efa, hosts.omni_path, hosts.hgx_b200, hosts.roce])
def test_doctor_finds_nothing_on_a_healthy_host(doctor, host):
    assert doctor(host()) == []


@pytest.mark.parametrize("bdf", ["0000:1a:00.0", "0000:1c:00.0"], ids=["gpu", "adapter"])
@pytest.mark.parametrize(
    ("now", "slot", "narrow"), [(16, 16, False), (8, 16, True), (8, 8, False), (0, 16, False)]
)
def test_doctor_finds_a_pcie_link_that_is_narrower_than_it_can_be(doctor, bdf, now, slot, narrow):
    host = gpu_node()
    host.write(host.functions[bdf], current_link_width=now, max_link_width=16)
    host.write(host.functions[bdf].rpartition("/")[0], max_link_width=slot)

    assert doctor(host) == [("link-degraded", "warning")] * narrow


def test_doctor_holds_the_ports_to_what_policy_expects(doctor):
    host = hosts.unplug(slow(), "mlx5_0")
    host.policy = {"expect": {"active_ports": 6, "link_gbps": 200}, "checks": {"link-degraded": "refuse"}}

    assert sorted(set(doctor(host))) == [("link-degraded", "error"), ("port-down", "warning")]


@pytest.mark.parametrize(
    ("module", "kernel", "works"),
    [
        ("UNIX Open Kernel Module", "5.14.0", True),
        ("UNIX Open Kernel Module", "5.4.0", False),
        ("UNIX", "6.8", False),
    ],
)
def test_doctor_wants_peer_memory_or_dma_buf_beside_adapters(doctor, module, kernel, works):
    host = gpu_node()
    host.remove("/sys/module/nvidia_peermem")
    host.write("/proc/driver/nvidia", version=f"NVRM version: NVIDIA {module} for x86_64  550.54.15")
    host.write("/proc/sys/kernel", osrelease=kernel)

    assert doctor(host) == ([] if works else [("gpudirect", "warning")])
    host.policy = {"checks": {"gpudirect": "ignore"}}
    assert doctor(host) == []


def test_list_shows_each_adapters_rate_and_firmware(ask):
    header, *rows = (line.split() for line in ask(slow(), "list").partition("\n\n")[0].splitlines())
    columns = [[row[header.index(name)] for name in ("GB/S", "FIRMWARE")] for row in rows]
    fifth = json.loads(ask(slow(), "list", "--json"))["devices"][4]

    assert columns[3:5] == [["200", "20.43.1014"], ["2.5", "20.43.1014"]]
    assert (fifth["ports"][0]["gbps"], fifth["firmware"]) == (2.5, "20.43.1014")


def test_plan_with_a_rootfs_that_is_not_a_directory_is_bad_input(devhook, tmp_path):
    status, _, said = devhook(
        "plan", "--host=six-adapters", "--rootfs", tmp_path / "no", "RDMA_VISIBLE_DEVICES=0"
    )

    assert status == 2 and str(tmp_path / "no") in said
