"""GPUs and vGPUs in real containers, on simulated hosts with a stand-in driver."""

import platform
import shutil
import time
from pathlib import Path

import pytest

from devhook.samples import VGPU_UUIDS, gpu_node, vgpu
from devhook.samples.builder import DRIVER_VERSION, MAJORS, SimulatedHost
from tests.support.driver import compiled, install_libraries, nvml_reports
from tests.support.enroot import Enroot
from tests.support.oci import PROBE, RUNTIMES, Bundle, refusal, rows, usable
from tests.support.tools import need_tool

CONTROL = {"nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"}
UNKNOWN_UUID = "GPU-????????-????-????-????-????????????"


def gpus(machine, value, runtime="runc", **env):
    return Bundle(machine, runtime, NVIDIA_VISIBLE_DEVICES=value, **env)


@pytest.fixture
def machine(simulate):
    machine = simulate(gpu_node())
    install_libraries(machine)
    return machine


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_one_request_mixes_gpus_and_adapters(machine, runtime):
    bundle = gpus(machine, "2", runtime, MELLANOX_VISIBLE_DEVICES="auto")
    assert usable(bundle.run()) == {"nvidia2", *CONTROL, "uverbs1", "umad1", "issm1", "rdma_cm"}

    machine.path("/dev/infiniband/umad1").unlink()
    assert "not get the whole RDMA device in MELLANOX_VISIBLE_DEVICES=auto (umad1 is missing)" in refusal(
        bundle.run()
    )


@pytest.mark.parametrize("variable", ["NVIDIA_VISIBLE_DEVICES", "VFIO_VISIBLE_DEVICES"])
def test_mdev_gives_its_own_group(simulate, variable):
    machine = simulate(vgpu())

    assert usable(Bundle(machine, **{variable: VGPU_UUIDS[1].upper()}).run()) == {"vfio/71", "vfio/vfio"}
    assert usable(Bundle(machine, **{variable: "05:00.0"}).run()) == {"vfio/70", "vfio/71", "vfio/vfio"}


def test_hosts_dev_is_narrowed_to_the_selected_group(simulate):
    host = SimulatedHost()
    host.function("0000:05:00.0", "8086:56c0", "0x038000", "i915")
    for group, uuid in enumerate(VGPU_UUIDS):
        host.mdev("0000:05:00.0", uuid, "i915-1", "small", group, iommufd=True)
    done = Bundle(simulate(host), VFIO_VISIBLE_DEVICES=VGPU_UUIDS[1]).bind("/dev").run()

    assert usable(done) == {"vfio/1", "vfio/vfio", "vfio/devices/vfio1", "iommu"}


def test_vgpu_on_a_virtual_function_resolves_unless_its_group_is_not_viable(simulate):
    host = SimulatedHost()
    host.gpu("0000:41:00.0")
    host.vgpu_function("0000:41:00.4", "0000:41:00.0", 1147, group=80)
    host.vgpu_function("0000:41:00.5", "0000:41:00.0", 1147, group=81)
    host.join_group(host.function("0000:41:00.1", "10de:22ba", "0x040300", "snd_hda_intel"), 81)
    machine = simulate(host)

    assert usable(gpus(machine, "0000:41:00.4").run()) == {"vfio/80", "vfio/vfio"}
    assert "its member 0000:41:00.1 is bound to snd_hda_intel" in refusal(gpus(machine, "0000:41:00.5").run())


def test_missing_uvm_is_made_on_demand_or_refuses_with_the_command(machine):
    for name in ("nvidia-uvm", "nvidia-uvm-tools"):
        machine.path(f"/dev/{name}").unlink()
    assert "try: nvidia-modprobe -u -c 0" in refusal(gpus(machine, "0").run())
    assert usable(gpus(machine, "0", NVIDIA_DRIVER_CAPABILITIES="utility").run()) == {"nvidia0", "nvidiactl"}

    major = MAJORS["nvidia-uvm"]
    make = f"mknod -m 666 /dev/nvidia-uvm c {major} 0; mknod -m 666 /dev/nvidia-uvm-tools c {major} 1"
    machine.write(
        "/usr/bin/nvidia-modprobe",
        f'#!/bin/sh\n# A stand-in.\n[ "$*" = "-u -c 0" ] || exit 1\n{make}\n',
        0o755,
    )

    assert usable(gpus(machine, "0").run()) == {"nvidia0", *CONTROL}


