"""A warning reaches the container's own stderr once, stays out of its output, and never holds up a start."""

import fcntl
import os
import pty
import select
import socket
import subprocess
import time
from contextlib import ExitStack, suppress

import pytest

from tests.support.cases import QUIET_POLICY
from tests.support.machine import PROGRAM, USER
from tests.support.oci import RUNTIMES, Bundle, refusal
from tests.support.podman import PAIRS
from tests.support.tools import REPO, need_tool

WARNS = {"MELLANOX_VISIBLE_DEVICES": "4", "NCCL_IB_HCA": "mlx5_0"}
WARNS_OPTIONS = [f"--env={name}={value}" for name, value in WARNS.items()]
WARNING = "devhook: warning: NCCL_IB_HCA"
JOB = "echo out; echo err >&2"
every_runtime = pytest.mark.parametrize("runtime", RUNTIMES)


@pytest.fixture
def machine(simulate):
    machine = simulate()
    machine.set_policy(QUIET_POLICY)
    return machine


@pytest.fixture
def closing():
    """Closes the descriptors that it is given when the test ends."""
    with ExitStack() as stack:

        def later(*fds):
            for fd in fds:
                stack.callback(os.close, fd)
            return fds

        yield later


def run_with(command, stderr, stdout=subprocess.PIPE):
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, text=True, timeout=30
    )
    assert done.returncode == 0
    return done.stdout


def run_under_crun(machine, stderr, script=JOB, **options):
    """crun hands the container its own streams, where `runc run` puts pipes between."""
    return run_with(machine.command(Bundle(machine, "crun", **WARNS).save(script)), stderr, **options)


def enroot_command(enroot, script=JOB):
    return enroot.machine.command(enroot.command(script), user=USER, env=enroot.env | WARNS)


def waiting_in(fd):
    data = b""
    while select.select([fd], [], [], 0.2)[0] and (chunk := os.read(fd, 65536)):
        data += chunk
    return data.decode()


def lines_of(text):
    """With the warning cut to its start, and without what a runtime logs."""
    lines = (line for line in text.splitlines() if not line.startswith("time="))
    return [WARNING if line.startswith(WARNING) else line for line in lines]


def fill(fd):
    os.set_blocking(fd, False)
    with suppress(BlockingIOError):
        while True:
            os.write(fd, b"x" * 4096)
    os.set_blocking(fd, True)


@every_runtime
@pytest.mark.parametrize("route", ["hook", "wrapper"])
def test_run_warns_once_before_the_job_writes(machine, runtime, route):
    bundle = Bundle(machine, runtime, **WARNS)

    done = (bundle.through_wrapper() if route == "wrapper" else bundle).run(JOB)

    assert (done.stdout, lines_of(done.stderr)) == ("out\n", [WARNING, "err"])


@every_runtime
@pytest.mark.parametrize("append", [os.O_APPEND, 0], ids=["appending", "from-its-start"])
def test_created_container_appends_to_a_file_and_keeps_its_flags(machine, closing, runtime, append):
    bundle, log = Bundle(machine, runtime, **WARNS), machine.path(machine.write("/srv/work/log", "earlier\n"))
    bundle.save(JOB)
    stderr, output, stdout = closing(os.open(log, os.O_WRONLY | append), *os.pipe())
    flags = fcntl.fcntl(stderr, fcntl.F_GETFL)

    create = [*bundle.runtime, "create", "--bundle", bundle.directory, bundle.name]
    run_with(machine.command(create), stderr, stdout)
    try:
        bundle.call("start", bundle.name)
        while not log.read_text().endswith("err\n") and "stopped" not in bundle.call("list").stdout:
            time.sleep(0.05)
    finally:
        bundle.call("delete", "--force", bundle.name)

    assert (waiting_in(output), lines_of(log.read_text())) == ("out\n", ["earlier", WARNING, "err"])
    assert fcntl.fcntl(stderr, fcntl.F_GETFL) == flags


def test_socket_gets_it(machine, closing):
    ours, theirs = closing(*(end.detach() for end in socket.socketpair()))

    assert run_under_crun(machine, theirs) == "out\n"
    assert lines_of(waiting_in(ours)) == [WARNING, "err"]


def test_terminal_gets_it_though_stdout_is_there_too(machine, closing):
    screen, terminal = closing(*pty.openpty())

    run_under_crun(machine, terminal, stdout=terminal)

    assert lines_of(waiting_in(screen)) == [WARNING, "out", "err"]


@every_runtime
def test_container_with_a_terminal_of_its_own_warns_on_the_callers(machine, closing, runtime):
    screen, terminal = closing(*pty.openpty())
    bundle = Bundle(machine, runtime, **WARNS)
    bundle.process["terminal"] = True
    options = ["newinstance", "ptmxmode=0666"]
    bundle.mounts.append({"destination": "/dev/pts", "type": "devpts", "source": "pts", "options": options})
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)

    subprocess.run(machine.command(bundle.save(JOB)), **streams, timeout=30, check=True)

    assert waiting_in(screen).count(WARNING) == 1


