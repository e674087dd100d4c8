"""A root that outlives a container with a GPU behaves afterwards as it did before."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from devhook.samples import gpu_node
from devhook.samples.builder import DRIVER_VERSION
from tests.support.driver import compiled, install_libraries
from tests.support.oci import Bundle
from tests.support.tools import need

from .test_gpus import add_glibc

EVERYTHING = {"NVIDIA_VISIBLE_DEVICES": "0", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility,graphics"}
ICD, FIRMWARE = "/etc/OpenCL/vendors/nvidia.icd", f"/lib/firmware/nvidia/{DRIVER_VERSION}"
PROFILE = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"
# What a program could tell a GPU by.
LOOK = f"""
cuda-program; ldconfig -p; command -v nvidia-smi; nvidia-smi; echo nvidia-smi gives $?
for file in {ICD} {PROFILE} /usr/share/glvnd/egl_vendor.d/* {FIRMWARE}/*; do
    [ ! -e $file ] || echo has $file $(stat -Lc %s $file)
done
"""


@pytest.fixture
def machine(simulate):
    machine = simulate(gpu_node())
    install_libraries(machine)
    for stem in ("libnvidia-opencl", "libGLX_nvidia", "libEGL_nvidia"):
        library = compiled("libcuda.c", "-shared", "-nostdlib", f"-Wl,-soname,{stem}.so.{DRIVER_VERSION}")
        machine.write(f"/usr/lib64/{stem}.so.{DRIVER_VERSION}", library)
    machine.write("/usr/bin/nvidia-smi", "#!/bin/sh\necho the drivers\n", 0o755)
    machine.write(f"/usr{FIRMWARE}/gsp.bin", "firmware")
    return machine


def with_stub(machine, rootfs):
    """An image whose cache lists a libcuda of its own. Returns the directory of its libc."""
    libraries = add_glibc(machine, rootfs, "debian")
    stub = compiled("libcuda.c", "-shared", "-nostdlib", "-Wl,-soname,libcuda.so.1", "-DVERSION=1")
    machine.write(f"{rootfs}/opt/stubs/libcuda.so.1", stub, 0o755)
    machine.write(f"{rootfs}/etc/ld.so.conf", "/opt/stubs\n")
    shutil.copy(need("ldconfig"), machine.path(f"{rootfs}/bin"))
    machine.run("ldconfig", "-r", rootfs, check=True)
    return libraries


class Root:
    """One root, and starts in it with and without a GPU."""

    def __init__(self, machine, runtime="runc"):
        self.machine, self.bundle = machine, Bundle(machine, runtime)
        self.path, self.env = self.bundle.rootfs, self.bundle.process["env"]

    def run(self, script=LOOK, gpu=False, before=()):
        self.bundle.process["env"] = [*self.env, *(f"{k}={v}" for k, v in EVERYTHING.items() if gpu)]
        return self.bundle.run(script, before)

    def look(self, gpu=False):
        done = self.run(gpu=gpu)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr


@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_images_own_libcuda_and_cache_are_back_without_a_gpu(machine, runtime):
    root = Root(machine, runtime)
    with_stub(machine, root.path)
    cache = machine.path(f"{root.path}/etc/ld.so.cache")
    before, own = root.look(), cache.read_bytes()
    assert before.startswith("CUDA 1\n")

    for _ in range(2):
        served = root.look(gpu=True)
        assert (
            served.startswith("CUDA 12040\n") and "libnvidia-ml.so.1 (" in served and "smi gives 0" in served
        )
        assert all(f"has {path}" in served for path in (ICD, PROFILE, f"{FIRMWARE}/gsp.bin"))
        assert (root.look(), cache.read_bytes()) == (before, own)


@pytest.mark.parametrize("stubs_come", ["first", "last"])
def test_ldconfig_works_with_a_gpu_and_afterwards_has_nothing_to_say(machine, stubs_come):
    root = Root(machine)
    libraries = with_stub(machine, root.path).removeprefix(root.path)
    if stubs_come == "last":
        machine.write(f"{root.path}/etc/ld.so.conf", f"{libraries}\n/opt/stubs\n")

    assert root.run("ldconfig && cuda-program", gpu=True).stdout == "CUDA 12040\n"

    assert root.run("cuda-program").stdout == "CUDA 1\n"
    assert root.run("ldconfig 2>&1; cuda-program; ldconfig -p | grep nvidia").stdout == "CUDA 1\n"
    assert root.look(gpu=True).startswith("CUDA 12040\n")


@pytest.mark.parametrize(
    ("path", "place"),
    [("/usr/local/sbin:/usr/local/bin:/usr/bin:/bin", "/usr/local/bin"), ("/usr/bin:/tools", "/usr/bin")],
)
def test_programs_are_on_the_path_and_outside_usr_bin_if_that_can_be(machine, path, place):
    root = Root(machine)
    root.env[:] = [f"PATH={path}"]
    machine.run("cp", "-a", f"{root.path}/bin", f"{root.path}/tools", check=True)

    for _ in range(2):
        said = root.run("command -v nvidia-smi; nvidia-smi", gpu=True).stdout
        assert said == f"{place}/nvidia-smi\nthe drivers\n"
    assert not machine.path(f"{root.path}/usr/bin/nvidia-smi").is_symlink()


def test_entry_point_may_write_the_icd_file(machine):
    root = Root(machine)

    assert root.run(f"echo mine >{ICD} && cat {ICD}", gpu=True).stdout == "mine\n"
    assert root.run(f"cat {ICD}", gpu=True).stdout == "libnvidia-opencl.so.1\n"


def test_file_that_is_later_copied_over_a_placeholder_stays_and_changes_no_other(machine):
    root = Root(machine)
    libraries = with_stub(machine, root.path).removeprefix(root.path)
    first, second = (f"{libraries}/{stem}.so.{DRIVER_VERSION}" for stem in ("libcuda", "libnvidia-ml"))
    root.look(gpu=True)

    assert root.run(f"echo mine >{first}; grep -c mine {second}").stdout == "0\n"

    assert root.run("cuda-program", gpu=True).stdout == "CUDA 12040\n"
    assert root.run(f"cat {first}").stdout == "mine\n"


def test_starts_that_share_a_new_root_are_each_served(machine):
    bundles = [Bundle(machine, **EVERYTHING) for _ in range(6)]
    with_stub(machine, bundles[0].rootfs)
    for bundle in bundles[1:]:
        machine.run("mount", "--bind", bundles[0].rootfs, bundle.rootfs, check=True)
    script = "sleep 1; nvidia-smi; cuda-program; ldconfig -p | grep -c libnvidia-ml"

    with ThreadPoolExecutor(len(bundles)) as pool:
        said = {done.stdout + done.stderr for done in pool.map(lambda bundle: bundle.run(script), bundles)}

    assert said == {"the drivers\nCUDA 12040\n1\n"}


def test_committed_image_is_as_it_was(machine, podman_on):
    podman = podman_on(machine)
    with_stub(machine, podman.rootfs)
    machine.run("tar", "-C", podman.rootfs, "-cf", "/tmp/image.tar", ".", check=True)
    podman("import", "/tmp/image.tar", "localhost/before", check=True)

    def look(image, *options):
        common = ["--network=host", "--volume=/sys:/sys:ro", f"--cgroup-parent=/{podman.cgroup}"]
        return podman("run", *common, "--env=PATH=/bin", *options, image, "sh", "-c", LOOK, check=True).stdout

    served = look("localhost/before", "--name=job", *(f"--env={k}={v}" for k, v in EVERYTHING.items()))
    podman("commit", "--change=ENV=NVIDIA_VISIBLE_DEVICES=void", "job", "localhost/after", check=True)

    assert served.startswith("CUDA 12040\n") and look("localhost/after") == look("localhost/before")


def test_hook_that_follows_no_link_can_mount_on_all_that_is_left(machine):
    """As NVIDIA's legacy hook makes its mount points, by libnvidia-container's source."""
    root = Root(machine)
    libraries = add_glibc(machine, root.path, "debian")
    assert root.run("nvidia-smi", gpu=True).stdout == "the drivers\n"

    machine.path(f"{root.path}/usr/bin").mkdir(exist_ok=True)
    points = [f"{libraries}/{stem}.so.{DRIVER_VERSION}" for stem in ("libcuda", "libnvidia-ml")]
    for point in (*points, f"{root.path}/usr/bin/nvidia-smi", f"{root.path}/usr{FIRMWARE}/gsp.bin"):
        os.close(os.open(machine.path(point), os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW))
    assert str(machine.path(f"{libraries}/libcuda.so").readlink()) == "libcuda.so.1"


def test_what_a_rootful_start_leaves_belongs_to_the_roots_owner(machine):
    root = Root(machine)
    with_stub(machine, root.path)
    machine.run("chown", "-hR", "1000:1000", root.path, check=True)

    assert root.look(gpu=True).startswith("CUDA 12040\n")

    assert machine.run("find", root.path, "!", "-uid", "1000", "-o", "!", "-gid", "1000").stdout == ""


def assert_unharmed_and_then_served(root, before, served):
    assert root.look() == before
    assert root.look(gpu=True) == served
    assert root.look() == before
    assert root.machine.run("find", root.path, "-type", "f", "-empty", "-o", "-name", "*.next").stdout == ""


def kept_root(machine):
    """A root, how it looks without and with a GPU, and a function that makes it new again."""
    root = Root(machine)
    machine.run("cp", "-a", root.path, "/srv/work/own", check=True)
    machine.run("mount", "-t", "tmpfs", "-o", "size=16m", "root", root.path, check=True)
    with_stub(machine, "/srv/work/own")

    def renew():
        machine.run("mount", "-o", "remount,size=16m,nr_inodes=1000", root.path, check=True)
        machine.run(
            "sh", "-ec", 'find "$0" -mindepth 1 -delete; cp -a /srv/work/own/. "$0"', root.path, check=True
        )

    renew()
    return root, root.look(), root.look(gpu=True), renew


def test_full_disk_leaves_nothing_that_lasts(machine):
    root, before, served, renew = kept_root(machine)

    for limit in ("no blocks", 0, 1, 2, 6, 12, 18, 24, 30):
        renew()
        room = os.statvfs(machine.path(root.path))
        full = f"size={(room.f_blocks - room.f_bfree) * room.f_frsize}"
        if limit != "no blocks":
            full = f"nr_inodes={room.f_files - room.f_ffree + limit}"
        machine.run("mount", "-o", f"remount,{full}", root.path, check=True)
        done = root.run("cuda-program", gpu=True)
        assert done.stdout == "CUDA 12040\n" or "No space left" in done.stderr, limit
        machine.run("mount", "-o", "remount,size=16m,nr_inodes=1000", root.path, check=True)

        assert_unharmed_and_then_served(root, before, served)


@pytest.mark.parametrize("call", ["linkat", "renameat", "symlinkat", "write"])
def test_start_that_is_killed_at_any_change_leaves_nothing_that_lasts(machine, call):
    root, before, served, renew = kept_root(machine)
    (hook,) = ordinary = root.bundle.hooks["prestart"]
    trace = [need("strace"), "-fqqo/tmp/trace", f"-etrace={call}"]
    root.bundle.hooks["prestart"] = [{"path": trace[0], "args": [*trace, hook["path"]]}]
    renew()
    root.run("true", gpu=True)
    calls = machine.path("/tmp/trace").read_text().splitlines()
    pid = next(line for line in calls if any(mark in line for mark in (".next", "\\177ELF"))).split()[0]
    # Of the process that changes the root: the calls for the cache and the placeholder, and its first.
    own = [line for line in calls if line.split()[0] == pid and f"{call}(" in line]
    chosen = [n for n, line in enumerate(own, 1) if n == 1 or ".next" in line or "\\177ELF" in line]

    for nth in chosen:
        renew()
        killing = [*trace, f"-einject={call}:signal=KILL:when={nth}", hook["path"]]
        root.bundle.hooks["prestart"] = [{"path": trace[0], "args": killing}]
        assert root.run("true", gpu=True).returncode
        root.bundle.hooks["prestart"] = ordinary

        assert_unharmed_and_then_served(root, before, served)
