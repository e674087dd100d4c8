"""The test with NVIDIA's real libcuda, which finds no GPU behind the simulated nodes."""

import re
import subprocess
from pathlib import Path

import pytest

from devhook.probe.ways import gpus
from devhook.samples.builder import SimulatedHost
from tests.support.routes import first_line
from tests.support.tools import need

from .hosts import packages
from .jobs import Job, every_route

CUDAS_OWN = r"cuInit: CUDA_ERROR_(NO_DEVICE: no CUDA-capable device is detected|UNKNOWN: unknown error)"


@every_route
@pytest.mark.parametrize("glibc", ["debian", "el8"])
def test_the_start_is_refused_with_cudas_own_error(machine, route, glibc):
    done = Job(machine, route, glibc).run("echo ran", DEVHOOK_TEST="1")

    if route == "hook":
        assert "a hook alone cannot" in done.stderr
    else:
        assert re.search(f"failed its test at the step `initialise`: {CUDAS_OWN}", first_line(done)), (
            done.stderr
        )
        assert "ran" not in done.stdout


def test_the_command_reports_it_for_each_gpu(machine):
    directory = next(packages().glob("usr/lib/x86_64*/nvidia/current")).relative_to(packages())

    document = machine.json("test", env={"LD_LIBRARY_PATH": f"/{directory}"})

    assert [bool(re.match(CUDAS_OWN, row["error"])) for row in document["devices"]] == [True, True], document


def test_where_no_gpu_shows_cuda_is_asked_all_the_same(simulate):
    machine = simulate(SimulatedHost())
    machine.write(
        "/srv/work/lib/libcuda.so.1", next(packages().glob("usr/lib/x86*/*/*/libcuda.so.1")).read_bytes()
    )

    done = machine.devhook("test", env={"LD_LIBRARY_PATH": "/srv/work/lib"})

    assert done.returncode == 1 and re.match(f"CUDA: failed at initialise: {CUDAS_OWN}", done.stdout), (
        done.stdout
    )


def test_every_function_that_the_probe_calls_is_one_of_libcudas():
    called = set(re.findall(r'"(cu[A-Z]\w+)"', Path(gpus.__file__).read_text()))
    library = next(packages().glob("usr/lib/x86*/*/*/libcuda.so.1"))

    exported = subprocess.check_output([need("nm"), "-Dj", "--defined-only", library], text=True).split()

    assert len(called) > 10 and called <= set(exported)
