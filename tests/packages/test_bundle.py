"""The PyInstaller bundle, moved from where it was built, on every path that loads a library."""

import subprocess

import pytest

from devhook.samples import SAMPLES, gpu_node
from tests.support.driver import install_libraries, nvml_reports
from tests.support.machine import PROGRAM
from tests.support.oci import Bundle, refusal, usable
from tests.support.tools import REPO, need_tool


@pytest.fixture
def machine(simulate, built):
    built("devhook/devhook")
    return simulate(gpu_node(), build="packaged")


def test_needs_glibc_2_28_at_most(built):
    need_tool("python/bin/python")
    needed = subprocess.check_output(
        [REPO / "packaging/pyinstaller/glibc-needed", built("devhook")], text=True
    )

    assert (2, 2) < tuple(map(int, needed.split("."))) <= (2, 28)


def test_jsonschema_explains_a_bad_policy(machine):
    machine.set_policy("[rdma]\numad = 'no'\n")

    assert "rdma.umad: 'no' is not one of" in refusal(Bundle(machine, MELLANOX_VISIBLE_DEVICES="0").run())


def test_structlog_renders_a_refusal_that_reaches_cruns_user(machine):
    assert "'\u00e9\\x1b': no such device" in refusal(
        Bundle(machine, "crun", MELLANOX_VISIBLE_DEVICES="\u00e9\x1b").run()
    )


def test_pyudev_listens_with_the_hosts_libudev(machine):
    watcher = machine.spawn(PROGRAM, "cdi", "--watch", "--output=/run/cdi")
    try:
        assert "2 devices" in watcher.stdout.readline()
        libraries = [
            line
            for line in machine.path(f"/proc/{watcher.pid}/maps").read_text().splitlines()
            if "libudev" in line
        ]
    finally:
        watcher.terminate()

    assert libraries and not any("/usr/lib/devhook/" in line for line in libraries)


def test_nvml_and_prometheus_client_give_metrics(machine):
    install_libraries(machine)
    nvml_reports(machine, gpu_node(), watts=31)

    assert 'gpu="0"} 31.0' in machine.devhook("metrics", check=True).stdout
    server = machine.spawn(PROGRAM, "metrics", "--listen=0")
    said = server.stdout.readline()
    server.terminate()
    assert "serving metrics on 127.0.0.1" in said


def test_every_command_runs_whatever_the_locale_and_python_variables(machine):
    install_libraries(machine)
    nvml_reports(machine, gpu_node())
    env = {"LC_ALL": "ja_JP.eucJP", "PYTHONHOME": "/none", "PYTHONIOENCODING": "koi8-r"}
    policy = machine.write("/srv/work/policy.toml", "deny = []\r\n".encode("utf-8-sig"))
    commands = [
        ["list", "--tree", "--policy", policy],
        ["snapshot"],
        ["ps"],
        ["schema", "plan"],
        ["--help"],
        ["install", "crio"],
    ]
    commands += [["plan", "--host", sample, "RDMA_VISIBLE_DEVICES=all"] for sample in SAMPLES]
    commands += [
        ["doctor", "--engine=crio"],
        ["plan", "--host=aws-p4d", "RDMA_VISIBLE_DEVICES=auto", "NVIDIA_VISIBLE_DEVICES=0"],
    ]

    assert all(machine.devhook(*argv, env=env, check=True).stdout for argv in commands)


def test_programs_that_it_starts_do_not_inherit_its_library_path(machine):
    logger = "#!/bin/sh\nenv >>/tmp/inherited\n"
    for program in ("/usr/bin/nvidia-modprobe", "/usr/sbin/ldconfig", "/srv/work/runc"):
        machine.write(program, f"{logger}echo called {program} >>/tmp/inherited\n", 0o755)
    for node in ("/dev/nvidia-uvm", "/dev/infiniband/umad0"):
        machine.path(node).unlink()

    refusal(Bundle(machine, NVIDIA_VISIBLE_DEVICES="0", MELLANOX_VISIBLE_DEVICES="0").run())
    machine.run(
        f"{PROGRAM}-runtime",
        "--devhook-runtime=/srv/work/runc",
        env={"LD_LIBRARY_PATH": "/callers"},
        check=True,
    )

    lines = machine.path("/tmp/inherited").read_text().splitlines()
    assert len({line for line in lines if line.startswith("called")}) == 3
    assert [line for line in lines if line.startswith(("LD_", "_PYI"))] == ["LD_LIBRARY_PATH=/callers"]


def test_wrapper_starts_a_container(machine):
    assert "uverbs1" in usable(Bundle(machine, MELLANOX_VISIBLE_DEVICES="1").through_wrapper().run())


def test_running_program_keeps_its_own_modules_through_an_upgrade(machine):
    machine.run("mkfifo", policy := "/srv/work/policy.toml", check=True)
    listing = machine.spawn(PROGRAM, "list", "--policy", policy)

    # This opens once the program has started, and it imports tomllib only after reading.
    with machine.path(policy).open("w") as pipe:
        machine.write("/usr/lib/devhook/_internal/modules", "of another version")
        pipe.write("deny = []\n")

    assert "mlx5_0" in listing.stdout.read() and listing.wait() == 0


def test_date_in_a_policy_is_read_and_rejected(machine):
    machine.set_policy("enforce = 2026-01-02T03:04:05Z\n")

    assert "enforce: datetime.datetime(2026" in refusal(Bundle(machine, MELLANOX_VISIBLE_DEVICES="0").run())


def test_closed_stream_stays_closed(machine):
    done = machine.run("sh", "-c", f"exec {PROGRAM} prestart <&-")

    assert "standard input: Bad file descriptor" in done.stderr
