"""Hosts and containers that are unusual, and get neither a partial start in silence nor a false alarm."""

import json
import os

import pytest

from devhook.samples import SimulatedHost, amd_slingshot, gpu_node, six_adapters, vgpu
from devhook.samples.builder import DRIVER_VERSION, MAJORS
from tests.support.cases import FIFTH_NODES, QUIET_POLICY
from tests.support.driver import compiled, install_libraries, nvml_reports
from tests.support.enroot import Enroot
from tests.support.hosts import entry, roce
from tests.support.oci import Bundle, nodes, refusal, runtime_path, usable
from tests.support.routes import add_cdi, plugin_nodes, warned, warnings

from .test_gpus import CONTROL, UNKNOWN_UUID, gpus


def quiet(machine):
    machine.set_policy(QUIET_POLICY)
    return machine


@pytest.fixture
def gpu_machine(simulate):
    machine = quiet(simulate(gpu_node()))
    install_libraries(machine)
    nvml_reports(machine, gpu_node())
    return machine


def drain_reason(machine):
    done = machine.devhook("slurm", "health", "--no-drain")
    assert done.returncode == bool(done.stdout)
    return done.stdout, done.stderr


def test_given_node_whose_gpu_has_lost_its_driver_refuses(gpu_machine):
    bundle = Bundle(gpu_machine).grant("/dev/nvidia1", "/dev/nvidiactl", "/dev/nvidia-uvm")
    assert warned(bundle.run()) == []

    gone = ("/proc/driver/nvidia/gpus/0000:1b:00.0", "/sys/bus/pci/devices/0000:1b:00.0/driver")
    gpu_machine.run("rm", "-r", *gone, check=True)

    assert "/dev/nvidia1: the container was given it, but no GPU" in refusal(bundle.run())


@pytest.mark.parametrize(
    ("host", "node", "beside"),
    [
        (six_adapters, "infiniband/uverbs9", []),
        (six_adapters, "infiniband/umad9", plugin_nodes(0)),
        (SimulatedHost, "infiniband/uverbs0", []),
        (vgpu, "vfio/9", ["/dev/vfio/vfio"]),
        (amd_slingshot, "cxi9", []),
        (amd_slingshot, "dri/renderD199", ["/dev/kfd", "/dev/dri/renderD128"]),
    ],
)
def test_given_node_that_no_device_has_refuses(simulate, host, node, beside):
    host = host()
    host.node(f"/dev/{node}", 499, 9)

    said = refusal(Bundle(quiet(simulate(host))).in_pod().grant(f"/dev/{node}", *beside).run())

    assert f"(/dev/{node}: the container was given it, but no" in said


def test_gpu_that_is_not_on_pci_draws_nothing(simulate):
    host = SimulatedHost("A Jetson")
    host.node("/dev/nvidia0", 195, 0), host.node("/dev/nvidiactl", 195, 255)

    assert warnings(Bundle(simulate(host)).grant("/dev/nvidia0", "/dev/nvidiactl").run()) == []


def test_adapter_whose_name_is_not_utf_8_is_given_and_shown(simulate):
    machine, name = quiet(simulate()), os.fsdecode(b"r\xe9seau")
    old = machine.path(entry(six_adapters(), "mlx5_4"))
    link = machine.path("/sys/class/infiniband/mlx5_4")
    old.rename(old.with_name(name))
    link.with_name(name).symlink_to(link.readlink().with_name(name))
    link.unlink()
    for file in old.parents[1].glob("infiniband_*/*/ibdev"):
        file.write_bytes(b"r\xe9seau\n")
    script = "ls /dev/infiniband; ls /sys/class/infiniband | grep -c seau"

    for value in ("all", "4", "0000:82:00.0"):
        done = Bundle(machine, MELLANOX_VISIBLE_DEVICES=value).run(script)
        assert {"uverbs4", "umad4", "1"} <= set(done.stdout.split()) and not warnings(done)
    Bundle(machine, MELLANOX_VISIBLE_DEVICES="4").through_wrapper().start()
    for command in ("list", "list --tree", "ps", "metrics", "plan MELLANOX_VISIBLE_DEVICES=4", "snapshot"):
        assert "seau" in machine.devhook(*command.split(), check=True).stdout, command
    assert "(r\\xe9seau): CDI does not allow this name" in machine.devhook("cdi", "--output=/run/cdi").stderr
    machine.path("/dev/infiniband/umad4").unlink()
    assert "seau" in refusal(Bundle(machine, MELLANOX_VISIBLE_DEVICES="all").run())
    assert "seau" in machine.devhook("why").stdout and "seau" in drain_reason(machine)[0]


