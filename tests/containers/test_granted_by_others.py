"""Containers that hold a device and set no variable, or `void`: recorded, and judged by the rule."""

import os

import pytest

from devhook.samples import VGPU_UUIDS, gpu_node, six_adapters, vgpu
from tests.support import hosts
from tests.support.cases import QUIET_POLICY
from tests.support.machine import PROGRAM, USER
from tests.support.oci import Bundle, refusal, usable
from tests.support.routes import first_line, limit_memlock, plugin_nodes, warned, warnings, with_verbs

GPU_NODES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
both_routes = pytest.mark.parametrize("wrapped", [False, True], ids=["hook", "wrapper"])


def holding(machine, *paths, wrapped=False, **env):
    bundle = Bundle(machine, **env).grant(*paths)
    return bundle.through_wrapper() if wrapped else bundle


def listed(machine, **who):
    containers = machine.json("ps", **who)["containers"]
    return [(each["id"], [device["name"] for device in each["devices"]]) for each in containers]


@both_routes
@pytest.mark.parametrize("env", [{}, {"MELLANOX_VISIBLE_DEVICES": "void"}], ids=["unset", "void"])
def test_pod_with_no_rdma_cm_is_refused_or_by_policy_warned_and_listed(machine, wrapped, env):
    bundle = with_verbs(holding(machine, "/dev/infiniband/uverbs0", wrapped=wrapped, **env)).in_pod()
    assert first_line(bundle.run()).endswith("(rdma_cm is missing)")
    machine.set_policy('checks.granted-by-others = "warn"')

    (warning,) = warnings(bundle.run())
    assert "rdma_cm is missing" in warning and warning.endswith("[granted-by-others]")
    bundle.start()
    assert listed(machine) == [(bundle.name, ["mlx5_0"])]


@both_routes
def test_cdi_spec_with_a_stale_uvm_major_refuses_unless_policy_lets_it_off(simulate, wrapped):
    machine = simulate(gpu_node())
    bundle = holding(machine, *GPU_NODES, wrapped=wrapped, NVIDIA_VISIBLE_DEVICES="void")
    assert warned(bundle.run()) == []
    bundle.linux["devices"][2]["major"] = bundle.linux["resources"]["devices"][3]["major"] = 499

    assert first_line(bundle.run()).endswith("(nvidia-uvm is stale)")
    machine.set_policy('checks.granted-by-others = "warn"')
    (warning,) = warnings(bundle.run())
    assert "nvidia-uvm is stale" in warning and warning.endswith("[granted-by-others]")
    machine.set_policy('checks.granted-by-others = "ignore"')
    assert warned(bundle.run()) == []


def test_vgpu_without_the_vfio_control_node_warns_and_refuses_a_pod(simulate):
    machine = simulate(vgpu())
    bundle = holding(machine, "/dev/vfio/70")

    assert first_line(holding(machine, "/dev/vfio/70").in_pod().run()).endswith("(vfio is missing)")
    assert warned(bundle.run()) == ["granted-by-others"]
    bundle.start()
    assert listed(machine) == [(bundle.name, [VGPU_UUIDS[0]])]


def test_plugins_variable_must_name_the_device_that_it_gave(machine):
    def start(bdf):
        return with_verbs(holding(machine, *plugin_nodes(4), PCIDEVICE_NVIDIA_COM_RDMA=bdf)).in_pod().run()

    assert warned(start("0000:82:00.0")) == []
    assert "names it, but the container has 0000:82:00.0 (mlx5_4)" in first_line(start("0000:82:00.1"))


def test_pod_with_another_vfio_group_than_its_plugin_names_is_refused(simulate):
    machine = simulate(vgpu())
    pod = holding(machine, "/dev/vfio/70", "/dev/vfio/vfio", MDEV_PCI_RESOURCE_X=VGPU_UUIDS[1]).in_pod()

    assert "MDEV_PCI_RESOURCE_X names it" in first_line(pod.run())


def test_volume_with_no_rules_is_one_warning_for_all_of_its_nodes(machine):
    (warning,) = warnings(Bundle(machine).bind("/dev/infiniband").run())

    assert "and 5 more like it" in warning and warning.endswith("[stray-node]")


@both_routes
def test_plugins_adapter_that_stayed_in_the_hosts_network_namespace_refuses(machine, wrapped):
    machine.write("/sys/module/ib_core/parameters/netns_mode", "N\n")
    bundle = with_verbs(holding(machine, *plugin_nodes(4), wrapped=wrapped)).in_pod()
    bundle.linux["namespaces"].append({"type": "network"})

    assert "in another network namespace" in first_line(bundle.run())


