"""The loader's cache names the driver, and stays the image's own to rebuild."""

import shutil

import pytest

from tests.support.driver import compiled
from tests.support.tools import need

from .hosts import HOSTS_CUDA, MULTIARCH
from .jobs import Job, every_route, listed, said

FINDS = "driver-program cuda; ldconfig -p"
DPKG = ("dpkg", "dpkg-deb", "dpkg-split", "dpkg-trigger", "tar", "diff", "rm", "start-stop-daemon")


def small_library(soname):
    return compiled("libcuda.c", "-shared", "-nostdlib", f"-Wl,-soname,{soname}")


def names(text):
    return {name for name, *_ in listed(text)}


def assert_whole(job, capabilities=None):
    done = job.run(FINDS, capabilities)
    assert said(done)[0] == HOSTS_CUDA and "libcuda.so.1" in names(done.stdout), done
    assert "devhook:" not in done.stderr


def assert_bare(job):
    done = job.run("ldconfig -p; driver-program libm.so.6; ! driver-program cuda", gpus=None)
    assert "No such file or directory" in said(done)[-1]
    return done


@pytest.mark.parametrize(
    ("glibc", "form", "route"),
    [
        *((glibc, form, "hook") for glibc in ("debian", "rhel") for form in ("new", "compat", "old")),
        ("debian", "new", "wrapper"),
        ("rhel", "compat", "enroot"),
    ],
)
def test_cache_lists_the_driver_and_all_that_it_did_before(machine, glibc, form, route):
    job = Job(machine, route, glibc)
    # The loader bisects the cache, so these sort on every side of the driver's names.
    own = ["liba.so.1", "libcu.so.9", "libcu.so.10", "libcudart.so.12", "libnvidia-m.so.1", "libz9.so.1"]
    for name in own:
        job.write(f"/opt/own/{name}", small_library(name))
    if form == "new":
        # In the combined format, glibc itself garbles these entries.
        job.write("/opt/own/glibc-hwcaps/x86-64-v2/liba.so.1", small_library("liba.so.1"))
    job.write("/etc/ld.so.conf.d/own.conf", "/opt/own\n")
    job.ldconfig(form)
    script = f"driver-program {' '.join(own)}; ldconfig -p"
    before = job.run(script, gpus=None)

    after = job.run(f"{script}; LD_DEBUG=libs driver-program cuda", "all")

    assert said(after)[: len(own)] == said(before)[: len(own)] and said(after)[-1] == HOSTS_CUDA
    assert [entry for entry in listed(after.stdout) if entry in listed(before.stdout)] == listed(
        before.stdout
    )
    assert names(after.stdout) >= {"libcuda.so.1", "libcuda.so", "libnvidia-ml.so.1"}
    assert "search path" not in after.stderr


@pytest.mark.parametrize("glibc", ["debian", "rhel"])
def test_image_without_a_cache_gets_one(machine, glibc):
    job = Job(machine, glibc=glibc)
    job.vacate("/etc/ld.so.cache")

    assert_whole(job)


@pytest.mark.parametrize("glibc", ["debian", "rhel"])
@every_route
def test_ldconfig_works_inside_and_keeps_the_driver(machine, route, glibc):
    job = Job(machine, route, glibc)

    done = job.run(f"ldconfig 2>&1; {FINDS}", "all")

    assert said(done)[0] == HOSTS_CUDA and names(done.stdout) >= {"libcuda.so.1", "libEGL_nvidia.so.0"}
    assert_bare(job)
    assert_whole(job)


def add_package(job, name, files, **control):
    top = f"{job.machine.scratch}/{name}"
    fields = f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n"
    for path, content in {
        **files,
        **{f"DEBIAN/{k}": v for k, v in (control | {"control": fields}).items()},
    }.items():
        job.machine.write(f"{top}/{path}", content, 0o755)
    job.machine.run("dpkg-deb", "-Zgzip", "--build", top, f"{job.rootfs}/tmp/{name}.deb", check=True)


