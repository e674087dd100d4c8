"""GPU, vGPU and VFIO requests."""

import errno

import pytest

from devhook.errors import BadInput
from devhook.model.spec import Given
from devhook.policy import Policy
from devhook.samples import VGPU_UUIDS, gpu_node, vgpu
from devhook.samples.builder import DRIVER_VERSION, MAJORS, SimulatedHost
from devhook.snapshot import SnapshotHost
from devhook.snapshot.capture import capture
from tests.support.plans import audits, chosen, given, plan_for, refused

THIRD = "GPU-5a3c9e12-7b2d-4f60-8c11-0d9e8f7a6b5c"
TOOLKIT_CONFIG = "/etc/nvidia-container-runtime/config.toml"
ACCEPT_VARIABLES = "accept-nvidia-visible-devices-envvar-when-unprivileged"
ACCEPT_MOUNTS = "accept-nvidia-visible-devices-as-volume-mounts"
TOOLKIT_HOOK = frozenset(["nvidia-container-runtime-hook"])
TOOLKIT_BEFORE = {"earlier_hooks": TOOLKIT_HOOK}


def mounting(*ids):
    return {"null_mounts": tuple(f"/var/run/nvidia-container-devices/{name}" for name in ids)}


@pytest.fixture
def host():
    return gpu_node()


@pytest.mark.parametrize(
    "value",
    [
        "2",
        THIRD,
        THIRD.upper(),
        "0000:B1:00.0",
        "00000000:b1:00.0",
        f"{THIRD}::0,{THIRD}::3",
        "nvidia2/vgpu1",
    ],
)
def test_ways_to_name_a_gpu(host, value):
    assert given(plan_for(host, nvidia=value)) == {"nvidia2", "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"}


@pytest.mark.parametrize("value", ["4", THIRD[:12], "0:0", "auto", "nvidia.com/gpu=0"])
def test_unknown_gpu_refuses(host, value):
    assert "2 = 0000:b1:00.0 (nvidia2)" in refused(plan_for(host, nvidia=value))


def test_index_is_pci_order_not_the_minor():
    host = SimulatedHost()
    host.nvidia_driver()
    host.gpu("0000:80:00.0", minor=0)
    host.gpu("0000:10:00.0", minor=1)

    assert chosen(plan_for(host, nvidia="0")) == ["nvidia1"]


def test_none_still_gives_control_nodes_and_libraries(host):
    plan = plan_for(host, nvidia="none")

    assert given(plan) == {"nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"} and plan.edits.files


@pytest.mark.parametrize(
    ("capabilities", "nodes", "files"),
    [
        ("utility", set(), {"libnvidia-ml.so.1", "nvidia-smi"}),
        (
            "compute",
            {"nvidia-uvm", "nvidia-uvm-tools"},
            {"libcuda.so.1", "libcuda.so", "libnvidia-nvvm.so.4"},
        ),
        ("graphics", {"card0", "renderD128"}, set()),
        (
            "video",
            {"nvidia-uvm", "nvidia-uvm-tools"},
            {"libnvcuvid.so.1", "libcuda.so.1", "libcuda.so", "libnvidia-nvvm.so.4"},
        ),
    ],
)
def test_capabilities_choose_nodes_and_files(host, capabilities, nodes, files):
    plan = plan_for(host, nvidia="0", NVIDIA_DRIVER_CAPABILITIES=capabilities)

    assert given(plan) == {"nvidia0", "nvidiactl", *nodes}
    assert {name for file in plan.edits.files for name in file.names if DRIVER_VERSION not in name} == files
    assert ("for graphics, libGLX_nvidia is not installed" in "".join(plan.warnings)) == (
        "graphics" in capabilities
    )


def test_display_needs_modeset_and_a_misspelt_capability_refuses(host):
    assert "nvidia-modprobe -m" in refused(plan_for(host, nvidia="0", NVIDIA_DRIVER_CAPABILITIES="display"))
    assert "unknown capability cuda" in refused(plan_for(host, nvidia="0", NVIDIA_DRIVER_CAPABILITIES="cuda"))


