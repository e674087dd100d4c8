"""Beside Kubernetes, NVIDIA's toolkit and VM runtimes: break nothing, and give nothing away."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from devhook.samples import VGPU_UUIDS, aws_p4d, gpu_node, vgpu
from tests.support.oci import Bundle, nodes, refusal, shown, usable

CUDA_IMAGE = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}
GPU_ONE = ("/dev/nvidia1", "/dev/nvidiactl", "/dev/nvidia-uvm")
GPU_ONE_NODES = {"nvidia1", "nvidiactl", "nvidia-uvm"}


@pytest.fixture
def machine(simulate):
    return simulate(gpu_node())


def test_unprivileged_pod_takes_nothing_by_setting_variables(machine):
    done = (
        Bundle(machine, **CUDA_IMAGE, MELLANOX_VISIBLE_DEVICES="all", NVIDIA_MOFED="enabled").in_pod().run()
    )
    assert usable(done) == set() and "mlx5_0" in shown(done)

    for variable in ("NVIDIA_VISIBLE_DEVICES", "RDMA_VISIBLE_DEVICES"):
        assert "is missing in the container" in refusal(Bundle(machine, **{variable: "0"}).in_pod().run())


def test_allowed_namespace_gets_adapters_but_not_gpus(machine):
    machine.set_policy('allow_namespaces = ["hpc"]')
    bundle = Bundle(machine, **CUDA_IMAGE, MELLANOX_VISIBLE_DEVICES="0")

    assert usable(bundle.in_pod("hpc").run()) == {"uverbs0", "umad0", "issm0", "rdma_cm"}


def test_device_plugins_pod_starts_untouched_and_half_a_gpu_does_not(machine):
    def pod(*paths):
        return (
            Bundle(machine, NVIDIA_VISIBLE_DEVICES="GPU-5a3c9e11-7b2d-4f60-8c11-0d9e8f7a6b5c")
            .in_pod()
            .grant(*paths)
        )

    whole = pod(*GPU_ONE)
    assert usable(whole.run()) == GPU_ONE_NODES
    assert not machine.path(f"{whole.rootfs}/usr").exists()
    assert "/dev/nvidia-uvm is missing in the container" in refusal(pod(*GPU_ONE[:2]).run())


def test_held_gpu_must_be_whole_even_under_all(machine):
    assert "/dev/nvidiactl is missing" in refusal(
        Bundle(machine, **CUDA_IMAGE).in_pod().grant("/dev/nvidia1").run()
    )


def test_gpu_operators_own_pod_starts_on_a_half_installed_node(machine):
    for path in ("/dev/nvidia-uvm", "/dev/nvidia2"):
        machine.path(path).unlink()
    bundle = Bundle(machine, **CUDA_IMAGE).in_pod("gpu-operator").grant("/dev/nvidia0").privileged()

    assert usable(bundle.run()) == {"nvidia0"}


@pytest.mark.parametrize("value", ["/var/run/nvidia-container-devices", "nvidia.com/gpu=1", "void", "none"])
def test_values_meant_for_others_pass(machine, value):
    assert (
        usable(Bundle(machine, NVIDIA_VISIBLE_DEVICES=value).in_pod().grant(*GPU_ONE).run()) == GPU_ONE_NODES
    )


def test_kubevirt_pod_is_judged_without_regard_to_owners(simulate):
    machine = simulate(vgpu())
    plugin = {"MDEV_PCI_RESOURCE_NVIDIA_COM_GRID_RTX6000-3Q": VGPU_UUIDS[0]}

    for env in (plugin, {"VFIO_VISIBLE_DEVICES": VGPU_UUIDS[0]}):
        bundle = Bundle(machine, **env).in_pod().run_as(107).grant("/dev/vfio/70", "/dev/vfio/vfio")
        assert bundle.run("ls /dev/vfio").stdout.split() == ["70", "vfio"]


@pytest.mark.parametrize("default", ["", f'[defaults]\nVFIO_VISIBLE_DEVICES = "{VGPU_UUIDS[1]}"'])
@pytest.mark.parametrize("env", [{}, {"VFIO_VISIBLE_DEVICES": "none"}])
def test_kubevirt_pods_own_nodes_are_not_judged_by_owner_where_devhook_may_give_more(simulate, default, env):
    machine = simulate(vgpu())
    machine.set_policy(f'allow_namespaces = ["vms"]\n{default}')
    bundle = Bundle(machine, **env).in_pod("vms").run_as(107).grant("/dev/vfio/70", "/dev/vfio/vfio")

    done = bundle.run("ls /dev/vfio")

    assert done.stdout.split() == ["70", "vfio"] and "/dev/vfio/70" not in done.stderr, done.stderr


def test_kata_pod_is_left_alone_and_an_annotation_does_not_make_one(machine):
    bundle = Bundle(machine, **CUDA_IMAGE, MELLANOX_VISIBLE_DEVICES="0").in_pod()
    bundle.annotations["io.kubernetes.cri-o.RuntimeHandler"] = "kata-qemu"
    assert "is missing in the container" in refusal(bundle.run())

    # runc, under that name, stands in for Kata's shim.
    machine.path("/usr/bin/containerd-shim-kata-v2").symlink_to(bundle.runtime[0])
    bundle.runtime[0] = "/usr/bin/containerd-shim-kata-v2"

    assert usable(bundle.run()) == set()


def test_thread_id_in_place_of_a_pid_is_a_vm_runtimes(machine):
    bundle = Bundle(machine, MELLANOX_VISIBLE_DEVICES="0")
    bundle.save()
    with ThreadPoolExecutor(1) as pool:
        state = {"id": "vm", "bundle": bundle.directory, "pid": pool.submit(threading.get_native_id).result()}
        done = machine.devhook("prestart", stdin=json.dumps(state))

    assert done.returncode == 0 and "is left to the VM runtime" in done.stderr


def legacy_hook(machine, *paths):
    """A stand-in for NVIDIA's hook, which makes nodes that the spec does not list."""
    script = "".join(f"cp -a {path} /proc/$pid/root$PWD/rootfs/dev/\n" for path in paths)
    pid = """pid=$(sed 's/.*"pid":\\([0-9]*\\).*/\\1/')"""
    return {
        "path": machine.write("/usr/bin/nvidia-container-runtime-hook", f"#!/bin/sh\n{pid}\n{script}", 0o755)
    }


