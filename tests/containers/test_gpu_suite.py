"""`make test-gpu` itself, on simulated hosts. Stand-ins do the GPU's part, so this says nothing of CUDA."""

import os
import re

import pytest

from devhook.samples.builder import DRIVER_VERSION, SimulatedHost
from tests.support.driver import compiled
from tests.support.machine import PROGRAM
from tests.support.probed import stand_in
from tests.support.tools import BUILD, REPO, need

BDF = "0000:41:00.0"
NVIDIA_SMI = "#!/bin/sh\n# A stand-in.\n[ -w /dev/nvidia0 ] && echo {uuid}\n"
NVML = r"""#!/bin/sh
# A stand-in's answers: 10 W when idle, and 70 W with the loads at 75% and 25%.
pid() {{ grep -hos '"init_process_pid":[0-9]*' /run/gpu-test/state/*-$1/state.json | cut -d: -f2; }}
heavy=$(pid heavy) light=$(pid light)
if [ "$heavy" ] && [ "$light" ]; then
    echo gpu 0000{bdf} {uuid} 70000 process $heavy 1 75 process $light 1 25
else
    echo gpu 0000{bdf} {uuid} 10000
fi
"""


def install_library(machine, stem, source, *flags):
    library = compiled(source, "-O2", "-shared", "-fPIC", f"-Wl,-soname,{stem}.so.1", *flags)
    machine.write(f"/usr/lib64/{stem}.so.{DRIVER_VERSION}", library, 0o755)


def suite(machine, *steps, **env):
    """Runs a copy whose dist/devhook is this machine's build, with no site-packages in reach."""
    top = f"{machine.scratch}/checkout"
    for path in (*REPO.glob("tests/gpu/**/*.p[yt]*"), REPO / "tests/support/syscalls.py"):
        if path.suffix != ".pyc":
            machine.write(f"{top}/{path.relative_to(REPO)}", path.read_bytes())
    machine.run("sh", "-c", f"mkdir -p {top}/dist; ln -sfn {os.path.dirname(PROGRAM)} {top}/dist/devhook")
    python = machine.path(machine.python).readlink()
    return machine.run(python, "-S", "-m", "tests.gpu", *steps, cwd=top, env=env)


def outcomes(done):
    return {name: outcome for outcome, name in re.findall(r"(?m)^(\w+) +([\w-]+): ", done.stdout)}


@pytest.fixture
def machine(simulate):
    need("runc")
    host = SimulatedHost()
    host.nvidia_driver()
    uuid = host.gpu(BDF)
    machine = simulate(host)
    install_library(machine, "libcuda", "libcuda-churn.c")
    install_library(machine, "libnvidia-ml", "nvml-scripted.c")
    machine.write("/usr/bin/nvidia-smi", NVIDIA_SMI.format(uuid=uuid), 0o755)
    machine.write("/usr/bin/stand-in-nvml", NVML.format(bdf=BDF, uuid=uuid), 0o755)
    return machine


def test_it_skips_with_a_reason_where_there_is_no_gpu(simulate):
    done = suite(simulate())

    assert (done.returncode, outcomes(done)) == (0, {"all": "skipped"}), done.stdout + done.stderr
    assert "no NVIDIA GPU" in done.stdout


def test_steps_pass_with_stand_ins_and_leave_the_host_alone(machine):
    steps = ("nvidia-smi", "kernel", "ptx-jit", "non-root", "refusal", "health", "power")
    before = machine.state(), machine.run("find", "/run").stdout
    done = suite(machine, *steps)

    assert outcomes(done) == dict.fromkeys(("set-up", "no-driver", *steps), "ok"), done.stdout + done.stderr
    assert done.returncode == 0
    assert "as uid 65534" in done.stdout
    assert "70 W is 45 heavy, 15 light, 10 idle, 0 unattributed" in done.stdout
    assert (machine.state(), machine.run("find", "/run").stdout) == before


def test_wrong_result_fails_it_and_so_does_a_missing_runc(machine):
    install_library(machine, "libcuda", "libcuda-churn.c", "-DWRONG=1")
    done = suite(machine, "kernel")
    assert (done.returncode, outcomes(done).get("kernel")) == (1, "failed"), done.stdout + done.stderr
    assert "wrong result: thread 131071" in done.stdout

    done = suite(machine, RUNC="/absent/runc")
    assert (done.returncode, outcomes(done)) == (1, {"set-up": "failed"})
    assert "needs runc" in done.stdout


@pytest.mark.skipif(BUILD != "packaged", reason="only the packaged build runs inside an image")
def test_the_step_for_devhook_test(machine):
    done = suite(machine, "test")
    assert outcomes(done)["test"] == "failed" and "failed its test" in done.stdout

    machine.write(f"/usr/lib64/libcuda.so.{DRIVER_VERSION}", stand_in(), 0o755)
    machine.write("/srv/work/lib/libcuda.so.1", stand_in())
    done = suite(machine, "test", LD_LIBRARY_PATH="/srv/work/lib")
    assert (done.returncode, outcomes(done)["test"]) == (0, "ok"), done.stdout + done.stderr