def sick_host():
    """The second GPU has never been initialised, so procfs does not have its UUID."""
    host = gpu_node()
    path = "/proc/driver/nvidia/gpus/0000:1b:00.0/information"
    host.files[path] = host.files[path].replace(host.nvml[1]["uuid"], UNKNOWN_UUID)
    return host


def test_dead_gpu_blocks_only_requests_that_include_it(simulate):
    host = sick_host()
    machine = simulate(host)
    install_libraries(machine)
    del host.nvml[1]
    nvml_reports(machine, host)

    assert "nvidia2" in usable(gpus(machine, host.nvml[1]["uuid"]).run())
    # NVML does not count it, so neither do we.
    assert "nvidia2" in usable(gpus(machine, "1").run())
    assert "0000:1b:00.0 (nvidia1): it does not answer" in refusal(gpus(machine, "all").run())


def test_uuid_that_procfs_lacks_comes_from_nvml(simulate):
    host = sick_host()
    machine = simulate(host)
    install_libraries(machine)
    bundle = gpus(machine, host.nvml[1]["uuid"])
    assert "procfs does not name every GPU" in refusal(bundle.run())

    nvml_reports(machine, host)

    assert "nvidia1" in usable(bundle.run())


def test_hung_nvml_costs_its_time_limit_and_only_when_it_is_needed(simulate):
    host = sick_host()
    machine = simulate(host)
    install_libraries(machine)
    nvml_reports(machine, host, extra="hang")

    started = time.monotonic()
    assert "nvidia0" in usable(gpus(machine, host.nvml[0]["uuid"]).run())
    assert time.monotonic() - started < 9
    assert "no answer within 10 s" in refusal(gpus(machine, host.nvml[1]["uuid"]).run())


def test_mig_forms_give_the_instances_caps(simulate):
    host = gpu_node()
    host.mig(1, gi=1)
    uuid = host.mig(1, gi=5)
    machine = simulate(host)
    install_libraries(machine)
    nvml_reports(machine, host)
    caps = {"nvidia-caps/nvidia-cap183", "nvidia-caps/nvidia-cap184"}

    for value in (uuid, "1:1", f"MIG-{host.nvml[1]['uuid']}/5/0", f"{uuid}::3"):
        assert usable(gpus(machine, value).run()) == {"nvidia1", *CONTROL, *caps}


def test_libcuda_of_another_version_refuses(machine):
    machine.path(f"/usr/lib64/libcuda.so.{DRIVER_VERSION}").rename(
        machine.path("/usr/lib64/libcuda.so.535.1.2")
    )

    assert f"libcuda is version 535.1.2, and the loaded driver is {DRIVER_VERSION}" in refusal(
        gpus(machine, "0").run()
    )


def add_glibc(machine, rootfs, layout):
    """Debian's own loader, or RHEL 8's, with a program that loads libcuda."""
    triplet, top = f"{platform.machine()}-linux-gnu", machine.path(rootfs)
    sysroot = need_tool("el8/*/sysroot")
    source, libraries = (
        (Path(f"/usr/lib/{triplet}"), f"usr/lib/{triplet}")
        if layout == "debian"
        else (sysroot / "lib64", "usr/lib64")
    )
    (top / libraries).mkdir(parents=True)
    loader = next(source.glob("ld-linux*"))
    for file in (loader, source / "libc.so.6", source / "libdl.so.2"):
        shutil.copy(file, top / libraries)
    for name in ("lib", "lib64"):
        (top / name).symlink_to(f"usr/{name}")
    flags = (
        f"--sysroot={sysroot}",
        f"-B{sysroot}/usr/lib64",
        f"-L{sysroot}/usr/lib64",
        "-ldl",
        f"-Wl,-I/{libraries}/{loader.name}",
    )
    machine.write(f"{rootfs}/bin/cuda-program", compiled("cuda-program.c", *flags), 0o755)
    return f"{rootfs}/{libraries}"


