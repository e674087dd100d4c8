"""The table in docs/rule.md, cell by cell, for every family, in real containers."""

import json
import os
import re
import stat

import pytest

from devhook.samples import gpu_node
from devhook.samples.builder import SimulatedHost
from tests.support import hosts
from tests.support.every_family import KITS, WAYS, bundle_with, host_with_every_family
from tests.support.oci import Bundle, refusal, usable
from tests.support.routes import first_line, plugin_nodes, warned, warnings, with_verbs
from tests.support.tools import REPO

RULE = {
    "stale": ("refuse", "refuse", "warn"),
    "partial": ("refuse", "warn", "warn"),
    "degraded": ("warn", "warn", "warn"),
}
COLUMNS = dict(zip(WAYS, (0, 0, 0, 1, 2, 2), strict=True))
CELLS = [
    (row, family)
    for row in RULE
    for family in KITS
    if row != "degraded" or family in ("rdma", "nvidia", "cxi")
]


def spoil(machine, row, family):
    """Returns what a message must then have, and the container's further variables."""
    own, *_, shared = (*KITS[family].nodes, *KITS[family].nodes[:1])[: max(2, len(KITS[family].nodes))]
    if row == "stale":
        numbers = machine.path(own).stat().st_rdev
        machine.path(own).unlink()
        os.mknod(machine.path(own), stat.S_IFCHR, os.makedev(os.major(numbers), os.minor(numbers) + 20))
        machine.path(own).chmod(0o666)
        return f"{own} is stale", {}
    if row == "partial" and (family == "amd" or shared == own):
        machine.path(own).chmod(0o600)
        return f"{own} is closed", {}
    if row == "partial":
        machine.path(shared).unlink()
        return f"{shared} is missing", {}
    if family == "nvidia":
        return "the image needs cuda>=99", {"NVIDIA_REQUIRE_CUDA": "cuda>=99"}
    files = {
        "rdma": "infiniband/mlx5_0/ports/1/state",
        "cxi": "../bus/pci/devices/0000:44:00.0/properties/link",
    }
    machine.run("sh", "-c", f"echo 0 >/sys/class/{files[family]}", check=True)
    return "it has no active port", {}


def outcome(done, said):
    if done.returncode:
        return "refuse" if said in refusal(done) else done.stderr
    return "warn" if any(said in warning for warning in warnings(done)) else f"nothing: {done.stderr}"


@pytest.mark.parametrize(("row", "family"), CELLS)
def test_level_follows_from_what_is_found_and_how_the_device_came(simulate, row, family):
    machine = simulate(host_with_every_family())
    said, env = spoil(machine, row, family)

    found = {way: outcome(bundle_with(machine, family, way, **env).run("true"), said) for way in WAYS}

    assert found == {way: RULE[row][column] for way, column in COLUMNS.items()}


def test_manual_has_this_table():
    rows = re.findall(
        r"(?m)^\|[^|]+\| (refuse|warn) \| (\w+) \| (\w+) \|$", (REPO / "docs/rule.md").read_text()
    )

    assert rows == list(RULE.values())


@pytest.mark.parametrize("family", KITS)
def test_whole_device_draws_nothing_however_it_came(simulate, family):
    machine = simulate(host_with_every_family())

    assert [warnings(bundle_with(machine, family, way).run("true")) for way in WAYS] == [[]] * len(WAYS)


@pytest.mark.parametrize("family", KITS)
def test_on_a_host_without_the_hardware_all_gives_nothing_and_a_name_refuses(simulate, family):
    machine, (variable, name, _) = simulate(SimulatedHost()), KITS[family]

    assert "no such device" in refusal(Bundle(machine, **{variable: name}).run())
    if family != "vfio":
        assert "no such device" in refusal(Bundle(machine, **{variable: "0"}).run())
        assert warnings(Bundle(machine, **{variable: "all"}).run()) == []


@pytest.mark.parametrize("hardware", ["tegra", "nouveau"])
def test_all_warns_of_hardware_that_devhook_cannot_give(simulate, hardware):
    host = SimulatedHost()
    if hardware == "tegra":
        host.node("/dev/nvhost-gpu", 499, 0)
    else:
        host.function("0000:1a:00.0", "10de:1eb8", "0x030200", "nouveau")

    (warning,) = warnings(Bundle(simulate(host), NVIDIA_VISIBLE_DEVICES="all").run())

    assert hardware in warning.lower() and warning.endswith("[nothing-granted]")


def test_privileged_container_is_judged_only_on_what_it_names(simulate):
    machine = simulate(host_with_every_family())
    machine.run("sh", "-c", "rm /sys/bus/pci/devices/*/driver", check=True)

    def start(**env):
        nodes = (node for kit in KITS.values() for node in kit.nodes)
        return Bundle(machine, **env).privileged().grant(*nodes).in_pod().run("true")

    assert warned(start()) == warned(start(NVIDIA_VISIBLE_DEVICES="all")) == []
    assert "lost its driver" in refusal(start(NVIDIA_VISIBLE_DEVICES="0"))


@pytest.mark.parametrize(
    ("way", "starts"), [("variable", False), ("pod and variable", True), ("pod", True), ("defaults", True)]
)
def test_read_error_refuses_only_where_devhook_was_to_serve_a_variable(simulate, way, starts):
    machine = simulate(host_with_every_family())
    bundle = bundle_with(machine, "rdma", way)
    machine.run("sh", "-c", "cd /sys/class/infiniband_verbs/uverbs0; rm dev; ln -s dev dev", check=True)

    assert outcome(bundle.run("true"), "cannot read") == ("warn" if starts else "refuse")


