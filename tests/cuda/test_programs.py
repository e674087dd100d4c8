"""Real programs find NVIDIA's real driver, in each way that they look for it."""

import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.tools import missing, need_tool

from .hosts import HOSTS_CUDA, LAYOUTS, MULTIARCH, install_driver, node, version
from .jobs import ROUTES, Job, every_route, initialised, listed, said

LOADERS = ("libOpenCL.so.1", "libvulkan.so.1", "libEGL.so.1", "libXext.so.6")
VENDORS = {"libnvidia-opencl.so.1", "libGLX_nvidia.so.0", "libEGL_nvidia.so.0"}
THROUGH_LOADERS = "LD_DEBUG=files driver-program opencl vulkan egl"
MUSL = "/lib/ld-musl-x86_64.so.1"


def add_python(job):
    python, library = Path(sys.executable).resolve(), sysconfig.get_path("stdlib")
    home = f"/opt/python/lib/{Path(library).name}"
    unused = shutil.ignore_patterns("test", "config-*", "*-packages", "site*.py", "idlelib", "lib2to3")
    shutil.copytree(library, job.vacate(home), ignore=unused, ignore_dangling_symlinks=True)
    job.copy(python, "/opt/python/bin/python")
    modules = sorted(map(str, Path(library, "lib-dynload").glob("*.so")))
    job.add_needs_of(str(python), str(need_tool("triton/triton/_C/libtriton*.so")), *modules)
    job.ldconfig()


@every_route
def test_triton_finds_libcuda(machine, route):
    job = Job(machine, route)
    add_python(job)
    job.add_layer(need_tool("triton").resolve())
    job.write(
        "/tmp/look.py",
        "import ctypes\n"
        "from triton.backends.nvidia.driver import libcuda_dirs\n"
        "number = ctypes.c_int()\n"
        "ctypes.CDLL(libcuda_dirs()[0] + '/libcuda.so.1').cuDriverGetVersion(ctypes.byref(number))\n"
        "print('CUDA', number.value)\n",
    )
    script = "HOME=/tmp PYTHONHOME=/opt/python PYTHONPATH=/ /opt/python/bin/python -B /tmp/look.py"

    assert said(job.run(script)) == [HOSTS_CUDA]
    if route == "hook":
        # Only that line, since the whole traceback would be taken for devhook's.
        last = job.run(f"{script} 2>&1 | grep Error:", gpus=None).stdout
        assert "AssertionError: libcuda.so cannot found" in last


@every_route
def test_opencl_vulkan_and_egl_loaders_find_the_driver(machine, route):
    job = Job(machine, route)
    job.add_libraries(*LOADERS)

    done = job.run(THROUGH_LOADERS, "compute,graphics")
    assert done.returncode == 0 and initialised(done) >= VENDORS and "devhook:" not in done.stderr
    assert initialised(job.run(THROUGH_LOADERS, "compute")) & VENDORS == {"libnvidia-opencl.so.1"}

    done = job.run(THROUGH_LOADERS, gpus=None)
    assert done.returncode == 0 and not initialised(done) & VENDORS


def test_image_with_its_own_icd_files_lists_the_driver_once(machine):
    job = Job(machine)
    job.add_libraries(*LOADERS)
    job.write("/etc/OpenCL/vendors/nvidia.icd", "libnvidia-opencl.so.1\n")
    job.write("/etc/OpenCL/vendors/other.icd", "libother.so.1\n")

    done = job.run(f"{THROUGH_LOADERS}; cat /etc/OpenCL/vendors/*", "all")

    assert initialised(done) >= VENDORS and said(done) == ["libnvidia-opencl.so.1", "libother.so.1"]


@every_route
def test_entry_point_may_write_the_opencl_file_itself(machine, route):
    """Many do, because NVIDIA's toolkit leaves it to the image."""
    job = Job(machine, route)
    script = "mkdir -p /etc/OpenCL/vendors; echo libnvidia-opencl.so.1 >/etc/OpenCL/vendors/nvidia.icd"

    for gpus in ("0", "0", None):
        said(job.run(script, gpus=gpus))


def test_images_icd_file_that_names_a_missing_library_is_covered(machine):
    job = Job(machine)
    job.add_libraries(*LOADERS)
    job.write("/etc/OpenCL/vendors/nvidia.icd", "/opt/libnvidia-opencl.so.470.1\n")

    assert "libnvidia-opencl.so.1" in initialised(job.run(THROUGH_LOADERS))
    assert "470" in job.path("/etc/OpenCL/vendors/nvidia.icd").read_text()


@every_route
def test_video_brings_computes_files(machine, route):
    script = "driver-program libnvidia-encode.so.1 libnvcuvid.so.1 cuda; ls /dev/nvidia-uvm"

    assert said(Job(machine, route).run(script, "video,utility"))[2:] == [HOSTS_CUDA, "/dev/nvidia-uvm"]


def test_video_only_warns_where_computes_files_are_absent(simulate):
    machine = simulate(node())
    install_driver(machine, without="libcuda")
    for name in ("nvidia-uvm", "nvidia-uvm-tools"):
        machine.path(f"/dev/{name}").unlink()

    assert said(Job(machine).run("driver-program libnvcuvid.so.1", "video,utility"))
    assert "libcuda" in machine.devhook("plan", "NVIDIA_VISIBLE_DEVICES=0").stdout