def test_enroot_job_gets_what_the_stock_hook_gives_with_compute(simulate):
    host, channel = gpu_node(), "nvidia-caps-imex-channels/channel7"
    host.node("/dev/gdrdrv", MAJORS["gdrdrv"], 0)
    host.node(f"/dev/{channel}", MAJORS["nvidia-caps-imex-channels"], 7)
    enroot = Enroot(simulate(host))

    def has(capabilities):
        request = {"NVIDIA_VISIBLE_DEVICES": "0", "NVIDIA_DRIVER_CAPABILITIES": capabilities}
        script = f"cd /dev; for node in gdrdrv {channel}; do [ ! -c $node ] || echo $node; done"
        return enroot.start(script, ENROOT_RESTRICT_DEV="y", **request).stdout.split()

    assert (has("compute"), has("utility")) == (["gdrdrv", channel], [])
    # Elsewhere a channel is given only by name, since it separates tenants.
    assert usable(gpus(enroot.machine, "0").run()) == {"nvidia0", *CONTROL}


def test_newer_drivers_libraries_are_given_with_no_list(gpu_machine):
    stems = [
        "libnvidia-rmapi-tegra",
        "libnvcuextend",
        "libnvidia-present",
        "libnvidia-imex",
        "libnvidia-next",
    ]
    files = [*(f"{stem}.so.{DRIVER_VERSION}" for stem in stems), "libnvidia-tileiras.so.1"]
    for name in (*files, "libnvidia-old.so.470.1", f"libnvidia-gtk3.so.{DRIVER_VERSION}"):
        gpu_machine.write(f"/usr/lib64/{name}", "a library\n")
    gpu_machine.path("/usr/lib64/libnvidia-next.so.2").symlink_to(files[4])

    done = gpus(gpu_machine, "0").run("cd /usr/lib; grep -l 'a library' *")

    assert set(done.stdout.split()) == {*files, "libnvidia-next.so.2"}
    gpu_machine.write("/tmp/host.json", gpu_machine.devhook("snapshot").stdout)
    assert (
        "next.so.2" in gpu_machine.devhook("plan", "--host=/tmp/host.json", "NVIDIA_VISIBLE_DEVICES=0").stdout
    )


def test_graphics_gets_a_profile_that_names_the_containers_gpus(gpu_machine):
    script = "cat /etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"
    bundle = gpus(gpu_machine, "", NVIDIA_DRIVER_CAPABILITIES="graphics,utility")

    for value, mask in (("1", 0b10), ("0,3", 0b1001)):
        bundle.process["env"].append(f"NVIDIA_VISIBLE_DEVICES={value}")
        text = bundle.run(script).stdout
        assert json.loads(text.replace(hex(mask), str(mask))) == {
            "profiles": [{"name": "_container_", "settings": ["EGLVisibleDGPUDevices", mask]}],
            "rules": [{"pattern": [], "profile": "_container_"}],
        }
    assert gpus(gpu_machine, "1").run(script).returncode


def test_pod_with_the_hosts_directory_keeps_only_its_own_nodes(machine):
    """libibverbs lists by netlink, and passes over only those whose node is absent."""
    machine.set_policy(f"kubernetes.hide_sysfs = true\n{QUIET_POLICY}")
    bundle = Bundle(machine).in_pod().grant(*plugin_nodes(4)).bind("/dev/infiniband")
    before = machine.state()

    done = bundle.run()

    assert (set(nodes(done)), nodes(done)["uverbs4"], warnings(done)) == (FIFTH_NODES, "opens", [])
    assert machine.state() == before


@pytest.mark.parametrize(("entry", "advised"), [("mlx5_1", True), ("0000:03:00.1", False), ("ib1", False)])
def test_doctor_advises_against_denying_a_name_that_shifts(machine, entry, advised):
    machine.set_policy(f'deny = ["{entry}"]')

    said = machine.devhook("doctor", "--engine=none", check=True).stdout

    assert ("deny it by its BDF, 0000:03:00.1" in said) == advised == ("warning" in said)


