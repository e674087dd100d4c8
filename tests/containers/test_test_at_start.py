"""DEVHOOK_TEST on each route. The adapters' library is a stand-in, and kernel/guest has the real one."""

import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path

import pytest

from devhook.probe import PATIENCE
from devhook.samples.builder import DRIVER_VERSION, SimulatedHost
from tests.support import elf
from tests.support.driver import compiled, install_libraries, nvml_reports
from tests.support.enroot import Enroot
from tests.support.machine import GUARD, USER
from tests.support.oci import RUNTIMES, Bundle
from tests.support.podman import PAIRS
from tests.support.probed import LOG, TESTED, about_the_test, calls, furnish, stand_in
from tests.support.routes import add_cdi, first_line
from tests.support.tools import BUILD
from tests.support.waiting import eventually

from .test_test_command import divided_gpu

packaged = pytest.mark.skipif(BUILD != "packaged", reason="only the packaged build runs inside an image")
every_route = pytest.mark.parametrize("route", ["runc", "crun", "enroot", "real-enroot"])
ASKING = {"RDMA_VISIBLE_DEVICES": "mlx5_0,mlx5_1", **TESTED}
OPENED = ["open mlx5_0", "open mlx5_1"]


class Job:
    """Under a runtime it goes through the wrapper."""

    def __init__(self, machine, route="runc", glibc="debian", owner=0, **env):
        self.machine, self.env = machine, {k: v for k, v in (ASKING | env).items() if v is not None}
        if route.endswith("enroot"):
            self.bundle, self.enroot = None, Enroot(machine, "stand-in" if route == "enroot" else "real")
            self.enroot.env["ENROOT_ROOTFS_WRITABLE"] = "y"
            self.rootfs, self.name = self.enroot.rootfs, "job"
        else:
            self.bundle = Bundle(machine, route, owner, **self.env).through_wrapper()
            self.rootfs, self.name = self.bundle.rootfs, self.bundle.name
        if glibc:
            furnish(machine, self.rootfs, glibc=glibc)

    def run(self, script="echo ran"):
        if self.bundle:
            return self.bundle.run(script)
        return self.enroot.start(script, [f"{name}={value}" for name, value in self.env.items()])

    @property
    def calls(self):
        return calls(self.machine, self.rootfs)

    def recorded(self, kind="refusals"):
        records = self.machine.json("why", self.name, user=None if self.bundle else USER)[kind]
        return [problem for record in records for problem in record["problems"]]


def processes_of(machine):
    """devhook's own, and all that run its program. Each has the simulated machine's mounts or a copy."""
    found = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            if os.path.samestat(os.stat(f"/proc/{pid}/exe"), machine.path("/usr/lib/devhook/devhook").stat()):
                found.append(Path(f"/proc/{pid}/cmdline").read_text())
    return found


def assert_refused(job, text):
    done = job.run()
    assert "ran" not in done.stdout
    assert text in first_line(done)
    assert done.stderr.count("refusing to start") == 1
    assert {problem["check"] for problem in job.recorded()} == {"test-failed"}
    eventually(lambda: not processes_of(job.machine), "its processes to end", 5)
    return done


@packaged
@pytest.mark.parametrize("route", [*RUNTIMES, "enroot", "real-enroot"])
def test_a_job_that_passes_starts_as_it_would_without_a_test(machine, route):
    look = "ls -A /dev /proc/tty; busybox cut -d' ' -f5 /proc/self/mountinfo; busybox env; ls /proc/self/fd"
    look = f"grep SigBlk /proc/self/status; {look}"
    job = Job(machine, route)
    before = machine.state()

    tested = job.run(look)
    assert (about_the_test(tested), job.calls) == ([], OPENED)
    assert "passed the test: mlx5_0, mlx5_1" in machine.syslog.take()
    assert machine.state() == before
    eventually(lambda: not processes_of(machine), "its processes to end", 5)

    job.env["DEVHOOK_TEST"] = "0"
    if job.bundle:
        job.bundle.process["env"].append("DEVHOOK_TEST=0")
    untested = job.run(look)
    assert job.calls == OPENED
    assert tested.stdout == untested.stdout.replace("DEVHOOK_TEST=0", "DEVHOOK_TEST=1")