def test_every_library_that_is_given_loads(machine):
    job = Job(machine)
    job.add_libraries(*LOADERS)
    own = {name for name, *_ in listed(job.run("ldconfig -p", gpus=None).stdout)}
    given = {name for name, kind, _ in listed(job.run("ldconfig -p", "all").stdout) if "64" in kind} - own

    assert given >= {"libnvidia-ngx.so.1", "libnvidia-nvvm.so.4", f"libnvidia-glvkspirv.so.{version()}"}
    said(job.run(f"for name in {' '.join(given)}; do driver-program $name; done", "all"))


@pytest.mark.parametrize(
    ("layout", "route"),
    [*((layout, "hook") for layout in LAYOUTS), *(("unpacked", route) for route in ROUTES)],
)
def test_driver_is_found_in_each_layout(simulate, layout, route):
    machine = simulate(node())
    if layout == "unpacked":
        install_driver(machine, under="/srv/work/driver")
        machine.set_policy('[nvidia]\ndriver_root = "/srv/work/driver"\n')
    else:
        install_driver(machine, layout)
    job = Job(machine, route)
    job.add_libraries(*LOADERS)

    done = job.run(
        f"{THROUGH_LOADERS} cuda; nvidia-smi -h | grep -c v{version()}", "compute,utility,graphics"
    )

    assert said(done) == [HOSTS_CUDA, "1"]
    assert initialised(done) >= VENDORS and "devhook:" not in done.stderr


def test_warning_says_what_a_capability_lacks(simulate):
    machine = simulate(node())
    install_driver(machine, without=("nvidia-smi", "libnvcuvid"))
    Job(machine).run("true", "compute,utility,video")

    told = machine.devhook("why").stdout

    assert "nvidia-smi" in told and "libnvcuvid" in told


@pytest.mark.parametrize(("layout", "route"), [*(("debian", route) for route in ROUTES), ("rhel", "hook")])
def test_compat32_serves_the_32_bit_loader(simulate, layout, route):
    machine = simulate(node())
    install_driver(machine, layout)
    job = Job(machine, route)
    shutil.copytree(need_tool("libc6-i386/lib32"), job.vacate("/usr/lib32"))
    job.link("/lib32", "usr/lib32")
    job.write("/etc/ld.so.conf.d/zz_i386-biarch-compat.conf", "/lib32\n/usr/lib32\n")
    job.ldconfig()
    script = "driver-program cuda; /lib32/ld-linux.so.2 --preload libcuda.so.1 --list /lib32/libm.so.6"

    for first in ("true", "ldconfig"):
        lines = said(job.run(f"{first}; {script}", "compute,compat32"))
        assert lines[0] == HOSTS_CUDA and any("libcuda.so.1 => /" in line for line in lines), first
    assert "libcuda" not in job.run(script, "compute").stdout


@every_route
def test_stub_on_the_library_path_does_not_win(machine, route):
    job = Job(machine, route)
    stub, stubs = need_tool("cuda-compat/targets/*/lib/stubs/libcuda.so"), "/usr/local/cuda/lib64/stubs"
    job.copy(stub, f"{stubs}/libcuda.so")
    job.link(f"{stubs}/libcuda.so.1", "libcuda.so")

    assert said(job.run("driver-program cuda", LD_LIBRARY_PATH=f"/nowhere:{stubs}")) == [HOSTS_CUDA]
    assert job.path(f"{stubs}/libcuda.so").read_bytes() == stub.read_bytes()


def test_stub_in_the_images_cache_does_not_win(machine):
    job = Job(machine)
    job.copy(need_tool("cuda-compat/targets/*/lib/stubs/libcuda.so"), "/opt/stubs/libcuda.so")
    job.write("/etc/ld.so.conf.d/000-stubs.conf", "/opt/stubs\n")
    job.ldconfig()

    assert said(job.run("driver-program cuda; ldconfig; driver-program cuda")) == [HOSTS_CUDA] * 2


@every_route
def test_musl_image_starts_and_its_loader_finds_the_driver(machine, route):
    job = Job(machine, route, glibc=None)
    job.copy(MUSL if Path(MUSL).exists() else missing("musl"), MUSL)
    job.write("/etc/ld-musl-x86_64.path", "/lib:/usr/local/lib:/usr/lib")
    # NVIDIA's libraries want glibc's symbols, so finding them is as far as musl gets.
    script = f"{MUSL} --list /usr/lib/libnvidia-encode.so.1 || true"

    assert "libnvcuvid.so.1 => /usr/lib/" in job.run(script, "all").stdout
    assert not job.path("/etc/ld.so.cache").exists()


@every_route
def test_distroless_image_loads_the_driver(machine, route):
    job = Job(machine, route)
    for path in ("/etc/ld.so.cache", "/etc/ld.so.conf", "/etc/ld.so.conf.d", "/usr/sbin", "/usr/bin", "/var"):
        job.vacate(path)

    lines = said(job.run("driver-program cuda libnvidia-ml.so.1"))

    assert lines[0] == HOSTS_CUDA and MULTIARCH.removeprefix("/usr") in lines[1]