@pytest.mark.parametrize("runtime", ["runc", "crun"])
@pytest.mark.parametrize("layout", ["debian", "rhel"])
def test_program_loads_the_mounted_libcuda(machine, layout, runtime):
    bundle = gpus(machine, "0", runtime)
    libraries = add_glibc(machine, bundle.rootfs, layout).removeprefix(bundle.rootfs)

    done = bundle.run(f"cuda-program; echo x 2>&1 >>{libraries}/libcuda.so.1 || echo read-only")
    assert done.stdout.splitlines()[0] == "CUDA 12040" and done.stdout.endswith("read-only\n"), done

    # The same root, started again with no GPU, has no libcuda, rather than an empty one.
    bundle.process["env"].pop()
    assert "No such file or directory" in bundle.run("cuda-program").stdout


def test_images_own_libcuda_is_covered_and_kept(machine):
    bundle = gpus(machine, "0")
    libraries = add_glibc(machine, bundle.rootfs, "debian")
    stale = machine.path(machine.write(f"{libraries}/libcuda.so.470.1", "another driver's"))
    machine.path(f"{libraries}/libcuda.so.1").symlink_to(stale.name)

    assert bundle.run("cuda-program").stdout == "CUDA 12040\n"
    assert stale.read_text() == "another driver's"


@pytest.mark.parametrize(("branch", "loaded"), [("470", "CUDA 12040"), ("580", "CUDA 13000")])
def test_copy_in_the_images_loader_cache_is_covered_unless_it_is_newer(machine, branch, loaded):
    bundle = gpus(machine, "0")
    add_glibc(machine, bundle.rootfs, "debian")
    copy = compiled("libcuda.c", "-shared", "-nostdlib", "-Wl,-soname,libcuda.so.1", "-DVERSION=13000")
    machine.write(f"{bundle.rootfs}/compat/libcuda.so.{branch}.1", copy, 0o755)
    machine.run("ldconfig", "-r", bundle.rootfs, "/compat", check=True)

    assert bundle.run("cuda-program").stdout == f"{loaded}\n"


def test_enroot_job_loads_libcuda_start_after_start(machine, enroot_on):
    enroot = enroot_on(machine)
    add_glibc(machine, enroot.rootfs, "rhel")
    machine.run("chown", "-hR", "4242:4242", enroot.rootfs, check=True)
    request = {"NVIDIA_VISIBLE_DEVICES": "0", "NVIDIA_DRIVER_CAPABILITIES": "compute"}

    said = [enroot.start("cuda-program", **env).stdout for env in (request, {}, request)]

    assert said[0] == said[2] == "CUDA 12040\n" and "No such file or directory" in said[1]


@pytest.mark.parametrize("link", ["usr/lib", "usr/bin", "usr", ".devhook-driver", "usr/lib/libcuda.so.1"])
@pytest.mark.parametrize(
    "target",
    ["/srv/work/victim", "../../../../../../../srv/work/victim", "/proc/1/root/srv/work/victim", "/volume"],
)
def test_link_out_of_the_image_changes_nothing_on_the_host(machine, link, target):
    machine.write("/srv/work/victim/libc.so.6", "the host's")
    bundle = gpus(machine, "0")
    bundle.mounts.append({"destination": "/volume", "source": "/srv/work/victim", "options": ["rbind"]})
    machine.path(f"{bundle.rootfs}/{link}").parent.mkdir(parents=True, exist_ok=True)
    machine.path(f"{bundle.rootfs}/{link}").symlink_to(target)
    before = machine.state()

    done = bundle.run()

    assert "nvidia0" in usable(done) if done.returncode == 0 else "devhook: refusing" in done.stderr
    assert [path.name for path in machine.path("/srv/work/victim").iterdir()] == ["libc.so.6"]
    assert machine.state() == before