def test_legacy_hook_is_verified_and_adapters_are_still_given(machine):
    def served(*paths):
        bundle = Bundle(machine, NVIDIA_VISIBLE_DEVICES="1", MELLANOX_VISIBLE_DEVICES="0").grant(*GPU_ONE)
        del bundle.linux["devices"]
        bundle.hooks["prestart"].insert(0, legacy_hook(machine, *paths))
        return bundle.run()

    assert usable(served(*GPU_ONE)) == GPU_ONE_NODES | {"uverbs0", "umad0", "issm0", "rdma_cm"}
    assert "/dev/nvidia-uvm is missing" in refusal(served(*GPU_ONE[:2]))


def test_mig_manager_beside_the_legacy_hook_is_not_judged_by_other_instances_caps(simulate):
    host = gpu_node()
    host.mig(0, gi=1)
    host.mig(1, gi=1)
    machine = simulate(host)
    bundle = Bundle(machine, NVIDIA_VISIBLE_DEVICES="1", NVIDIA_MIG_MONITOR_DEVICES="all")
    bundle.grant(*GPU_ONE, "/dev/nvidia-caps/nvidia-cap147", "/dev/nvidia-caps/nvidia-cap148")
    del bundle.linux["devices"]
    bundle.hooks["prestart"].insert(0, legacy_hook(machine, *GPU_ONE, "/dev/nvidia-caps"))

    found = nodes(bundle.run())

    assert (found["nvidia-caps/nvidia-cap148"], found["nvidia-caps/nvidia-cap13"]) == ("opens", "denied")


def test_legacy_hook_that_runs_later_is_not_forestalled(machine):
    bundle = Bundle(machine, NVIDIA_VISIBLE_DEVICES="1")
    bundle.hooks["prestart"].append(legacy_hook(machine))

    assert usable(bundle.run()) == set()


def test_gpu_that_was_given_without_its_rule_refuses_even_under_all(machine):
    bundle = Bundle(machine, **CUDA_IMAGE).in_pod().grant(*GPU_ONE, rule=False)

    assert "/dev/nvidia1 is there, but the container's cgroup denies it" in refusal(bundle.run())


def test_directory_of_nodes_with_rules_for_one_adapter_passes(machine):
    bundle = Bundle(machine, MELLANOX_VISIBLE_DEVICES="all").in_pod().bind("/dev/infiniband")
    del bundle.grant("/dev/infiniband/uverbs1", "/dev/infiniband/rdma_cm").linux["devices"]

    assert bundle.run().returncode == 0


def test_efa_pod_is_not_judged_by_the_mellanox_variable(simulate):
    bundle = Bundle(simulate(aws_p4d()), MELLANOX_VISIBLE_DEVICES="all").in_pod()

    assert usable(bundle.grant("/dev/infiniband/uverbs0").run()) == {"uverbs0"}