@pytest.mark.parametrize(
    ("variable", "value", "driver", "nodes"),
    [
        ("NVIDIA_GDRCOPY", "enabled", "gdrdrv", {"gdrdrv": 0}),
        ("NVIDIA_GDS", "enabled", "nvidia-fs", {"nvidia-fs0": 0, "nvidia-fs1": 1}),
        ("NVIDIA_NVSWITCH", "enabled", "nvidia-nvswitch", {"nvidia-nvswitchctl": 255, "nvidia-nvswitch0": 0}),
        ("NVIDIA_IMEX_CHANNELS", "7", "nvidia-caps-imex-channels", {"nvidia-caps-imex-channels/channel7": 7}),
    ],
)
def test_switch_gives_its_nodes_or_refuses(host, variable, value, driver, nodes):
    assert f"{variable}: /dev/" in refused(plan_for(host, nvidia="0", **{variable: value}))
    for name, minor in nodes.items():
        host.node(f"/dev/{name}", MAJORS[driver], minor)

    added = (
        plan_for(host, nvidia="0", **{variable: value}).nodes.keys() - plan_for(host, nvidia="0").nodes.keys()
    )

    assert added == {f"/dev/{name}" for name in nodes}


def test_mofed_adds_every_adapter_unless_a_narrower_request_conflicts(host):
    assert chosen(plan_for(host, nvidia="0", NVIDIA_MOFED="enabled")) == ["nvidia0", "mlx5_0", "mlx5_1"]
    plan = plan_for(host, nvidia="0", mellanox="1", NVIDIA_MOFED="enabled")
    assert chosen(plan) == ["nvidia0", "mlx5_1"] and "conflicts with MELLANOX" in plan.warnings[0]


def test_gpu_brings_its_mig_instances_except_the_denied(host):
    denied, _ = host.mig(0, gi=1), host.mig(0, gi=2)

    assert chosen(plan_for(host, nvidia="0")) == ["nvidia0", "nvidia0/gi1/ci0", "nvidia0/gi2/ci0"]
    assert chosen(plan_for(host, {"deny": [denied]}, nvidia="0")) == ["nvidia0", "nvidia0/gi2/ci0"]
    assert "policy denies it" in refused(plan_for(host, {"deny": [host.nvml[0]["uuid"]]}, nvidia="0:1"))


def test_mig_management_is_for_privileged_containers(host):
    host.write("/proc/driver/nvidia/capabilities/mig", config="DeviceFileMinor: 1")
    host.node("/dev/nvidia-caps/nvidia-cap1", MAJORS["nvidia-caps"], 1, 0o400)
    request = {"nvidia": "0", "NVIDIA_MIG_CONFIG_DEVICES": "all"}

    assert "CAP_SYS_ADMIN" in refused(plan_for(host, **request))
    assert "nvidia-cap1" in given(plan_for(host, target={"sys_admin": True}, **request))


def test_all_skips_other_drivers_gpus_and_refuses_for_a_driverless_one(host):
    host.function("0000:d0:00.0", "10de:1eb8", "0x030200", "nouveau")
    assert len(chosen(plan_for(host, nvidia="all"))) == 4

    host.function("0000:d1:00.0", "10de:1eb8", "0x030200", "")
    assert "0000:d1:00.0: it has no driver" in refused(plan_for(host, nvidia="all"))


def test_missing_libcuda_refuses_unless_the_image_carries_the_driver(host):
    host.remove(f"/usr/lib64/libcuda.so.{DRIVER_VERSION}")

    assert "libcuda is not installed on the host" in refused(plan_for(host, nvidia="0"))
    plan = plan_for(host, {"nvidia": {"libraries": False}}, nvidia="0")
    assert "nvidia0" in given(plan) and not plan.edits.files


@pytest.mark.parametrize(
    ("directory", "root"),
    [
        ("/usr/lib/x86_64-linux-gnu/nvidia/current", ""),
        ("/usr/lib/x86_64-linux-gnu/nvidia/tesla-470", ""),
        ("/opt/nv", ""),
        ("/usr/lib64", "/run/driver"),
        ("/lib64", "/usr/local/nvidia"),
    ],
)
def test_libraries_are_found_where_drivers_put_them(directory, root):
    host = SimulatedHost()
    host.nvidia_driver(root + directory)
    host.gpu("0000:10:00.0")
    host.files["/etc/ld.so.conf.d/nv.conf"] = "# NVIDIA\n/opt/nv\n"

    policy = {"nvidia": {"driver_root": root or "/"}}

    for source in (host, capture(SnapshotHost(host.snapshot()), Policy(policy))):
        plan = plan_for(source, policy, nvidia="0")
        assert plan.edits.files[0].source == f"{root}{directory}/libcuda.so.{DRIVER_VERSION}"