def test_ordinary_cuda_image_starts_with_a_warning_at_most(machine):
    bundle = gpus(machine, "all", NVIDIA_DRIVER_CAPABILITIES="all", NVIDIA_REQUIRE_CUDA="cuda>=12.4").run_as(
        1000
    )
    done = bundle.run(PROBE + "echo is $(readlink /bin/nvidia-smi)")

    assert usable(done) == {"nvidia0", "nvidia1", "nvidia2", "nvidia3", *CONTROL}
    assert rows(done, "is") == [["/.devhook-driver/nvidia-smi"]]


def test_gpu_that_has_fallen_off_the_bus_refuses_and_its_neighbours_start(machine):
    for bdf, config in (("1a", b"\xff" * 8 + b"\xa1\x00\x02\x03"), ("1b", b"\xff" * 64)):
        machine.write(f"/sys/bus/pci/devices/0000:{bdf}:00.0/config", config)
    machine.write("/srv/work/snapshot.json", machine.devhook("snapshot", check=True).stdout)
    dead = "0000:1b:00.0 (nvidia1): it does not answer: it has fallen off the PCI bus"

    assert dead in refusal(gpus(machine, "all").run())
    assert usable(gpus(machine, "0").run()) == {"nvidia0", *CONTROL}
    assert dead in machine.devhook("list", "--host=/srv/work/snapshot.json").stdout


def test_list_shows_a_gpu_that_only_nvml_finds_lost(machine):
    nvml_reports(machine, gpu_node(), extra="lost")

    statuses = [device["status"] for device in machine.json("list")["devices"] if device["kind"] == "gpu"]
    assert statuses == ["ok", "ok", "ok", "broken"]


def test_start_on_another_driver_leaves_a_container_that_shares_its_root_working(machine):
    first = gpus(machine, "0")
    add_glibc(machine, first.rootfs, "debian")
    first.start()
    before = first.exec("cuda-program").stdout
    machine.write("/sys/module/nvidia/version", "560.35.03\n")
    machine.write("/usr/lib64/libcuda.so.560.35.03", "")
    second = gpus(machine, "1", NVIDIA_DRIVER_CAPABILITIES="compute")
    machine.run("mount", "--bind", first.rootfs, second.rootfs, check=True)

    assert "nvidia1" in usable(second.run())
    assert first.exec("cuda-program").stdout == before


@pytest.mark.parametrize("route", ["runc", "crun", "enroot"])
def test_file_that_the_image_links_a_drivers_name_to_is_left_alone(machine, route):
    starter = Enroot(machine) if route == "enroot" else gpus(machine, "0", route)
    top = machine.path(starter.rootfs)
    machine.write("/usr/bin/nvidia-smi", "#!/bin/sh\necho the drivers\n", 0o755)
    machine.write(f"{starter.rootfs}/usr/lib/libother.so.1", "another library\n")
    (top / "usr/bin").mkdir()
    links = {"usr/bin/nvidia-smi": "/bin/true", "usr/lib/libnvidia-ml.so.1": "libother.so.1"}
    for link, target in links.items():
        (top / link).symlink_to(target)
    script = "cd /usr/lib; /bin/true && ../bin/nvidia-smi && cat libother.so.1 && grep -q ELF *-ml.so.1"

    if route == "enroot":
        machine.run("chown", "-hR", "4242:4242", starter.rootfs, check=True)
        done = starter.start(script, NVIDIA_VISIBLE_DEVICES="0")
    else:
        done = starter.run(script)

    assert (done.returncode, done.stdout.splitlines()[:2]) == (0, ["the drivers", "another library"]), done
    assert {link: str((top / link).readlink()) for link in links} == links


def test_file_that_a_name_in_the_loader_cache_links_to_is_left_alone(machine):
    bundle = gpus(machine, "0")
    add_glibc(machine, bundle.rootfs, "debian")
    other = compiled("libcuda.c", "-shared", "-nostdlib", "-Wl,-soname,libcuda.so.1", "-DVERSION=13000")
    machine.write(f"{bundle.rootfs}/opt/libother.so", other, 0o755)
    machine.run("ldconfig", "-r", bundle.rootfs, "/opt", check=True)

    assert bundle.run("cuda-program; stat -c %s /opt/libother.so").stdout == f"CUDA 12040\n{len(other)}\n"