def test_gpu_operators_layout_is_healthy(simulate):
    host, root = gpu_node(), "/run/nvidia/driver"
    host.nodes = {root * path.startswith("/dev/nvidia") + path: node for path, node in host.nodes.items()}
    host.remove("/usr")
    machine = simulate(host)
    library = compiled("nvml.c", "-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1")
    for stem in ("libcuda", "libnvidia-ml"):
        machine.write(f"{root}/usr/lib64/{stem}.so.{DRIVER_VERSION}", library)
    machine.write(f"{root}/usr/bin/nvidia-smi", "")
    nvml_reports(machine, host)

    assert drain_reason(machine) == ("", "")
    assert {row["level"] for row in machine.json("doctor", "--engine=none")["findings"]} == {"ok"}
    machine.path(f"{root}/dev/nvidia2").unlink()
    assert "nvidia2 is missing" in drain_reason(machine)[0]


def test_fabric_drains_only_if_its_fault_lasts(gpu_machine):
    nvml_reports(gpu_machine, gpu_node(), extra="fabric 2 0\njoins-after 10")
    assert drain_reason(gpu_machine) == ("", "")

    nvml_reports(gpu_machine, gpu_node(), extra="fabric 2 0")
    assert "fabric is in progress" in drain_reason(gpu_machine)[0]


def test_fabric_manager_that_runs_is_given_its_time(process_table, gpu_machine):
    gpu_machine.write("/proc/driver/nvidia-nvswitch/devices/0000:c4:00.0/information", "")
    program = gpu_machine.write("/usr/bin/nv-fabricmanager", "#!/bin/sh\necho up\nread line\n", 0o755)
    assert gpu_machine.spawn(program).stdout.readline() == "up\n"
    nvml_reports(gpu_machine, gpu_node(), extra="fabric 2 0")

    reason, logged = drain_reason(gpu_machine)
    assert not reason and "cannot tell yet" in logged
    snapshot = json.loads(gpu_machine.devhook("snapshot").stdout)
    snapshot["fabric_manager"]["starting"] = False
    later = gpu_machine.write("/tmp/later.json", json.dumps(snapshot))
    assert "fabric is in progress" in gpu_machine.devhook("doctor", f"--host={later}").stdout
    gpu_machine.write("/usr/share/nvidia/nvswitch/fabricmanager.cfg", "LOG_LEVEL=4\nFABRIC_MODE=1\n")
    assert drain_reason(gpu_machine) == ("", "")


def test_slow_nvml_is_a_doubt_and_no_dead_gpu(simulate):
    host = gpu_node()
    for path, text in host.files.items():
        host.files[path] = text if "GPU UUID" not in text else text.replace(text.split()[5], UNKNOWN_UUID)
    machine = simulate(host)
    install_libraries(machine)
    nvml_reports(machine, host, extra="hang")

    reason, logged = drain_reason(machine)

    assert not reason and "(nvidia0): cannot tell whether it answers" in logged
    assert "nvidia-persistenced" in logged and "reset" not in logged


def test_place_that_cannot_be_read_refuses_only_where_it_decides(simulate):
    flat = SimulatedHost()
    flat.nvidia_driver()
    for numa in (0, 1):
        flat.gpu(f"000{numa}:00:00.0", numa=numa), flat.mellanox(f"010{numa}:00:00.0", numa=numa)
    machine = quiet(simulate(flat))
    unreadable = machine.path("/sys/bus/pci/devices/0001:00:00.0/numa_node")
    unreadable.unlink(), unreadable.mkdir()

    assert "uverbs0" in usable(gpus(machine, "0", MELLANOX_VISIBLE_DEVICES="auto").run())
    said = refusal(gpus(machine, "1", MELLANOX_VISIBLE_DEVICES="auto").run())
    assert "numa_node: Is a directory" in said and "no GPU to be near" not in said