@every_runtime
def test_stream_shared_with_stdout_gets_nothing(machine, runtime):
    command = machine.command(Bundle(machine, runtime, **WARNS).save("echo out"))

    assert lines_of(run_with(command, subprocess.STDOUT)) == ["out"]


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_full_stream_does_not_hold_up_the_start(machine, closing, kind):
    ours, theirs = closing(*(os.pipe() if kind == "pipe" else (end.detach() for end in socket.socketpair())))
    fill(theirs)

    assert run_under_crun(machine, theirs, "echo out") == "out\n"
    assert os.get_blocking(theirs) and set(waiting_in(ours)) == {"x"}


def test_fifo_without_a_reader_does_not_hold_up_the_start(machine, closing):
    os.mkfifo(fifo := machine.path("/srv/work/fifo"))
    reader = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
    (stderr,) = closing(os.open(fifo, os.O_WRONLY))
    os.close(reader)

    assert run_under_crun(machine, stderr, "echo out") == "out\n"


def test_discarded_stderr_does_not_send_it_to_stdout(machine):
    assert run_under_crun(machine, subprocess.DEVNULL) == "out\n"


def test_file_that_the_container_may_only_read_is_not_written(machine, closing):
    log = machine.path(machine.write("/srv/work/log", "kept\n"))
    (stderr,) = closing(os.open(log, os.O_RDONLY))

    assert (run_under_crun(machine, stderr, "echo out"), log.read_text()) == ("out\n", "kept\n")


@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_refusal_does_not_repeat_a_warning(machine, runtime):
    machine.path("/dev/infiniband/umad4").unlink()

    said = refusal(Bundle(machine, runtime, **WARNS).run())

    assert "umad4 is missing" in said and said.count(WARNING) <= 1


@pytest.mark.parametrize("rootless", [False, True], ids=["rootful", "rootless"])
@pytest.mark.parametrize(("version", "runtime"), PAIRS)
def test_podman_logs_have_it_on_stderr(machine, podman_on, version, runtime, rootless):
    podman = podman_on(machine, version, runtime, rootless)

    for name, options in {"attached": [], "detached": ["--detach"], "terminal": ["--tty"]}.items():
        done = podman.run(f"--name={name}", *options, *WARNS_OPTIONS, script=JOB)
        podman("wait", name, check=True)
        logs = podman("logs", name)

        assert (done.returncode, logs.stderr.count(WARNING)) == (0, 1), name
        assert "devhook" not in done.stdout + logs.stdout, name


def test_containerd_shows_it_once(machine):
    programs = f"{machine.repo}/{need_tool('containerd/usr/bin').relative_to(REPO)}"
    env, name = {"PATH": f"{programs}:/usr/sbin:/usr/bin"}, f"devhook-test-{os.urandom(4).hex()}"
    machine.write(
        "/etc/containerd/config.toml",
        'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n',
    )
    options = [f"--runc-binary={PROGRAM}-runtime", f"--cgroup=/{name}", *WARNS_OPTIONS, "--rm"]
    options += ["--mount=type=bind,src=/sys,dst=/sys,options=rbind:ro", "--rootfs", machine.image()]
    daemon = machine.spawn(f"{programs}/containerd", "--log-level=fatal", env=env)
    try:
        while not machine.path("/run/containerd/containerd.sock").exists():
            assert daemon.poll() is None
            time.sleep(0.05)
        done = machine.run("ctr", "run", *options, name, "/bin/sh", "-c", JOB, env=env)
    finally:
        daemon.terminate()

    assert (done.stdout, lines_of(done.stderr)) == ("out\n", [WARNING, "err"])


def test_enroot_warns_once(machine, enroot_on):
    done = enroot_on(machine).start(JOB, **WARNS)

    assert (done.stdout, lines_of(done.stderr)) == ("out\n", [WARNING, "err"])


def test_enroot_keeps_it_out_of_a_stream_shared_with_stdout(machine, enroot_on):
    assert run_with(enroot_command(enroot_on(machine)), subprocess.STDOUT) == "out\nerr\n"


def test_enroot_is_not_held_up_by_a_full_pipe(machine, enroot_on, closing):
    _, stderr = closing(*os.pipe())
    fill(stderr)

    assert run_with(enroot_command(enroot_on(machine), "echo out"), stderr) == "out\n"


@pytest.mark.parametrize("interactive", [False, True])
def test_pyxis_job_gets_it_on_its_terminal_or_else_in_the_log(machine, enroot_on, closing, interactive):
    log, screen, terminal = closing(os.memfd_create("enroot-log"), *pty.openpty())
    session = ["setsid", "--wait", *(["--ctty"] if interactive else [])]
    command = [*session, *enroot_command(enroot_on(machine), "true")]

    subprocess.run(command, stdin=terminal, stdout=log, stderr=log, timeout=30, check=True)

    shown, logged = lines_of(waiting_in(screen)), lines_of(os.pread(log, 4096, 0).decode())
    assert (shown, logged) == (([WARNING], []) if interactive else ([], [WARNING]))
