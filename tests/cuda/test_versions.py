"""An image that was built for a newer CUDA than the host's driver has."""

import pytest

from .hosts import COMPAT_CUDA, HOSTS_CUDA, MULTIARCH, install_driver, node, version
from .jobs import COMPAT, Job, every_route, listed, said

NEEDS_13 = "cuda>=13.2 brand=unknown,driver>=535,driver<536 brand=tesla,driver>=535,driver<536"
GEFORCE = ("NVIDIA GeForce RTX 4090", "10de:2684")
WHICH = "driver-program cuda libnvidia-ptxjitcompiler.so.1"


def loaded(job, first="true", **env):
    """libcuda's version, and whether the JIT compiler that goes with it is the image's."""
    done = job.run(f"{first}; set -- $({WHICH}); echo $1 $2; stat -Lc %s $3", **env)
    cuda, size = said(done)
    own = next(job.path("/usr/local/cuda-13.2/compat").glob("libnvidia-ptxjitcompiler.so.*.*"))
    return cuda, int(size) == own.stat().st_size


@every_route
def test_data_centre_gpu_gets_the_images_compat_libraries(machine, route):
    job = Job(machine, route)
    job.add_compat()

    done = job.run("ldconfig -p", NVIDIA_REQUIRE_CUDA=NEEDS_13)
    first = next(path for name, _, path in listed(done.stdout) if name == "libcuda.so.1")

    assert "devhook:" not in done.stderr
    assert said(job.run(f"LD_LIBRARY_PATH={first.rpartition('/')[0]} driver-program cuda")) == [COMPAT_CUDA]
    assert loaded(job) == loaded(job, "ldconfig") == (COMPAT_CUDA, True)


@every_route
def test_compat_libraries_are_not_left_in_force_for_the_next_start(machine, route):
    job = Job(machine, route)
    job.add_compat()
    assert loaded(job) == (COMPAT_CUDA, True)

    assert "No such file" in job.run("driver-program cuda", gpus=None).stdout


def add_toolkits_leftovers(job):
    """What `docker commit` keeps of a container that NVIDIA's toolkit served."""
    for stem in ("libcuda", "libnvidia-ptxjitcompiler"):
        job.write(f"{MULTIARCH}/{stem}.so.{version()}", "")
        job.link(f"{MULTIARCH}/{stem}.so.1", f"{stem}.so.{version()}")


def test_compat_libraries_win_over_the_images_links_to_the_hosts_version(machine):
    job = Job(machine)
    job.add_compat()
    add_toolkits_leftovers(job)

    assert loaded(job) == loaded(job, "ldconfig") == (COMPAT_CUDA, True)


def test_compat_libraries_do_not_stop_a_container_that_mounts_the_hosts_libraries(simulate):
    machine = simulate(node())
    install_driver(machine, "ubuntu")
    job = Job(machine)
    job.add_compat()
    job.bundle.bind(MULTIARCH, "ro")

    assert loaded(job) == (COMPAT_CUDA, True)


@pytest.mark.parametrize("way", ["unused", "cached", "on the path"])
@every_route
def test_geforce_gets_the_hosts_copy(simulate, route, way):
    machine = simulate(node(*GEFORCE))
    install_driver(machine)
    job = Job(machine, route)
    job.add_compat(cached=way == "cached")
    env = {"LD_LIBRARY_PATH": COMPAT} if way == "on the path" else {}

    for first in ("true", "ldconfig"):
        done = job.run(f"{first}; driver-program cuda libnvidia-ptxjitcompiler.so.1", **env)
        assert said(done)[0] == HOSTS_CUDA
    assert loaded(job, **env) == (HOSTS_CUDA, False)


def test_branch_that_the_note_leaves_out_gets_the_hosts_copy(machine):
    """The note of 595 lists 535 and 570, but not 550."""
    for real in machine.path("/usr/lib/x86_64-linux-gnu/nvidia/current").glob(f"*.so.{version()}"):
        machine.run(
            "cp", f"/{real.relative_to(machine.root)}", f"/usr/lib64/{real.name.replace('535', '550')}"
        )
    machine.write("/sys/module/nvidia/version", version().replace("535", "550"))
    job = Job(machine)
    job.add_compat(cached=True)

    assert loaded(job) == (HOSTS_CUDA, False)


@every_route
def test_image_a_major_version_ahead_is_told_both_versions(machine, route):
    job = Job(machine, route)
    machine.set_policy('[checks]\ncuda-version = "refuse"\n')

    done = job.run("true", NVIDIA_REQUIRE_CUDA="cuda>=13.2")

    assert done.returncode != 0 and all(
        word in done.stderr for word in ("cuda>=13.2", "CUDA 12.2", "older CUDA")
    )
    said(job.run("true", NVIDIA_REQUIRE_CUDA="cuda>=13.2", NVIDIA_DISABLE_REQUIRE="1"))


def test_brand_clause_does_not_excuse_an_image_that_has_no_compat_libraries(machine):
    job = Job(machine)
    said(job.run("true", NVIDIA_REQUIRE_CUDA=NEEDS_13.replace("13.2", "12.8")))
    assert not machine.devhook("why").stdout

    said(job.run("true", NVIDIA_REQUIRE_CUDA=NEEDS_13))

    assert "cuda>=13.2" in machine.devhook("why").stdout


@every_route
def test_compat_libraries_that_nothing_puts_in_force_meet_no_requirement(machine, route):
    machine.set_policy('nvidia.libraries = false\n[checks]\ncuda-version = "refuse"\n')
    job = Job(machine, route)
    job.add_compat()

    assert f"does not look in {COMPAT}" in job.run("true", NVIDIA_REQUIRE_CUDA=NEEDS_13).stderr
    assert said(job.run("driver-program cuda", NVIDIA_REQUIRE_CUDA=NEEDS_13, LD_LIBRARY_PATH=COMPAT)) == [
        COMPAT_CUDA
    ]


@every_route
def test_image_whose_requirement_holds_draws_no_warning(machine, route):
    machine.set_policy('[checks]\ncuda-version = "refuse"\ndriver-files = "refuse"\n')

    done = Job(machine, route).run("driver-program cuda", NVIDIA_REQUIRE_CUDA="cuda>=12.2")

    assert said(done) == [HOSTS_CUDA] and not done.stderr