@packaged
@pytest.mark.parametrize("route", [*RUNTIMES, "enroot", "real-enroot"])
def test_a_failure_refuses_with_the_step_the_error_and_a_remedy(machine, route):
    job = Job(machine, route, STAND_IN="fail", STAND_IN_AT="ibv_reg_mr")

    done = assert_refused(
        job, "mlx5_0 failed its test at the step `register`: ibv_reg_mr: Input/output error"
    )

    remedy = "--ulimit memlock=-1" if job.bundle else "ulimit -l unlimited"
    assert done.stderr.count(f"try: {remedy}") >= 2
    assert [problem["remedy"] for problem in job.recorded()] == [remedy] * 2


@packaged
@pytest.mark.parametrize("rootless", [False, True], ids=["rootful", "rootless"])
@pytest.mark.parametrize(("version", "runtime"), PAIRS)
def test_podman_as_it_is_installed(machine, podman_on, version, runtime, rootless):
    podman = podman_on(machine, version, runtime, rootless).install()
    furnish(machine, podman.rootfs)
    options = ["--rm", "--env=RDMA_VISIBLE_DEVICES=mlx5_0,mlx5_1", f"--env=STAND_IN_LOG={LOG}"]

    passed = podman.run(*options, "--env=DEVHOOK_TEST=1", script="echo ran; ls -A /dev | grep devhook; true")
    assert (about_the_test(passed), passed.stdout) == ([], "ran\n")
    assert calls(machine, podman.rootfs) == OPENED

    machine.write("/etc/devhook/policy.d/test.toml", "test_at_start = true\n")
    failed = podman.run(*options, "--env=STAND_IN=fail", "--env=DEVHOOK_TEST=0", script="echo ran")
    assert "failed its test at the step `open`" in first_line(failed)
    assert "ran" not in failed.stdout
    assert "failed its test" in machine.devhook("why", user=podman.user, env=podman.env).stdout
    assert podman.run("--rm", script="echo ran").stdout == "ran\n"


@packaged
def test_the_command_runs_in_a_container_that_mounts_the_build(machine, podman_on):
    podman = podman_on(machine)
    furnish(machine, podman.rootfs, glibc="el8")
    options = ["--volume=/usr/lib/devhook:/devhook:ro", "--env=MELLANOX_VISIBLE_DEVICES=3,4"]

    done = podman.run(*options, script="/devhook/devhook test")

    assert (done.returncode, re.findall(r"\((\w+)\): passed: ", done.stdout)) == (0, ["mlx5_3", "mlx5_4"]), (
        done
    )


IDENTITY = "Uid Gid Groups CapInh CapPrm CapEff CapBnd CapAmb NoNewPrivs Seccomp Seccomp_filters"


def identity(lines):
    """A user, capabilities, a seccomp filter, cgroups, and the limit on locked memory."""
    wanted = re.compile(rf"({'|'.join(IDENTITY.split())}|\d+):|Max locked")
    return set(filter(wanted.match, lines))


@packaged
@pytest.mark.parametrize("uid", [0, 1000])
@pytest.mark.parametrize("route", [*RUNTIMES, "real-enroot"])
def test_it_has_the_jobs_privileges(machine, route, uid):
    job = Job(machine, route, STAND_IN="identity", RDMA_VISIBLE_DEVICES="mlx5_0", LD_LIBRARY_PATH="/own")
    if job.bundle:
        job.bundle.run_as(uid, 77).process["noNewPrivileges"] = bool(uid)
        job.bundle.process["rlimits"] = [{"type": "RLIMIT_MEMLOCK", "hard": 1 << 20, "soft": 1 << 19}]
        denying(job, "acct")
    elif not uid:
        job.enroot.env["ENROOT_REMAP_ROOT"] = "y"

    done = job.run("cat /proc/self/status /proc/self/cgroup /proc/self/limits")

    assert about_the_test(done) == []
    assert identity(job.calls) == identity(done.stdout.splitlines())
    assert len(identity(job.calls)) > len(IDENTITY.split())
    assert "Path:\t/own" in job.calls
    assert not job.bundle or {"Seccomp:\t2", f"Uid:\t{uid}\t{uid}\t{uid}\t{uid}"} <= {*job.calls}