# A stand-in for nvidia-container-runtime, which adds the devices of a CDI spec that has no hook.
NVIDIAS_RUNTIME = """#!{python}
import json, os, sys
path = sys.argv[sys.argv.index("--bundle") + 1] + "/config.json"
config = json.load(open(path))
for name in ("nvidia0", "nvidiactl", "nvidia-uvm"):
    number = os.stat("/dev/" + name).st_rdev
    device = dict(type="c", major=os.major(number), minor=os.minor(number))
    config["linux"].setdefault("devices", []).append(dict(device, path="/dev/" + name, fileMode=0o666))
    config["linux"]["resources"]["devices"].append(dict(device, allow=True, access="rwm"))
json.dump(config, open(path, "w"))
os.execv("{runc}", ["runc", *sys.argv[1:]])
"""


def test_cdi_name_is_left_to_the_runtime_behind_the_wrapper(gpu_machine):
    script = NVIDIAS_RUNTIME.format(python=gpu_machine.python, runc=runtime_path(gpu_machine, "runc"))
    bundle = gpus(gpu_machine, "nvidia.com/gpu=0", MELLANOX_VISIBLE_DEVICES="auto")
    assert "no such device" in refusal(bundle.run())
    bundle.runtime[0] = gpu_machine.write("/usr/bin/nvidia-container-runtime", script, 0o755)

    done = bundle.through_wrapper().run()

    assert {"nvidia0", "uverbs0"} <= usable(done) and "uverbs1" not in usable(done) and not warnings(done)


def test_strict_plan_passes_a_node_that_the_start_makes(gpu_machine):
    gpu_machine.path("/dev/nvidia0").unlink()
    gpu_machine.write("/usr/bin/nvidia-modprobe", "#!/bin/sh\nmknod -m 666 /dev/nvidia0 c 195 0\n", 0o755)

    plan = gpu_machine.devhook("plan", "NVIDIA_VISIBLE_DEVICES=0", "DEVHOOK_STRICT=1", check=True)

    assert "a start will make it" in plan.stdout
    assert "nvidia0" in usable(gpus(gpu_machine, "0", DEVHOOK_STRICT="1").run())


@pytest.mark.parametrize(
    ("choice", "count"),
    [
        ({"NCCL_IB_HCA": "mlx5_0", "NCCL_IB_GID_INDEX": "0"}, 0),
        ({"NCCL_IB_HCA": "^mlx5_1", "NCCL_IB_GID_INDEX": "0"}, 0),
        ({"UCX_NET_DEVICES": "mlx5_0:1", "UCX_IB_GID_INDEX": "0"}, 0),
        ({"NCCL_IB_HCA": "mlx5", "NCCL_IB_GID_INDEX": "0"}, 1),
        ({"NCCL_IB_HCA": "mlx5_0", "UCX_IB_GID_INDEX": "0"}, 1),
    ],
)
def test_gid_is_judged_only_on_the_adapters_that_its_library_uses(simulate, choice, count):
    host = roce("0000:0000:0000:0000:0000:ffff:0a00:0001")
    unused = host.mellanox("0000:03:00.1", link_layer="Ethernet", management=("umad",))
    host.write(f"{entry(host, unused)}/ports/1/gids", **{"0": ":".join(["0000"] * 8)})

    done = Bundle(quiet(simulate(host)), MELLANOX_VISIBLE_DEVICES="all", **choice).run()

    assert warned(done) == ["addressing"] * count


@pytest.mark.parametrize("value", ["all", "void", "MIG-GPU-5a3c9e10-7b2d-4f60-8c11-0d9e8f7a6b5c/1/0"])
def test_pod_whose_gpu_cannot_be_read_is_told_that_it_was_not_checked(gpu_machine, value):
    bundle = gpus(gpu_machine, value).in_pod().grant("/dev/nvidia0", "/dev/nvidiactl", "/dev/nvidia-uvm")
    information = gpu_machine.path("/proc/driver/nvidia/gpus/0000:1a:00.0/information")
    information.unlink(), information.mkdir()

    said = warnings(bundle.run())

    assert said and all("it is not verified: cannot read" in warning for warning in said)


@pytest.mark.parametrize(("kind", "name"), [("amd", "renderD129"), ("cxi", "cxi1")])
def test_cdi_spec_with_a_device_that_is_since_denied_refuses(simulate, kind, name):
    bundle = add_cdi(Bundle(simulate(amd_slingshot())), "all", kind=kind)
    assert any(node.endswith(name) for node in usable(bundle.run()))

    bundle.machine.set_policy(f'deny = ["{name}"]')

    assert f"{name}, which the container was given" in refusal(bundle.run())
