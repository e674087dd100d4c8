"""A pod against what it was allocated, and against a host whose libraries are not its module's."""

import json

import pytest

from devhook.model.allocation import ALLOCATION
from devhook.samples import gpu_node
from tests.support.driver import install_libraries, nvml_reports
from tests.support.oci import Bundle, refusal
from tests.support.routes import warned, warnings

VARIABLE, CONTROL = "NVIDIA_VISIBLE_DEVICES", ("/dev/nvidiactl", "/dev/nvidia-uvm")
UUIDS = [gpu["uuid"] for gpu in gpu_node().nvml]
KEYS = [uuid.lower() for uuid in UUIDS]


@pytest.fixture
def machine(simulate):
    machine = simulate(gpu_node())
    install_libraries(machine)
    nvml_reports(machine, gpu_node())
    return machine


@pytest.fixture(params=["hook", "wrapper"])
def pod(request, machine):
    def make(*gpus, value=None, **allocation):
        bundle = Bundle(machine, **({VARIABLE: value} if value else {})).in_pod()
        bundle.grant(*(f"/dev/nvidia{number}" for number in gpus), *CONTROL * bool(gpus))
        if allocation:
            bundle.annotations[ALLOCATION] = json.dumps(allocation)
        return bundle.through_wrapper() if request.param == "wrapper" else bundle

    return make


def test_gpus_that_a_pod_takes_by_its_own_variable_and_the_cluster_may_give_others_warn(machine, pod):
    taking = {"value": "void", "variables": [VARIABLE], "offered": KEYS[:3]}

    (beyond,) = warnings(pod(0, 1, 2, 3, own=KEYS[:1], **taking).run())
    (unasked,) = warnings(pod(1, **taking).run())

    assert f"{VARIABLE}: it takes nvidia1, nvidia2 beyond the 1 that the pod was allocated" in beyond
    assert "it takes nvidia1 that the pod was not allocated" in unasked and "[over-allocation]" in unasked
    machine.set_policy('checks.over-allocation = "refuse"\n')
    assert "it takes nvidia1" in refusal(pod(1, **taking).run())


def test_gpus_that_are_its_own_or_no_ones_or_that_it_did_not_ask_for_draw_nothing(pod):
    exporter = pod(0, 1, variables=[VARIABLE], offered=KEYS)
    exporter.process["capabilities"]["bounding"].append("CAP_SYS_ADMIN")

    for bundle in (
        pod(0, variables=[VARIABLE], own=["/dev/nvidia0"], offered=KEYS),
        pod(3, variables=[VARIABLE], offered=KEYS[:3]),
        pod(0, 1, promised=KEYS[:1], own=KEYS[:1], offered=KEYS),
        pod(promised=["0000:1c:00.0", "another plugin's"]),
        exporter,
    ):
        assert warned(bundle.run()) == []


@pytest.mark.parametrize("value", [UUIDS[1], "all", None])
def test_pod_that_lacks_the_gpu_that_it_was_allocated_is_told_of_the_runtime_class(machine, pod, value):
    bundle = pod(value=value, promised=KEYS[1:2], own=KEYS[1:2])

    said = refusal(bundle.run())

    assert "/dev/nvidia1 is missing" in said and "try: set runtimeClassName to nvidia" in said
    machine.set_policy("enforce = false\n")
    bundle.start()
    assert machine.json("ps")["containers"] == []


def test_pod_whose_own_variable_has_replaced_the_plugins_is_told_to_take_it_out(pod):
    allocation = {"promised": KEYS[1:2], "own": KEYS[1:2], "variables": [VARIABLE], "offered": KEYS}
    more, other = pod(0, 1, value="void", **allocation), pod(0, value="void", **allocation)
    other.hooks["createContainer"] = [{"path": "/bin/true", "args": ["nvidia-ctk"]}]

    assert "or take the variable out of the pod's env" in warnings(more.run())[0]
    assert "try: take the variable out of the pod's env" in refusal(other.run())


def test_with_no_word_of_an_allocation_both_remedies_are_given(pod):
    bundle = pod(value=UUIDS[1])

    for text in (None, "[", '{"promised": 1}'):
        bundle.annotations |= {ALLOCATION: text} if text else {}
        assert "in the pod's resources; if it does, set runtimeClassName" in refusal(bundle.run())


def load_module(machine, version="570.86.15"):
    machine.path("/sys/module/nvidia/version").write_text(version)


@pytest.mark.parametrize("mode", ["auto", "verify"])
def test_libraries_of_another_version_fail_doctor_drain_the_node_and_refuse_a_pod(machine, pod, mode):
    machine.set_policy(f'nvidia.mode = "{mode}"\n')
    assert machine.devhook("slurm", "health", "--no-drain").returncode == 0
    load_module(machine)

    doctor, health = machine.devhook("doctor"), machine.devhook("slurm", "health", "--no-drain")

    mismatch = "libcuda is version 550.54.15, and the loaded driver is 570.86.15"
    assert doctor.returncode == health.returncode == 1
    assert mismatch in doctor.stdout and mismatch in health.stdout + health.stderr
    assert refusal(pod(0, 1).run()).count(f"  every GPU: for compute, {mismatch}") == 1


def test_they_spare_a_pod_with_the_right_libcuda_with_no_gpu_or_with_every_device(machine, pod):
    load_module(machine)
    linked, by_cdi, library = pod(0), pod(0), machine.path("/usr/lib64/libcuda.so.550.54.15").read_bytes()
    machine.write(f"{by_cdi.rootfs}/usr/lib64/libcuda.so.570.86.15", library)
    machine.write(f"{linked.rootfs}/usr/lib64/driver/libcuda.so.570.86.15", library)
    machine.path(f"{linked.rootfs}/usr/lib64/libcuda.so.1").symlink_to("driver/libcuda.so.570.86.15")

    for bundle in (linked, by_cdi, pod(value="all"), pod(value="all").privileged().bind("/dev")):
        assert warned(bundle.run()) == []


def test_libraries_that_devhook_does_not_find_drain_no_node_and_refuse_no_pod(machine, pod):
    machine.path("/usr/lib64/libcuda.so.550.54.15").unlink()

    assert machine.devhook("slurm", "health", "--no-drain").returncode == 0
    assert warned(pod(0).run()) == []


def test_node_whose_gpus_all_await_their_driver_is_not_called_broken(machine):
    script = "from devhook.agent.node_condition import judge; print(*judge()[:2])"
    machine.set_policy("expect.nvidia = 4\n")

    def condition():
        return machine.run(machine.python, "-B", "-c", script, check=True).stdout.split()

    for count, gpu in enumerate(gpu_node().nvml, 1):
        machine.path(f"/sys/bus/pci/devices/{gpu['bdf']}/driver").unlink()
        machine.run("rm", "-r", f"/proc/driver/nvidia/gpus/{gpu['bdf']}", check=True)
        assert condition() == (["True", "DeviceBroken"] if count < 4 else ["Unknown", "DriverNotLoaded"])

    machine.path("/dev/infiniband/uverbs0").unlink()
    assert condition() == ["True", "DeviceBroken"]