def denying(job, call):
    denied = [{"names": [call], "action": "SCMP_ACT_ERRNO"}]
    job.bundle.linux["seccomp"] = {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": denied}
    return job


@packaged
@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_it_needs_no_ioctl_of_its_own(machine, runtime):
    passing = denying(Job(machine, runtime), "ioctl")
    assert (about_the_test(passing.run()), passing.calls) == ([], OPENED)

    assert_refused(denying(Job(machine, runtime, STAND_IN="fail"), "ioctl"), "at the step `open`")


@packaged
def test_under_enroot_it_has_none_of_the_hooks_capabilities_or_files(machine):
    job = Job(machine, "enroot", STAND_IN="identity")
    assert about_the_test(job.run()) == []
    assert {f"Cap{kind}:\t{0:016}" for kind in ("Prm", "Eff", "Bnd", "Amb")} <= {*job.calls}
    assert "NoNewPrivs:\t1" in job.calls

    job.env |= {"STAND_IN": "loads", "STAND_IN_LOADS": "/usr/lib/devhook/_internal/libssl.so.3"}
    assert_refused(job, "libssl.so.3: cannot open")


MISCHIEF = {
    "hang": "it did not end within 1 s",
    "daemon-and-hang": "it did not end within 1 s",
    "crash": "it was killed by signal 11",
    "exit": "it exited with status 0",
    "flood": "it printed more than 16 MiB",
    "flood-the-report": "it printed more than 16 MiB",
    "stops-its-parent": "it did not end within 3 s",
    "kills-its-parent": "it was killed by signal 9",
    "escape": r"\x1b[2J devhook: forged",
}


@packaged
@every_route
@pytest.mark.parametrize("way", MISCHIEF)
def test_a_library_that_misbehaves_gets_a_clean_refusal_on_time(machine, route, way):
    machine.set_policy(f"test_seconds = {1 if 'within' in MISCHIEF[way] else 60}")
    job = Job(machine, route, STAND_IN=way, RDMA_VISIBLE_DEVICES="mlx5_0")
    began = time.monotonic()

    done = assert_refused(job, MISCHIEF[way])

    # Far below every other limit that could have ended it.
    assert time.monotonic() - began < 10
    assert len(done.stderr) < 4000 and "\x1b" not in done.stderr
    assert not list(machine.path(job.rootfs).glob("core*"))


@packaged
@every_route
@pytest.mark.parametrize("way", ["daemon", "returns-twice"])
def test_a_library_that_forks_and_works_passes_and_leaves_no_process(machine, route, way):
    job = Job(machine, route, STAND_IN=way)

    done = job.run("busybox ps")

    assert about_the_test(done) == []
    assert not job.bundle or "devhook" not in done.stdout
    eventually(lambda: not processes_of(machine), "its processes to end", 5)


@packaged
@every_route
def test_a_preloaded_library_that_hangs_every_program_is_refused_too(machine, route):
    machine.set_policy("test_seconds = 1")
    job = Job(machine, route, RDMA_VISIBLE_DEVICES="mlx5_0")
    machine.write(f"{job.rootfs}/hang.so", compiled("probed.c", "-shared", "-fPIC", "-DHANGS_WHEN_LOADED"))
    machine.write(f"{job.rootfs}/etc/ld.so.preload", "/hang.so\n")

    assert_refused(job, "at the step `start`")


@packaged
def test_devices_are_tested_side_by_side(machine):
    machine.set_policy("test_seconds = 4")
    job = Job(machine, STAND_IN="slow", RDMA_VISIBLE_DEVICES="all")

    assert about_the_test(job.run()) == []
    assert len(job.calls) == 6


@packaged
@every_route
def test_glibc_2_28(machine, route):
    job = Job(machine, route, glibc="el8")

    assert (about_the_test(job.run()), job.calls) == ([], OPENED)


@packaged
@every_route
def test_an_image_without_glibc_is_told_that_it_was_not_tested(machine, route):
    job = Job(machine, route, glibc=None)

    (warning,) = about_the_test(job.run())
    assert "it was not tested: the probe does not start in this image: it has no glibc" in warning
    assert {problem["check"] for problem in job.recorded("warnings")} >= {"not-tested"}

    machine.set_policy('[checks]\nnot-tested = "refuse"')
    assert "it has no glibc" in first_line(job.run())


@packaged
@pytest.mark.parametrize("name", ["libssl.so.3", "libz.so.1", "libffi.so.8"])
def test_the_builds_own_libraries_do_not_stand_in_for_the_images(machine, name):
    job = Job(machine, STAND_IN="loads", STAND_IN_LOADS=name)

    assert_refused(job, f"{name}: cannot open")


@packaged
def test_a_conda_environments_own_copy_is_the_one_that_counts(machine):
    job = Job(machine, CONDA_PREFIX="/opt/conda")
    machine.write(
        f"{job.rootfs}/opt/conda/lib/libibverbs.so.1", elf.library("libibverbs.so.1", ["libnl-3.so.200"])
    )

    assert_refused(job, "at the step `load`")


@packaged
@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_other_hooks_neither_double_the_test_nor_use_up_its_time(machine, runtime):
    machine.set_policy("test_seconds = 1")
    job, guard = Job(machine, runtime), {"path": GUARD, "env": ["PATH=/usr/bin:/bin"]}
    slow = {"path": "/bin/sleep", "args": ["sleep", str(PATIENCE + 2)]}
    job.bundle.hooks = {"prestart": [guard, guard], "startContainer": [slow]}

    done = job.run("ls -A /dev")

    assert (about_the_test(done), job.calls) == ([], OPENED)
    assert "devhook" not in done.stdout


@packaged
def test_a_privileged_container_is_tested_on_all_that_opens_only_if_it_asks(machine):
    machine.set_policy("test_at_start = true")
    for asks, count in (("1", 6), (None, 0)):
        job = Job(machine, RDMA_VISIBLE_DEVICES=None, DEVHOOK_TEST=asks)
        job.bundle.privileged().grant(
            *(f"/dev/infiniband/{each.name}" for each in machine.path("/dev/infiniband").iterdir()),
            rule=False,
        )

        assert (about_the_test(job.run()), len(job.calls)) == ([], count)


@packaged
def test_a_port_with_no_cable_is_tested_only_if_it_is_named(simulate):
    host = SimulatedHost()
    for function, state in enumerate(("4: ACTIVE", "1: DOWN")):
        host.mellanox(f"0000:03:00.{function}", state=state)
    host.files |= {path: "3: Disabled\n" for path in host.files if path.endswith("mlx5_1/ports/1/phys_state")}
    machine = simulate(host)
    for request, opened in (("all", OPENED[:1]), ("mlx5_0,mlx5_1", OPENED)):
        job = Job(machine, RDMA_VISIBLE_DEVICES=request)

        assert (about_the_test(job.run()), job.calls) == ([], opened)


@packaged
@pytest.mark.parametrize("runtime", ["runc", "crun"])
@pytest.mark.parametrize("kind", ["hosts-dev", "read-only", "user-namespace", "privileged"])
def test_unusual_containers(machine, runtime, kind):
    job = Job(machine, runtime, owner=200000 * (kind == "user-namespace"))
    bundle, before = job.bundle, machine.state()
    if kind == "hosts-dev":
        bundle.bind("/dev")
    elif kind == "read-only":
        bundle.mounts[1]["options"].append("ro")
    else:
        bundle.privileged() if kind == "privileged" else bundle.in_user_namespace()

    done = job.run("cat /proc/self/mountinfo; ls -A /dev")

    assert (about_the_test(done), job.calls) == ([], OPENED)
    assert "_internal" not in done.stdout and ".devhook" not in done.stdout
    assert machine.state() == before


@packaged
def test_the_policy_tests_only_containers_with_devices_and_enforce_false_only_warns(machine):
    machine.set_policy("test_at_start = true\nenforce = false")
    job = Job(machine, DEVHOOK_TEST=None, STAND_IN="fail")
    (warning,) = about_the_test(job.run())
    assert "would refuse the start but for enforce = false" in warning

    for request in (None, "none"):
        plain = Job(machine, DEVHOOK_TEST=None, RDMA_VISIBLE_DEVICES=request)
        assert (plain.run().stderr, plain.calls) == ("", [])
        assert "startContainer" not in machine.path(f"{plain.bundle.directory}/config.json").read_text()


@packaged
def test_each_mig_instance_has_a_process_to_itself(simulate):
    host, uuids = divided_gpu()
    machine = simulate(host)
    install_libraries(machine)
    nvml_reports(machine, host)
    machine.write(f"/usr/lib64/libcuda.so.{DRIVER_VERSION}", stand_in())
    job = Job(machine, RDMA_VISIBLE_DEVICES=None, NVIDIA_VISIBLE_DEVICES=",".join(uuids))

    assert about_the_test(job.run()) == []
    assert job.calls == [f"gpu 0 of {uuid}" for uuid in uuids]


@packaged
def test_a_device_from_a_plugin_or_cdi_is_tested_too(machine):
    pod, by_cdi = (Job(machine, RDMA_VISIBLE_DEVICES=None, STAND_IN="fail") for _ in range(2))
    pod.bundle.in_pod().grant("/dev/infiniband/uverbs0", "/dev/infiniband/rdma_cm")
    add_cdi(by_cdi.bundle, "mlx5_1")

    assert_refused(pod, "mlx5_0 failed its test")
    assert_refused(by_cdi, "mlx5_1 failed its test")


@packaged
@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_a_container_that_is_created_and_never_started_leaves_no_process(machine, runtime):
    job = Job(machine, runtime)
    argv = job.bundle.save("echo ran")
    argv[argv.index("run")] = "create"
    machine.run("sh", "-c", '"$@" >/dev/null 2>&1 </dev/null', "-", *argv, check=True)
    assert len(processes_of(machine)) == 1

    job.bundle.call("delete", "--force", job.name)

    eventually(lambda: not processes_of(machine), "its processes to end", 5)
    assert job.calls == [] and job.recorded() == []


@packaged
def test_the_wrapper_takes_its_hook_back_when_the_test_is_no_longer_asked_for(machine):
    machine.set_policy("test_at_start = true")
    job = Job(machine, DEVHOOK_TEST=None)
    argv, config = job.bundle.save("true"), machine.path(f"{job.bundle.directory}/config.json")
    for expected in (1, 1, 0):
        machine.set_policy("test_at_start = true" * expected)
        machine.run(*argv, check=True)
        assert len(json.loads(config.read_text())["hooks"]["startContainer"]) == expected
    assert job.calls == sorted(OPENED * 2)


@pytest.mark.parametrize("route", ["hook", "cdi"])
def test_a_hook_alone_says_that_it_cannot_test(machine, route):
    if route == "cdi":
        bundle = add_cdi(Bundle(machine, DEVHOOK_TEST="1"), "mlx5_0", "mlx5_1")
    else:
        bundle = Bundle(machine, **ASKING)

    (warning,) = about_the_test(bundle.run())

    assert ("devhook-runtime" if BUILD == "packaged" else "deb or rpm") in warning


@pytest.mark.source_only
@pytest.mark.parametrize("route", ["runc", "enroot"])
def test_an_install_by_pip_says_that_it_cannot_test(machine, route):
    job = Job(machine, route)

    (warning,) = about_the_test(job.run())

    assert "it was not tested: only the packaged build can run inside an image" in warning
    assert job.calls == []


@pytest.mark.parametrize("route", ["runc", "enroot"])
def test_a_container_with_no_device_is_told_that_nothing_was_tested(machine, route):
    (warning,) = about_the_test(Job(machine, route, RDMA_VISIBLE_DEVICES=None).run())

    assert "it was given no device to test" in warning