@pytest.mark.parametrize(
    ("mode", "target", "injects", "verifies"),
    [
        ("auto", {}, True, False),
        ("auto", TOOLKIT_BEFORE, False, True),
        ("auto", {"later_hooks": TOOLKIT_HOOK}, False, False),
        ("auto", {"namespace": "a", "privileged": True}, False, True),
        ("inject", TOOLKIT_BEFORE, True, False),
        ("inject", {"namespace": "a"}, False, True),
        ("inject", {"namespace": "a", "privileged": True}, True, False),
        ("verify", {}, False, True),
        ("off", {}, False, False),
    ],
)
def test_inject_or_verify(host, mode, target, injects, verifies):
    plan = plan_for(host, {"nvidia": {"mode": mode}}, target=target, nvidia="0")

    assert (bool(given(plan)), bool(audits(plan))) == (injects, verifies)


def test_toolkits_accept_settings_are_honoured(host):
    host.files[TOOLKIT_CONFIG] = "accept-nvidia-visible-devices-envvar-when-unprivileged = false # locked\n"
    assert given(plan_for(host, nvidia="0")) == set()
    assert chosen(plan_for(host, target={"sys_admin": True}, nvidia="0")) == ["nvidia0"]

    host.files[TOOLKIT_CONFIG] += "accept-nvidia-visible-devices-as-volume-mounts = true\n"
    assert chosen(plan_for(host, target=mounting(THIRD), nvidia="0")) == ["nvidia2"]


def test_pod_is_not_refused_for_a_mig_uuid_that_the_host_cannot_resolve(host):
    uuid = host.mig(0, gi=1)
    host.nvml.clear()

    assert given(plan_for(host, target={"namespace": "a"}, nvidia=uuid)) == set()
    assert "cannot be resolved" in refused(plan_for(host, nvidia=uuid))


def test_all_never_includes_vgpus_or_their_parent():
    assert given(plan_for(vgpu(), nvidia="all")) == set()
    assert "never selects VFIO" in refused(plan_for(vgpu(), vfio="all"))
    assert "no such device" in refused(plan_for(vgpu(), vfio="0"))


def test_vgpu_that_goes_after_the_wrapper_chose_it_refuses():
    host = vgpu()
    (device,) = plan_for(host, nvidia=VGPU_UUIDS[0]).devices
    pinned = {"nvidia": [[], []], "vfio": [[device.id], []]}
    host.remove(f"/sys/bus/mdev/devices/{device.name}")

    assert "gone during this start" in refused(plan_for(host, target={"pinned": pinned}, nvidia=device.name))


def test_gpu_that_cannot_be_read_after_the_wrapper_chose_it_is_not_said_to_be_gone():
    host = gpu_node()
    (device,) = plan_for(host, nvidia="0").devices
    errors = {f"/proc/driver/nvidia/gpus/{device.bdf}/information": errno.EIO}
    target = {"pinned": {"nvidia": [[device.id], []]}}

    said = refused(plan_for(host.snapshot() | {"errors": errors}, target=target, nvidia="0"))

    assert "information: Input/output error" in said and "gone" not in said


def test_parent_with_no_vgpus_refuses():
    host = vgpu()
    host.remove("/sys/bus/mdev")

    assert "serves vGPUs, and has none yet" in refused(plan_for(host, nvidia="05:00.0"))


def test_physical_function_gives_the_vgpus_on_its_virtual_functions():
    host = SimulatedHost()
    host.gpu("0000:41:00.0")
    for function, type_id in ((4, 1147), (5, 0), (6, 1147)):
        host.vgpu_function(f"0000:41:00.{function}", "0000:41:00.0", type_id, group=80 + function)

    assert given(plan_for(host, nvidia="41:00.0")) == {"84", "86", "vfio"}
    assert "no such device" in refused(plan_for(host, nvidia="41:00.5"))


