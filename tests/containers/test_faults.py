"""Hosts that cannot be read, and devices that come or go during a start."""

import shutil

import pytest

from devhook.samples import VGPU_UUIDS, gpu_node, six_adapters, vgpu
from tests.support.cases import FIFTH, FIFTH_NODES
from tests.support.machine import GUARD, PROGRAM
from tests.support.oci import Bundle, refusal, usable
from tests.support.tools import need

ALL = {"MELLANOX_VISIBLE_DEVICES": "all"}
FIFTH_FUNCTION = "/sys/bus/pci/devices/0000:82:00.0"


def make_unreadable(machine, path):
    machine.path(path).unlink()
    machine.path(path).symlink_to("/proc/self/mem")


def traced(bundle, *options):
    trace = ["strace", "-fo", "/tmp/trace", *options, GUARD]
    bundle.hooks["prestart"] = [{"path": need("strace"), "args": trace}]
    return bundle


def run_with_change(bundle, change):
    """The change comes after the hook has planned, when it first mounts something or makes a node."""
    machine = bundle.machine
    watcher = f"until grep -qs 'mount(\\|mknodat(' /tmp/trace; do sleep 0.01; done; {change}"
    helper = machine.spawn("sh", "-ec", watcher)
    done = traced(bundle, "--trace=mount,mknodat", "--inject=mount,mknodat:delay_exit=700ms:when=1").run()
    assert helper.wait(10) == 0
    return done


def test_adapter_that_has_lost_its_driver_link_keeps_its_index_and_refuses(machine):
    machine.path("/sys/bus/pci/devices/0000:03:00.0/driver").unlink()

    for value in ("all", "0"):
        said = refusal(Bundle(machine, MELLANOX_VISIBLE_DEVICES=value).run())
        assert "(mlx5_0): it is arriving or leaving: it has lost its driver" in said
    assert usable(Bundle(machine, MELLANOX_VISIBLE_DEVICES="4").run()) == FIFTH_NODES
    assert machine.devhook("doctor", "--engine=none").returncode == 1


def test_gpu_that_has_lost_its_driver_link_refuses(simulate):
    machine = simulate(gpu_node())
    machine.path("/sys/bus/pci/devices/0000:1a:00.0/driver").unlink()

    assert "it has lost its driver" in refusal(Bundle(machine, NVIDIA_VISIBLE_DEVICES="all").run())
    assert "nvidia1" in usable(Bundle(machine, NVIDIA_VISIBLE_DEVICES="1").run())


@pytest.mark.parametrize("shared", [True, False])
def test_adapter_that_its_class_does_not_list_is_not_taken_for_another_namespaces(machine, shared):
    machine.path("/sys/class/infiniband/mlx5_4").unlink()
    if shared:
        machine.write("/sys/module/ib_core/parameters/netns_mode", "Y\n")
        shutil.rmtree(machine.path(f"{FIFTH_FUNCTION}/infiniband/mlx5_4"))

    assert "(mlx5_4): it is arriving or leaving" in refusal(Bundle(machine, **ALL).run())


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (f"rm -r {FIFTH_FUNCTION}/infiniband_verbs", "the kernel no longer has /dev/infiniband/uverbs4"),
        (f"rm {FIFTH_FUNCTION}/driver", "it has lost its driver"),
        ("echo mlx5_9 >/sys/class/infiniband_mad/umad4/ibdev", "no longer has /dev/infiniband/umad4"),
        ("cd /sys/class/infiniband_mad; cp -P umad4 umad9", "umad9 has appeared during this start"),
        ("rm /sys/class/misc/rdma_cm", "the kernel no longer has /dev/infiniband/rdma_cm"),
    ],
)
def test_adapter_that_changes_after_the_plan_refuses(machine, change, said):
    assert said in refusal(run_with_change(Bundle(machine, **FIFTH), change))


@pytest.mark.parametrize(
    ("host", "value", "gone"),
    [(gpu_node, "0", "/proc/driver/nvidia/gpus/0000:1a:00.0"), (vgpu, VGPU_UUIDS[0], "/sys/class/vfio/70")],
)
def test_gpu_or_vgpu_that_leaves_after_the_plan_refuses(simulate, host, value, gone):
    bundle = Bundle(simulate(host()), NVIDIA_VISIBLE_DEVICES=value)

    assert "the kernel no longer has /dev/" in refusal(run_with_change(bundle, f"rm -r {gone}"))