@pytest.mark.parametrize(
    ("policy", "env", "way", "expected"),
    [
        ('checks.granted-by-others = "warn"', {}, "pod", "warn"),
        ('checks.granted-by-others = "warn"', {}, "pod and variable", "refuse"),
        ('checks.granted-by-others = "refuse"', {}, "volume", "refuse"),
        ("", {"DEVHOOK_STRICT": "1"}, "defaults", "refuse"),
        ("enforce = false", {"DEVHOOK_STRICT": "1"}, "pod", "warn"),
    ],
)
def test_policy_and_a_strict_job_move_a_level(simulate, policy, env, way, expected):
    machine = simulate(host_with_every_family())
    said, _ = spoil(machine, "partial", "rdma")

    assert outcome(bundle_with(machine, "rdma", way, policy, **env).run("true"), said) == expected


def test_typo_in_the_policy_is_named_and_lets_off_no_pod(simulate):
    machine = simulate(hosts.unplug(gpu_node(), "mlx5_0"))
    pod = with_verbs(Bundle(machine, "crun").in_pod().grant(*plugin_nodes(0)))
    machine.set_policy('[checks]\nport-down = "refuse"\nmemlok = "ignore"\n')

    done = pod.run()

    assert "no active port" in first_line(done) and "checks.memlok; did you mean memlock?" in done.stderr


def test_policy_with_a_typo_gives_no_device_that_it_may_have_denied(machine):
    machine.set_policy('denny = ["mlx5_0"]\n[defaults]\nMELLANOX_VISIBLE_DEVICES = "all"\n')

    done = Bundle(machine).run()

    assert usable(done) == set()
    assert "did you mean deny?" in refusal(Bundle(machine, MELLANOX_VISIBLE_DEVICES="0").run())


@pytest.mark.parametrize("wrapped", [False, True])
def test_refusal_has_the_requests_problem_and_the_images(machine, wrapped):
    machine.set_policy('checks.verbs-provider = "refuse"')
    bundle = Bundle(machine, MELLANOX_VISIBLE_DEVICES="0,99")

    said = refusal((bundle.through_wrapper() if wrapped else bundle).run())

    assert "no such device" in said and "the image has no libibverbs" in said


@pytest.mark.parametrize(
    ("main", "drop_in"),
    [('deny = ["mlx5_0", "3"]', ""), ('deny = ["mlx5_0"]', 'hosts = "lab*"\nenforce = false')],
    ids=["beside a bad entry", "beside a file for unknown hosts"],
)
def test_error_in_the_policy_lifts_no_denial(machine, main, drop_in):
    machine.set_policy(main)
    machine.write("/etc/devhook/policy.d/lab.toml", drop_in)
    pod = Bundle(machine, RDMA_VISIBLE_DEVICES="0").in_pod().grant(*plugin_nodes(0))
    machine.write("/etc/devhook/policy.d/z.toml", 'allow_namespaces = ["other"]')

    assert "policy denies it" in first_line(pod.run())


def test_adapters_that_come_with_every_gpu_are_no_allocation(simulate):
    machine = simulate(host_with_every_family())
    machine.write("/sys/module/ib_core/parameters/netns_mode", "N\n")

    def start(in_pod, **env):
        bundle = Bundle(machine, **env).grant(*plugin_nodes(0, 1))
        bundle.linux["namespaces"].append({"type": "network"})
        return outcome((bundle.in_pod() if in_pod else bundle).run(), "in another network namespace")

    assert [start(True), start(True, NVIDIA_MOFED="enabled"), start(False)] == ["refuse", "warn", "warn"]


@pytest.mark.parametrize(
    ("gives", "starts"), [({}, True), ({"rdma": {"uverbs": "/dev/infiniband/uverbs5"}}, False)]
)
def test_plugins_function_must_be_there_only_if_it_comes_with_nodes(machine, gives, starts):
    info = json.dumps({"0000:82:00.1": {"generic": {"deviceID": "0000:82:00.1"}, **gives}})
    pod = (
        Bundle(machine, PCIDEVICE_NET="0000:82:00.1", PCIDEVICE_NET_INFO=info)
        .in_pod()
        .grant(*plugin_nodes(0))
    )

    done = with_verbs(pod).run()

    assert warnings(done) == [] if starts else "PCIDEVICE_NET names it" in first_line(done)


@pytest.mark.parametrize("lacking", [0, 1])
def test_pod_with_half_a_mig_instance_is_refused(simulate, lacking):
    host = gpu_node()
    host.mig(0, 1), host.mig(0, 2)
    caps = ["/dev/nvidia-caps/nvidia-cap12", "/dev/nvidia-caps/nvidia-cap13"]
    pod = Bundle(simulate(host)).in_pod().grant(*KITS["nvidia"].nodes, caps[1 - lacking])

    assert f"{caps[lacking]} is missing in the container" in refusal(pod.run("true"))
    assert warnings(pod.grant(caps[lacking]).run("true")) == []


def test_vfio_node_that_devhook_gives_a_pod_must_open_for_its_user(simulate):
    machine = simulate(host_with_every_family())
    machine.path("/dev/vfio/70").chmod(0o600)

    assert warnings(bundle_with(machine, "vfio", "pod and variable").run("true")) == []
    given = bundle_with(machine, "vfio", "variable", 'allow_namespaces = ["default"]').in_pod()
    assert "/dev/vfio/70 is closed to" in refusal(given.run("true"))