def test_policy_decides_which_vfio_devices_are_handed_out():
    host = vgpu()
    host.vfio_device(host.function("0000:60:00.0", "10de:20b0", "0x030200", "vfio-pci"), 9)
    host.vfio_device(host.function("0000:60:00.1", "10de:1aef", "0x040300", "vfio-pci"), 9)
    allowed = {"vfio": {"passthrough": True}}

    assert "vfio.passthrough = true" in refused(plan_for(host, vfio="60:00.0"))
    assert given(plan_for(host, allowed, vfio="60:00.0")) == {"9", "vfio"}
    assert "bound to vfio-pci" in refused(plan_for(host, allowed, nvidia="60:00.0"))
    assert "which policy denies" in refused(plan_for(host, {**allowed, "deny": ["60:00.1"]}, vfio="60:00.0"))
    assert "vfio.mdev = true" in refused(plan_for(host, {"vfio": {"mdev": False}}, nvidia=VGPU_UUIDS[0]))
    assert "policy denies it" in refused(plan_for(host, {"deny": ["05:00.0"]}, vfio=VGPU_UUIDS[0]))


def test_holding_a_groups_node_does_not_turn_passthrough_on():
    host = vgpu()
    host.vfio_device(host.function("0000:60:00.0", "10de:20b0", "0x030200", "vfio-pci"), 9, iommufd=True)
    holding = {"given": Given(frozenset(["/dev/vfio/9", "/dev/vfio/vfio"]))}

    assert "vfio.passthrough = true" in refused(plan_for(host, target=holding, vfio="60:00.0"))
    assert not plan_for(host, target={**holding, "namespace": "a"}, vfio="60:00.0").problems
    assert not any(audit.findings for audit in audits(plan_for(host, target=holding, vfio=VGPU_UUIDS[0])))


def test_denial_by_uuid_holds_when_nvml_does_not_answer(host):
    policy = {"deny": [host.mig(0, gi=1)]}
    host.nvml.clear()

    assert "UUID cannot be learned" in refused(plan_for(host, policy, nvidia="0"))
    assert chosen(plan_for(host, policy, nvidia="1")) == ["nvidia1"]


def test_denying_a_gpu_by_uuid_denies_its_vgpus():
    host = vgpu()

    assert "denies its parent" in refused(
        plan_for(host, {"deny": [host.nvml[0]["uuid"]]}, vfio=VGPU_UUIDS[0])
    )


@pytest.mark.parametrize("below", ["", "/0000:05:00.0/information"])
def test_denial_of_a_vgpus_parent_holds_when_that_cannot_be_read(below):
    host, path = vgpu(), f"/proc/driver/nvidia/gpus{below}"
    snapshot, policy = host.snapshot() | {"errors": {path: 5}}, {"deny": [host.nvml[0]["uuid"]]}
    holding = {"given": Given(frozenset(["/dev/nvidiactl"]))}

    assert f"cannot read {path}" in refused(plan_for(snapshot, policy, target=holding, vfio=VGPU_UUIDS[0]))
    assert given(plan_for(snapshot, target=holding, vfio=VGPU_UUIDS[0])) == {"70", "vfio"}


@pytest.mark.parametrize("when", ["earlier_hooks", "later_hooks"])
def test_naming_a_denied_gpu_refuses_whenever_the_toolkit_runs(host, when):
    policy, target = {"deny": ["nvidia0"]}, {when: TOOLKIT_HOOK}

    assert "policy denies it" in refused(plan_for(host, policy, target=target, nvidia="0"))
    assert not plan_for(host, policy, target=target, nvidia="1").problems


def test_verifying_passes_what_only_the_toolkit_can_know(host):
    jetson = SimulatedHost()
    jetson.node("/dev/nvhost-gpu", 509, 0)

    assert given(plan_for(jetson, target=TOOLKIT_BEFORE, nvidia="tegra")) == set()
    assert given(plan_for(host, target={"namespace": "a"}, nvidia="all,foo")) == set()


def test_cdi_grant_to_a_pod_does_not_mind_the_owner_on_the_host():
    def plan(namespace):
        return plan_for(
            vgpu(),
            uid=107,
            target={"by_cdi": True, "namespace": namespace, "any_user": bool(namespace)},
            vfio=VGPU_UUIDS[0],
        )

    assert given(plan("vms")) == {"70", "vfio"} and "closed to uid 107" in refused(plan(None))