@pytest.mark.parametrize(
    ("policy", "outcomes"),
    [
        ('deny = ["mlx5_4"]', ["refused", "granted-by-others", "granted-by-others"]),
        ('rdma.umad = "required"', ["refused"] * 3),
        ('rdma.issm = "never"', ["withheld"] * 3),
        ("expect.rdma = 7", ["", "expect", ""]),
    ],
)
def test_policy_holds_for_a_pod_as_far_as_it_asks_for_its_adapter(machine, policy, outcomes):
    machine.set_policy(f"{policy}\n{QUIET_POLICY}")
    paths = (*plugin_nodes(4), "/dev/infiniband/issm4")

    runs = [holding(machine, *paths, RDMA_VISIBLE_DEVICES=v).in_pod().run() for v in ("4", "all", "void")]

    assert ["refused" if done.returncode else " ".join(warned(done)) for done in runs] == outcomes


@both_routes
def test_container_with_no_variable_is_refused_for_a_warning_only_by_a_level_in_the_policy(simulate, wrapped):
    machine = simulate(hosts.unplug(six_adapters(), "mlx5_4"))
    bundle = limit_memlock(with_verbs(holding(machine, *plugin_nodes(4), wrapped=wrapped)))

    machine.set_policy('deny = ["mlx5_4"]\nrdma.umad = "required"\nexpect.rdma = 9\n')
    assert set(warned(bundle.run())) == {"granted-by-others", "memlock", "port-down"}
    machine.set_policy("[rdma")
    assert warned(bundle.run()) == ["memlock", "port-down", "set-up"]
    machine.set_policy('rdma.port_down = "refuse"')
    assert "no active port" in first_line(bundle.run())
    machine.set_policy('checks.port-down = "refuse"')
    assert "no active port" in first_line(bundle.run())


@both_routes
@pytest.mark.parametrize("path", ["/sys/class/infiniband_verbs/uverbs4/dev", "/sys/class/infiniband"])
def test_unreadable_host_does_not_refuse_a_container_with_no_variable(machine, wrapped, path):
    bundle = with_verbs(holding(machine, *plugin_nodes(4), wrapped=wrapped))
    place = machine.run("realpath", path, check=True).stdout.strip()
    machine.run("rm", "-r", place, check=True)
    machine.path(place).symlink_to(os.path.basename(place))

    assert usable(bundle.run()) == {"uverbs4", "rdma_cm"}


def test_unwritable_records_do_not_refuse_it_either(machine):
    machine.write("/run/devhook", "not a directory")

    assert warned(holding(machine, *plugin_nodes(4)).run()) == ["verbs-provider"]


def test_oci_guard_runs_devhook_only_for_a_container_that_holds_something(simulate):
    host = gpu_node()
    host.mdev("0000:1a:00.0", VGPU_UUIDS[0], "nvidia-258", "GRID T4-1Q", 70)
    machine = simulate(host, build="source")
    machine.write(PROGRAM, "#!/bin/sh\necho devhook ran >&2\nexit 1\n", 0o755)

    # The usual script would itself name the nodes.
    assert Bundle(machine).run("true").returncode == 0
    for path in ("/dev/infiniband/uverbs0", "/dev/nvidia0", "/dev/vfio/70"):
        assert "devhook ran" in refusal(holding(machine, path).run("true"))
    assert "devhook ran" in refusal(Bundle(machine).bind("/dev/infiniband").run("true"))


def mounting(enroot, *paths):
    """The variables of a job whose /dev has only these nodes, by the admin's fstab."""
    lines = "".join(f"{path} {path} none x-create=auto,bind\n" for path in paths)
    fstab = enroot.machine.write("/etc/enroot/mounts.d/rdma.fstab", lines)
    if enroot.kind == "real":
        return {"ENROOT_RESTRICT_DEV": "y"}
    return {"ENROOT_RESTRICT_DEV": "y", "ENROOT_MOUNTS": fstab}


def test_enroot_job_is_checked_for_what_its_fstab_gives(machine, enroot_on):
    machine.set_policy(QUIET_POLICY)
    enroot = enroot_on(machine)

    assert warned(enroot.start(**mounting(enroot, "/dev/infiniband/uverbs4"))) == ["granted-by-others"]
    assert warned(enroot.start(**mounting(enroot, "/dev/infiniband"))) == []
    assert warned(enroot.start(**mounting(enroot, *plugin_nodes(4)))) == []
    machine.set_policy("[broken")
    assert "verbs-provider" in warned(enroot.start(**mounting(enroot, *plugin_nodes(4))))

    enroot.spawn(**mounting(enroot, *plugin_nodes(4)))
    assert listed(machine, user=USER) == [("job", ["mlx5_4"])]


def test_enroot_guard_runs_devhook_only_for_a_job_that_holds_something(simulate, enroot_on):
    machine = simulate(build="source")
    enroot = enroot_on(machine)
    machine.write(PROGRAM, "#!/bin/sh\necho devhook ran >&2\nexit 1\n", 0o755)

    assert enroot.start(**mounting(enroot, "/dev/zero")).returncode == 0
    assert "devhook ran" in refusal(enroot.start(**mounting(enroot, "/dev/infiniband/uverbs4")))
