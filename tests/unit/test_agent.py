"""The agent's answers to a stand-in runtime, for what tests/kubernetes cannot make a real one do."""

import os
import signal
import socket
import struct
import subprocess
import sys
import threading

import pytest

from devhook.agent import adjustment, tasks, validator
from devhook.agent.host_copy import HostCopy
from devhook.agent.messages import NRI, TTRPC
from devhook.agent.plugin import Plugin
from devhook.agent.pod_container import PodContainer
from devhook.agent.policies import ChartPolicy
from devhook.errors import BadInput
from devhook.linux.events import Watcher
from devhook.model.allocation import ALLOCATION, Allocation
from devhook.policy import CLUSTER_POLICY, load_policy
from devhook.records import agents
from devhook.records.messages import record_refusal
from tests.support.machine import GUARD
from tests.support.waiting import eventually

HOLDING = {"linux": {"devices": [{"path": "/dev/infiniband/uverbs0"}]}}
EVERY_DEVICE = {"allow": True, "access": "rwm"}


class Runtime:
    def __init__(self, path):
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(path))
        listener.listen()
        self.plugin = Plugin(str(path), "/opt/devhook")
        self.thread = threading.Thread(target=self.plugin.serve)
        self.thread.start()
        with listener:
            self.connection, _ = listener.accept()
        self.connection.settimeout(10)
        self.registration = NRI.Registration.FromString(TTRPC.Request.FromString(self.receive()).payload)

    def receive(self):
        _, length = struct.unpack(">II", self.connection.recv(8, socket.MSG_WAITALL))
        return self.connection.recv(length, socket.MSG_WAITALL)[10:]

    def call(self, method, payload):
        """In frames of seven bytes, as the protocol allows."""
        body = TTRPC.Request(method=method, payload=payload).SerializeToString()
        data = struct.pack(">IIBB", len(body), 3, 1, 0) + body
        for part in (data[start : start + 7] for start in range(0, len(data), 7)):
            self.connection.sendall(struct.pack(">II", 1, len(part)) + part)
        response = TTRPC.Response.FromString(self.receive())
        assert response.status.code == 0
        return response.payload

    def introduce(self, name):
        self.call("Configure", NRI.Configuration(runtime=name).SerializeToString())
        self.call("Synchronize", b"")

    def close(self):
        self.plugin.stop()
        self.thread.join()
        self.connection.close()

    def create(self, **container):
        creation = NRI.Creation(pod={"namespace": "default"}, container=container)
        return NRI.CreationAnswer.FromString(
            self.call("CreateContainer", creation.SerializeToString())
        ).adjust