@every_route
def test_package_with_an_ldconfig_trigger_installs_inside(machine, route):
    job = Job(machine, route)
    for program in DPKG:
        job.copy(need(program), f"/usr/bin/{program}")
    job.add_needs_of(*map(need, DPKG))
    job.ldconfig()
    for directory in ("info", "updates", "triggers"):
        job.path(f"/var/lib/dpkg/{directory}").mkdir(parents=True)
    job.write("/var/lib/dpkg/status", "")
    job.write("/etc/passwd", "root:x:0:0::/:/bin/sh\n")
    job.write("/etc/group", "root:x:0:\n")
    add_package(job, "libc-bin", {}, triggers="interest-await ldconfig\n", postinst="#!/bin/sh\nldconfig\n")
    files = {f"{MULTIARCH}/libsmall.so.1.0": small_library("libsmall.so.1")}
    add_package(job, "libsmall1", files, triggers="activate-noawait ldconfig\n")
    said(job.run("/usr/bin/dpkg -i /tmp/libc-bin.deb", gpus=None))

    done = job.run(f"/usr/bin/dpkg -i /tmp/libsmall1.deb; driver-program libsmall.so.1; {FINDS}", "all")

    assert {"Processing triggers for libc-bin (1) ...", HOSTS_CUDA} <= set(said(done)) and not done.stderr
    assert names(done.stdout) >= {"libsmall.so.1", "libcuda.so.1"}
    assert "libsmall.so.1" in names(assert_bare(job).stdout)


@pytest.mark.parametrize(("route", "runtime"), [("hook", "runc"), ("hook", "crun"), ("wrapper", "runc")])
def test_read_only_root(machine, route, runtime):
    job = Job(machine, route, runtime=runtime)
    job.read_only = True

    assert_whole(job, "all")
    said(job.run("! touch /etc/new && ! touch /usr/lib/new && ! touch /etc/ld.so.cache", "all"))


@pytest.mark.parametrize("path", ["/etc", "/etc/ld.so.cache"])
def test_cache_on_a_volume_lists_the_driver_and_is_left_unchanged(machine, path):
    job = Job(machine)
    machine.run("cp", "-a", f"{job.rootfs}/etc", "/srv/work/etc", check=True)
    job.bundle.mounts.append({"destination": path, "source": f"/srv/work{path}", "options": ["rbind"]})

    assert "libcuda.so.1" in names(job.run("ldconfig -p").stdout)
    machine.run("diff", "-r", "-x", "OpenCL", "/srv/work/etc", f"{job.rootfs}/etc", check=True)
    assert not machine.path("/srv/work/etc/OpenCL").exists()


@every_route
def test_persistent_root_works_start_after_start(machine, route):
    job = Job(machine, route)
    before = listed(assert_bare(job).stdout)

    for capabilities in ("all", "compute"):
        assert_whole(job, capabilities)
        assert set(listed(assert_bare(job).stdout)) >= set(before)

    assert listed(job.run("ldconfig; ldconfig -p", gpus=None).stdout) == before
    assert_whole(job)


@every_route
def test_two_containers_share_a_root_with_different_capabilities(machine, route):
    job = Job(machine, route)
    other = job.sharing_root()
    script = "ldconfig -p; driver-program {} && ! driver-program {}"

    first = job.pause(script.format("cuda", "libnvidia-ml.so.1"), "compute")
    second = other.pause(script.format("libnvidia-ml.so.1", "cuda"), "utility", gpus="1")
    computes, watches = first(), second()

    assert computes[-2] == HOSTS_CUDA and "libcuda.so.1" in names("\n".join(computes))
    assert watches[-2].endswith("/libnvidia-ml.so.1") and "libnvidia-ml.so.1" in names("\n".join(watches))
    assert "No such file" in computes[-1] and "No such file" in watches[-1]


def test_copy_of_a_used_root_works_as_an_image(machine):
    """As after `docker commit`."""
    job = Job(machine)
    said(job.run("ldconfig", "all"))
    committed = Job(machine, glibc=None)
    shutil.rmtree(machine.path(committed.rootfs))
    machine.run("cp", "-a", job.rootfs, committed.rootfs, check=True)

    assert_whole(committed)
    assert_bare(committed)


@pytest.mark.parametrize("route", ["hook", "wrapper"])
@pytest.mark.parametrize("first", [0, 200000])
def test_ordinary_user_in_or_out_of_a_user_namespace(machine, route, first):
    job = Job(machine, route, owner=first)
    if first:
        job.bundle.in_user_namespace(first)
    job.bundle.run_as(1000)

    assert_whole(job, "all")
    assert said(job.run("cat /etc/OpenCL/vendors/*", "all")) == ["libnvidia-opencl.so.1"]

    job.bundle.run_as(0)
    job.bundle.process["capabilities"] = {}
    assert said(job.run("ldconfig; touch /etc/OpenCL/vendors/other.icd; driver-program cuda")) == [HOSTS_CUDA]


def test_enroot_job_that_is_not_root_inside(machine):
    job = Job(machine, "enroot")
    job.remap_root = False

    assert_whole(job, "all")