@pytest.mark.parametrize("variable", ["NVIDIA_IMEX_CHANNELS", "NVIDIA_MIG_MONITOR_DEVICES"])
def test_keyword_takes_any_case_in_every_variable(host, variable):
    host.write("/proc/driver/nvidia/capabilities/mig", monitor="DeviceFileMinor: 2")
    host.node("/dev/nvidia-caps/nvidia-cap2", MAJORS["nvidia-caps"], 2, 0o444)
    lower, upper = (
        given(plan_for(host, target={"sys_admin": True}, nvidia="0", **{variable: word}))
        for word in ("all", "ALL")
    )

    assert lower == upper


@pytest.mark.parametrize(
    "line", ["'{}' = false", '"{}"=false', "\ufeff{} = false\r\n[nvidia-container-cli]\r\nroot = '/'"]
)
def test_toolkits_config_is_read_as_toml(host, line):
    host.files[TOOLKIT_CONFIG] = line.format(ACCEPT_VARIABLES)

    for source in (host, capture(SnapshotHost(host.snapshot()), Policy({}))):
        assert given(plan_for(source, nvidia="0")) == set()


def test_toolkits_key_in_another_table_is_no_limit(host):
    host.files[TOOLKIT_CONFIG] = f"[other]\n{ACCEPT_VARIABLES} = false"

    assert chosen(plan_for(host, nvidia="0")) == ["nvidia0"]


@pytest.mark.parametrize("text", ["broken", f'{ACCEPT_VARIABLES} = "false"', "features = 1"])
def test_toolkits_config_that_cannot_be_understood_stops_only_what_devhook_would_give(host, text):
    host.files[TOOLKIT_CONFIG] = text

    with pytest.raises(BadInput, match=f"^{TOOLKIT_CONFIG}: "):
        plan_for(host, nvidia="0")
    assert given(plan_for(host, target={"namespace": "a"}, nvidia="0")) == set()
    assert chosen(plan_for(host, mellanox="0")) == ["mlx5_0"]


@pytest.mark.parametrize(
    ("config", "mounted", "channels"),
    [
        ("", ["imex/8"], {"channel7"}),
        ("[features]\nignore-imex-channel-requests = true", [], set()),
        (f"{ACCEPT_MOUNTS} = true\n{ACCEPT_VARIABLES} = false", ["0"], set()),
        (f"{ACCEPT_MOUNTS} = true", ["imex/8"], {"channel8"}),
        (f"{ACCEPT_MOUNTS} = true\nfeatures.ignore-imex-channel-requests = true", ["imex/8"], set()),
    ],
)
def test_toolkits_limits_hold_for_imex_channels(host, config, mounted, channels):
    host.files[TOOLKIT_CONFIG] = config
    for number in (7, 8):
        host.node(
            f"/dev/nvidia-caps-imex-channels/channel{number}", MAJORS["nvidia-caps-imex-channels"], number
        )

    plan = plan_for(host, target=mounting(*mounted), nvidia="0", NVIDIA_IMEX_CHANNELS="7")

    assert given(plan) == {"nvidia0", "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", *channels}
    assert any("NVIDIA_IMEX_CHANNELS: it is ignored" in text for text in plan.warnings) == (not channels)


def test_toolkits_supported_capabilities_narrow_all_and_refuse_a_named_one(host):
    host.files[TOOLKIT_CONFIG] = 'supported-driver-capabilities = "utility"'

    for written in ("", "all"):
        assert given(plan_for(host, nvidia="0", NVIDIA_DRIVER_CAPABILITIES=written)) == {
            "nvidia0",
            "nvidiactl",
        }
    assert "leaves compute out" in refused(plan_for(host, nvidia="0", NVIDIA_DRIVER_CAPABILITIES="compute"))


def test_swarms_allocation_takes_the_place_of_an_images_all(host):
    host.files[TOOLKIT_CONFIG] = 'swarm-resource = "DOCKER_RESOURCE_GPU"'

    assert chosen(plan_for(host, nvidia="all", DOCKER_RESOURCE_GPU=THIRD)) == ["nvidia2"]