@pytest.fixture
def runtime(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    runtime = Runtime("nri.sock")
    yield runtime
    runtime.close()


@pytest.fixture
def set_policy(tmp_path, monkeypatch):
    monkeypatch.setattr("devhook.policy.POLICY_PATH", str(tmp_path / "policy.toml"))
    return (tmp_path / "policy.toml").write_text


@pytest.mark.parametrize(
    ("container", "hooks"),
    [
        ({"env": ["PATH=/bin"]}, 1),
        ({"env": ["RDMA_VISIBLE_DEVICES=" + "^," * 9999]}, 1),
        (HOLDING, 1),
        (HOLDING | {"hooks": {"prestart": [{"path": GUARD}]}}, 0),
        (HOLDING | {"hooks": adjustment.hook_only("/var/lib/devhook/current/agent-hook").hooks}, 0),
    ],
    ids=["nothing", "nonsense", "device", "wired in", "second agent"],
)
def test_hook_goes_once_to_every_container(runtime, container, hooks):
    assert len(runtime.create(**container).hooks.createRuntime) == hooks


@pytest.mark.parametrize("method", ["StateChange", "PostCreateContainer"])
def test_container_with_no_device_goes_without_the_hook_only_while_a_ban_may_have_stopped_it(
    runtime, daemon, method
):
    def hooks(name, **container):
        return len(runtime.create(id=name, name=name, **container).hooks.createRuntime)

    def created(name, **container):
        parts = {"pod": {"namespace": "default"}, "container": {"name": name, **container}}
        message = NRI.Change(event=5, **parts) if method == "StateChange" else NRI.Creation(**parts)
        runtime.call(method, message.SerializeToString())

    assert [hooks("plain"), hooks("plain"), hooks("other"), hooks("refused")] == [1, 0, 1, 1]
    assert [hooks("holder", **HOLDING), hooks("holder", **HOLDING)] == [1, 1]
    record_refusal({"container": "refused"}, "", [])
    assert hooks("refused") == 1

    created("plain")
    assert [hooks("plain"), hooks("plain")] == [1, 0]
    created("other", hooks=adjustment.hook_only("/opt/devhook").hooks)
    assert hooks("plain") == 1


@pytest.mark.parametrize(
    ("holders", "is_set"), [([], True), (["container"], False), (["container", "pod"], True)]
)
def test_allocation_is_told_unless_another_agent_has_told_it(holders, is_set):
    notes = {name: [{"key": ALLOCATION}] * (name in holders) for name in ("pod", "container")}
    pod, container = NRI.Pod(annotations=notes["pod"]), NRI.Container(annotations=notes["container"])

    assert bool(adjustment.adjustment(pod, container, "/guard", Allocation(("a",)), 0).annotations) == is_set


def test_container_is_not_checked_by_the_host_process_that_stands_for_its_vm(runtime, tmp_path):
    shim = subprocess.Popen(
        ["containerd-shim-kata-v2", "-c", "sleep 60 & echo $!; wait"],
        executable="/bin/sh",
        stdout=subprocess.PIPE,
    )
    with shim:
        started = NRI.Creation(container={"id": "vm", "pid": int(shim.stdout.readline()), **HOLDING})
        runtime.call("PostStartContainer", started.SerializeToString())
        runtime.plugin.running.check_new(None)
        os.kill(started.container.pid, signal.SIGKILL)

    assert runtime.plugin.running.counts() == (0, 0)


def test_container_with_a_device_that_cannot_be_checked_is_counted_until_it_is_removed(runtime):
    def tell(method, name, **container):
        runtime.call(method, NRI.Creation(container={"id": name, **container}).SerializeToString())

    # This process has no bundle.
    tell("PostStartContainer", "holder", pid=os.getpid(), **HOLDING)
    tell("PostStartContainer", "plain", pid=os.getpid())
    runtime.plugin.running.check_new(None)
    assert runtime.plugin.running.counts() == (0, 1)

    tell("RemoveContainer", "holder")
    assert runtime.plugin.running.counts() == (0, 0)


def test_agent_is_not_alive_while_an_answer_or_a_task_is_overdue(runtime, monkeypatch):
    monkeypatch.setattr("devhook.agent.plugin._LONGEST_ANSWER", 0)
    seen = []
    monkeypatch.setattr(runtime.plugin, "_answer", lambda *_: seen.append(tasks.is_alive()) or b"")

    runtime.call("Anything", b"")

    assert seen == [False]
    eventually(tasks.is_alive, "the answer to end")
    with tasks.watched(60):
        assert tasks.is_alive()


def test_no_error_of_its_own_fails_a_creation_or_leaves_it_unchecked(runtime, set_policy, monkeypatch):
    set_policy("kubernetes.tune = true")
    monkeypatch.setattr(adjustment, "make_plan", None)
    untuned = runtime.create(**HOLDING)
    assert untuned.hooks == adjustment.hook_only("/opt/devhook").hooks and untuned.rlimits
    set_policy("not TOML")
    assert runtime.create(**HOLDING) == adjustment.hook_only("/opt/devhook")

    assert NRI.CreationAnswer.FromString(
        runtime.call("CreateContainer", b"\xff" * 9)
    ).adjust.hooks.createRuntime
    assert runtime.call("Synchronize", b"\xff") == runtime.call("SomethingNew", b"") == b""


def test_tuning_leaves_a_limit_that_another_plugin_set(runtime, set_policy):
    set_policy("kubernetes.tune = true")

    assert [limit.type for limit in runtime.create(**HOLDING).rlimits] == ["RLIMIT_MEMLOCK"]
    assert not runtime.create(**HOLDING, rlimits=[{"type": "RLIMIT_MEMLOCK"}]).rlimits
    assert not runtime.create(env=["NVIDIA_VISIBLE_DEVICES=void"]).rlimits


@pytest.mark.parametrize(
    ("capabilities", "hard", "expected"),
    [("1000000", 65536, 2**64 - 1), ("0ffffff", None, 2**64 - 1), ("0ffffff", 65536, 65536)],
)
def test_memlock_is_lifted_only_as_far_as_the_runtime_can(monkeypatch, capabilities, hard, expected):
    monkeypatch.setattr("devhook.linux.process.status", lambda pid: {"CapEff": [capabilities]})
    monkeypatch.setattr("devhook.linux.process.id_map", lambda pid, kind: adjustment.IDENTITY)
    monkeypatch.setattr("devhook.linux.process.memlock_limit", lambda pid, **_: hard)

    assert adjustment.highest_memlock(1) == expected


def test_it_is_ready_once_the_last_part_of_the_runtimes_state_has_come(runtime):
    pods = NRI.Snapshot(pods=[{"id": "p", "name": "trainer", "uid": "u", "namespace": "a"}], more=True)
    containers = NRI.Snapshot(containers=[{"id": "c", "pod_id": "p", "name": "main"}])

    assert NRI.SnapshotAnswer.FromString(runtime.call("Synchronize", pods.SerializeToString())).more
    assert not runtime.plugin.is_connected
    runtime.call("Synchronize", containers.SerializeToString())
    assert runtime.plugin.is_connected
    assert runtime.plugin.containers == {"c": PodContainer("a", "trainer", "u", "main")}


CONTAINERD_BAN = """[plugins."io.containerd.nri.v1.nri".default_validator]
enable = true
reject_oci_hook_adjustment = true
"""
CRIO_BAN = """[crio.nri.default_validator]
nri_enable_default_validator = true
nri_validator_reject_oci_hook_adjustment = true
"""


@pytest.fixture
def daemon(runtime, tmp_path, monkeypatch):
    """A stand-in for the runtime's process, whose program notes its arguments and prints `settings`."""
    monkeypatch.setattr("devhook.records.stores.stores_of", lambda uid: [str(tmp_path)])
    monkeypatch.setattr("devhook.records.stores.ROOT_STORE", str(tmp_path))
    monkeypatch.setattr(agents, "BANS_DIRECTORY", str(tmp_path / "hook-bans"))
    monkeypatch.setattr(validator, "_PROC", str(tmp_path))
    process = tmp_path / str(os.getpid())
    process.mkdir()
    (process / "cwd").symlink_to(".")
    (process / "cmdline").write_text("daemon\0")
    (process / "exe").write_text('#!/bin/sh\necho "$*" >asked; exec cat settings\n')
    (process / "exe").chmod(0o755)
    return process


@pytest.mark.parametrize(
    ("name", "settings", "key"),
    [
        ("containerd", CONTAINERD_BAN, "reject_oci_hook_adjustment"),
        ("containerd", CONTAINERD_BAN.replace("enable = true", "enable = false"), ""),
        ("containerd", CONTAINERD_BAN.replace("oci_hook", "namespace"), ""),
        ("containerd", "version = 2", ""),
        ("containerd", "not TOML", ""),
        ("cri-o", CRIO_BAN, "nri_validator_reject_oci_hook_adjustment"),
        ("cri-o", CRIO_BAN.replace("validator = true", "validator = false"), ""),
        ("another", CONTAINERD_BAN, ""),
    ],
    ids=["ban", "off", "other ban", "no validator", "unreadable", "CRI-O's ban", "CRI-O's off", "unknown"],
)
def test_stand_in_that_bans_hooks_gets_only_the_tuning_and_no_ready_agent(
    runtime, daemon, set_policy, name, settings, key
):
    set_policy("kubernetes.tune = true")
    (daemon / "settings").write_text(settings)

    runtime.introduce(name)

    adjust = runtime.create(**HOLDING)
    assert adjust.rlimits and agents.connected_runtimes()
    assert (
        adjust.HasField("hooks") == runtime.plugin.is_ready() == bool(agents.served_runtimes()) == (not key)
    )
    assert (f" {key} = true" in runtime.plugin.ban) == bool(key)


@pytest.mark.parametrize(
    ("name", "arguments", "asked"),
    [
        ("containerd", "--log-level debug", "--config /etc/containerd/config.toml config dump"),
        ("containerd", "-c /a --config=/b/{c}.toml -a /d", "--config /b/{c}.toml config dump"),
        ("containerd", "-c here.toml", "--config here.toml config dump"),
        ("cri-o", "-l debug -c /a", "status --socket /var/run/crio/crio.sock config"),
        ("cri-o", "--listen /a.sock", "status --socket /a.sock config"),
    ],
)
def test_runtime_is_asked_about_the_path_that_it_was_started_with(daemon, name, arguments, asked):
    (daemon / "cmdline").write_text("\0".join(["daemon", *arguments.split(), ""]))

    validator.hook_ban(name, os.getpid())

    assert (daemon / "asked").read_text().strip() == asked


def test_ban_lasts_until_the_runtime_restarts_and_a_failure_to_ask_does_not(daemon, monkeypatch):
    assert not validator.hook_ban("containerd", os.getpid())
    (daemon / "settings").write_text(CONTAINERD_BAN)
    assert validator.hook_ban("containerd", os.getpid())

    (daemon / "settings").write_text("")
    assert validator.hook_ban("containerd", os.getpid())
    monkeypatch.setattr(validator, "start_time", lambda pid: 1)
    assert not validator.hook_ban("containerd", os.getpid())


def test_missing_socket_is_explained():
    with pytest.raises(BadInput, match="does not have NRI turned on"):
        Plugin("/run/no-such/nri.sock", []).serve()


@pytest.fixture
def start_agent(tmp_path, monkeypatch):
    """Installs a stand-in build, and makes this process its agent. Returns the copy."""
    build = tmp_path / "build"
    build.mkdir()

    def start(release, policy=None):
        (build / "devhook").write_text(release)
        copy = HostCopy(str(tmp_path / "host"))
        with copy.installed(build, policy) as own:
            monkeypatch.setattr(sys, "executable", str(own / "devhook"))
        copy.set_policy(policy or {})
        return copy

    return start


def test_copy_is_mended_replaced_and_removed_and_others_files_stay(tmp_path, start_agent):
    top = tmp_path / "host"
    top.mkdir()
    (top / "build-notes").write_text("not ours")
    program = top / "current/devhook"

    for release in ("one", "one", "two"):
        (copy := start_agent(release)).take_over()
        assert program.read_text() == release
        program.write_text("cut short by a power cut")
    assert len(list(top.iterdir())) == 4
    copy.look_after()
    assert len(list(top.iterdir())) == 3 and program.exists()
    copy.remove()

    assert [path.name for path in top.iterdir()] == ["build-notes"]


def test_policy_of_an_upgrade_that_fails_or_is_rolled_back_is_not_in_force(
    tmp_path, start_agent, monkeypatch
):
    in_force, others = tmp_path / "host/current" / CLUSTER_POLICY, []
    monkeypatch.setattr("devhook.agent.host_copy._others_builds", lambda: others)
    start_agent("one", {"enforce": False}).look_after()
    others.append(in_force.resolve().parent)

    (new := start_agent("one", {"enforce": True})).look_after()
    assert in_force.read_text() == '{"enforce": false}'
    new.take_over()
    assert in_force.read_text() == '{"enforce": true}'

    monkeypatch.setattr(sys, "executable", str(others.pop() / "devhook"))
    new.look_after()
    assert in_force.read_text() == '{"enforce": false}'


def test_agent_does_not_start_on_a_host_that_cannot_run_its_hook(devhook, monkeypatch):
    monkeypatch.setattr("devhook.cli.agent.SHELL", "/no/sh")

    status, _, said = devhook("agent")

    assert (status, "cannot run the hook" in said) == (2, True), said


FORK_DURING_IMPORT = """
import sys, threading, time
from devhook.agent.tasks import keep_forks_from_imports
from devhook.linux.child import run_in_child

def use():
    import slow
    return slow.VALUE

keep_forks_from_imports()
threading.Thread(target=use).start()
while "slow" not in sys.modules:
    time.sleep(0.01)
print(run_in_child(use, 10))
"""


def test_child_can_use_a_module_that_another_thread_was_importing(tmp_path):
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(0.3)\nVALUE = 7\n")

    assert subprocess.check_output([sys.executable, "-c", FORK_DURING_IMPORT], cwd=tmp_path) == b"7\n"


def test_pools_apply_over_the_common_policy_in_the_order_of_their_names():
    pools = {
        "b": {"nodeSelector": {"gpu": "h100", "zone": "1"}, "policy": {"expect": {"nvidia": 4}}},
        "a": {"nodeSelector": {"gpu": "h100"}, "policy": {"expect": {"nvidia": 8}, "deny": ["mlx5_1"]}},
    }
    policy = ChartPolicy(common := {"expect": {"rdma": 2}, "deny": ["mlx5_0"]}, pools)

    assert policy.for_node({"zone": "1"}) == common
    assert policy.for_node({"gpu": "h100"}) == {"expect": {"rdma": 2, "nvidia": 8}, "deny": ["mlx5_1"]}
    assert policy.for_node({"gpu": "h100", "zone": "1"})["expect"] == {"rdma": 2, "nvidia": 4}


def test_use_of_a_device_is_no_change_to_wait_for(tmp_path):
    events = Watcher(["/dev/no-such-family", str(tmp_path)], of_kernel=False)
    open(os.devnull, "w").close()
    assert not events.wait(0)

    (tmp_path / "policy.toml").touch()
    events.wait(0)
    open(tmp_path / "policy.toml", "a").close()
    assert events.wait(0)


def test_clusters_policy_counts_only_where_the_host_has_none(tmp_path, monkeypatch, set_policy):
    (tmp_path / CLUSTER_POLICY).write_text('{"enforce": false, "allow_namespaces": ["*"]}')
    monkeypatch.setattr(sys, "executable", str(tmp_path / "devhook"))
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert not load_policy().enforce

    set_policy("")

    assert load_policy().enforce and not load_policy().allows("default")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--copy-to=here"], "not an absolute path"),
        (["--retire"], "expected --daemon-set"),
        (["--cluster-policy={"], "goes with --copy-to"),
        (["--copy-to=/x", "--cluster-policy={"], "not valid JSON"),
        (["--copy-to=/x", '--cluster-policy={"enforce": "no"}'], "enforce"),
        (["--copy-to=/x", '--cluster-policy={"deny": ["0"]}'], "is not one device's"),
        (["--pools={}x"], "goes with --copy-to"),
        (["--copy-to=/x", '--pools={"a": {"policy": {}}}'], "nodeSelector"),
        (
            ["--copy-to=/x", '--pools={"a": {"nodeSelector": {}, "policy": {"deny": ["0"]}}}'],
            "--pools: a: deny",
        ),
        (["--taint=1"], "expected --daemon-set"),
        (["--taint=-1", "--daemon-set=a/b"], "not a number of nodes"),
        (["--copy-to=/x"], "only with the packaged build"),
    ],
)
def test_bad_options_are_explained_before_anything_changes(devhook, options, cause):
    status, _, said = devhook("agent", *options)

    assert (status, cause in said) == (2, True), said


@pytest.mark.parametrize(
    ("namespace", "gets"), [("team-a", True), ("hpc", True), ("team", False), ("my-team-a", False)]
)
def test_plan_for_a_namespace_follows_the_patterns(devhook, set_policy, tmp_path, namespace, gets):
    set_policy('allow_namespaces = ["team-*", "hpc"]')
    options = ["--host=six-adapters", f"--policy={tmp_path}/policy.toml"]

    said = devhook("plan", *options, f"--namespace={namespace}", "MELLANOX_VISIBLE_DEVICES=all")[1]

    assert ("uverbs0" in said, "[nothing-granted]" in said) == (gets, not gets)


def test_pod_whose_namespace_is_in_doubt_matches_no_pattern(devhook, set_policy):
    set_policy('allow_namespaces = ["*"]')

    assert load_policy().allows("any") and not load_policy().allows("")
    assert devhook("plan", "--namespace=", "RDMA_VISIBLE_DEVICES=all")[0] == 2