def test_another_adapter_may_leave_during_a_start(machine):
    change = "rm -r /sys/bus/pci/devices/0000:03:00.0/infiniband* /sys/class/infiniband/mlx5_0"

    assert usable(run_with_change(Bundle(machine, **FIFTH), change)) == FIFTH_NODES


def test_listing_that_fails_once_is_not_an_empty_host(machine):
    options = ["-P", "/sys/class/infiniband", "--inject=openat:error=ENFILE:when=1"]

    said = refusal(traced(Bundle(machine, **ALL), *options).run())

    assert "cannot read /sys/class/infiniband: Too many open files in system (ENFILE)" in said


@pytest.mark.parametrize("file", ["infiniband_mad/umad1/ibdev", "infiniband_verbs/uverbs1/ibdev"])
def test_unreadable_entry_refuses_its_own_adapter_and_shifts_no_index(machine, file):
    make_unreadable(machine, f"/sys/class/{file}")

    for value in ("all", "1"):
        said = refusal(Bundle(machine, MELLANOX_VISIBLE_DEVICES=value).run())
        assert f"(mlx5_1): cannot read /sys/class/{file}: Input/output error (EIO)" in said
    assert usable(Bundle(machine, MELLANOX_VISIBLE_DEVICES="4").run()) == FIFTH_NODES


def test_unreadable_entry_that_policy_withholds_blocks_nothing(machine):
    machine.set_policy('rdma.issm = "never"')
    make_unreadable(machine, "/sys/class/infiniband_mad/issm4/ibdev")

    assert usable(Bundle(machine, **FIFTH).run()) == FIFTH_NODES - {"issm4"}


def test_unreadable_gpu_shifts_no_index(simulate):
    machine = simulate(gpu_node())
    make_unreadable(machine, "/proc/driver/nvidia/gpus/0000:1a:00.0/information")

    assert "nvidia1" in usable(Bundle(machine, NVIDIA_VISIBLE_DEVICES="1").run())
    assert "information: Input/output error" in refusal(Bundle(machine, NVIDIA_VISIBLE_DEVICES="0").run())


def test_unreadable_function_refuses_all_only_if_it_may_be_an_adapter(simulate):
    host = six_adapters()
    disk = host.function("0000:60:00.0", "144d:a808", "0x010802", "nvme")
    card = host.function("0000:61:00.0", "15b3:101b", "0x020700", "")
    machine = simulate(host)
    for function in (disk, card):
        make_unreadable(machine, f"{function}/class")

    assert "0000:61:00.0/class: Input/output error" in refusal(Bundle(machine, **ALL).run())
    assert len(usable(Bundle(machine, MELLANOX_VISIBLE_DEVICES="all,^61:00.0").run())) == 19


def test_unreadable_cgroup_is_not_the_root_cgroup(machine):
    script = f"""#!/bin/sh
        state=$(cat)
        pid=$(echo "$state" | sed 's/.*"pid":\\([0-9]*\\).*/\\1/')
        mount --bind /proc/$$/mem /proc/$pid/cgroup
        echo "$state" | {GUARD}
    """
    hook = machine.write("/srv/work/hook", script, 0o755)
    bundle = Bundle(machine, **FIFTH)
    bundle.hooks["prestart"][0]["path"] = hook

    assert "/cgroup: Input/output error" in refusal(bundle.run())


@pytest.mark.parametrize("limit", [6, 8, 11, 14])
def test_too_few_descriptors_give_the_whole_set_or_a_clear_line(machine, limit):
    bundle = Bundle(machine, **FIFTH)
    argv = ["prlimit", f"--nofile={limit}", PROGRAM, "prestart"]
    bundle.hooks["prestart"] = [{"path": need("prlimit"), "args": argv}]

    done = bundle.run()

    assert usable(done) == FIFTH_NODES if done.returncode == 0 else "Too many open files" in refusal(done)
