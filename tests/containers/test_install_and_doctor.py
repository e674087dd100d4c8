"""install, uninstall, doctor, snapshot and cdi --watch, on a simulated machine."""

import json
import time

import pytest

from devhook.samples import gpu_node
from tests.support.cases import FIFTH
from tests.support.driver import install_libraries, nvml_reports
from tests.support.machine import GUARD, PROGRAM
from tests.support.oci import shown
from tests.support.podman import HOOK_FILE
from tests.support.schemas import SCHEMAS, conforms
from tests.support.tools import REPO

ENGINES = ("podman", "crio", "enroot")
SHIPPED = (REPO / "oci-hooks.d/zz-devhook.json").read_text()
STOCK = "/etc/enroot/hooks.d/99-mellanox.sh"


@pytest.fixture
def machine(machine):
    machine.write(STOCK, "#!/bin/sh\n# A stand-in for the stock hook.\nexit 1\n", 0o755)
    return machine


def files(machine):
    """Every path that an install could touch, with its mode and content."""
    tops = [
        "/etc/devhook",
        "/etc/enroot",
        "/etc/crio",
        "/etc/containers",
        "/usr/share/containers",
        "/usr/local/libexec",
        "/srv/work",
    ]
    paths = [path for top in map(machine.path, tops) if top.exists() for path in (top, *top.rglob("*"))]
    return {path: (path.lstat().st_mode, path.is_file() and path.read_bytes()) for path in paths}


def doctor(machine, engine):
    done = machine.devhook("doctor", "--quiet", f"--engine={engine}")
    assert done.returncode == bool(done.stdout)
    return done.stdout


@pytest.mark.parametrize("prefix", [[], ["--prefix", "/srv/work/opt/devhook"]])
@pytest.mark.parametrize("engine", ENGINES)
def test_install_is_idempotent_and_uninstall_leaves_the_machine_as_it_was(machine, engine, prefix):
    if prefix:
        machine.run("mount", "-o", "remount,ro", "/usr", check=True)
    before = files(machine)
    assert doctor(machine, engine)

    planned = machine.json("install", engine, *prefix, "--dry-run")
    assert files(machine) == before and conforms(planned, SCHEMAS["install"])
    assert machine.json("install", engine, *prefix, check=True)["changes"] == planned["changes"] != []
    assert doctor(machine, engine) == ""
    installed = files(machine)
    assert machine.devhook("install", engine, *prefix).stdout == "nothing to change\n"
    assert files(machine) == installed

    machine.devhook("uninstall", engine, check=True)
    assert files(machine) == before
    assert machine.devhook("uninstall", engine).stdout == "nothing to change\n"


def test_engines_that_share_a_file_keep_it_until_the_last_goes(machine):
    before = files(machine)
    for engine in ENGINES:
        machine.devhook("install", engine, check=True)

    machine.devhook("uninstall", "podman", check=True)
    assert doctor(machine, "crio") == ""
    for engine in ENGINES[1:]:
        machine.devhook("uninstall", engine, check=True)
    assert files(machine) == before


def test_install_that_fails_part_way_changes_nothing(machine):
    machine.run("mount", "-t", "tmpfs", "-o", "ro", "none", "/usr/share/containers", check=True)
    before = files(machine)

    done = machine.devhook("install", "podman")

    assert done.returncode == 2 and "Read-only file system" in done.stderr
    assert files(machine) == before


def test_install_follows_the_directories_that_crio_is_told_to_read(machine):
    machine.write(
        "/etc/crio/crio.conf.d/site/.00-default",
        '[crio.runtime]\nhooks_dir = ["/etc/site/hooks", "/run/hooks"]\n',
    )

    machine.devhook("install", "crio", check=True)

    assert machine.path("/etc/site/hooks/zz-devhook.json").exists() and doctor(machine, "crio") == ""


def test_installed_enroot_hook_runs_and_the_stock_one_does_not(machine, enroot_on):
    enroot = enroot_on(machine)
    machine.path("/etc/enroot/hooks.d/99-devhook.sh").unlink()

    machine.devhook("install", "enroot", check=True)

    assert "mlx5_0" not in shown(enroot.start(**FIFTH, PYTHONUSERBASE="/nowhere", PYTHONPLATLIBDIR="nowhere"))


def test_doctor_reports_a_stock_hook_that_came_back(machine):
    machine.devhook("install", "enroot", check=True)
    machine.write(STOCK, "#!/bin/sh\n# A newer one.\n", 0o755)
    assert f"the stock hook {STOCK} is active" in doctor(machine, "enroot")

    machine.devhook("install", "enroot", check=True)
    assert doctor(machine, "enroot") == ""
    machine.devhook("uninstall", "enroot", check=True)
    assert "A newer one" in machine.path(STOCK).read_text()


@pytest.mark.parametrize(
    ("path", "content", "said"),
    [
        (
            "/etc/containers/containers.conf",
            '[engine]\nhooks_dir = ["/elsewhere"]',
            "reads hooks from /elsewhere",
        ),
        ("/usr/local/libexec/devhook/oci-hook", "#!/bin/sh\n", "oci-hook is not executable"),
        (HOOK_FILE, "{", "not valid JSON"),
        (HOOK_FILE, SHIPPED.replace("1.0.0", "1.0"), "version: '1.0' is not one of"),
        (HOOK_FILE, SHIPPED.replace("true", 'true, "commands": ["x"]'), "at every container's prestart"),
        ("/etc/devhook/policy.toml", "[rdma]\numads = 1", "unknown key rdma.umads; did you mean umad?"),
    ],
)
def test_doctor_finds_broken_wiring(machine, path, content, said):
    machine.devhook("install", "podman", check=True)
    machine.write(path, content)

    assert said in doctor(machine, "podman")


def test_node_that_uses_only_the_wrapper_or_cdi_can_skip_the_wiring(machine):
    assert doctor(machine, "podman") and not doctor(machine, "none")


def test_doctor_finds_a_guard_whose_program_is_gone(machine):
    machine.write(HOOK_FILE, SHIPPED)
    machine.path(PROGRAM).rename(machine.path("/usr/lib/devhook/moved"))

    assert (
        f"{PROGRAM} is missing" in machine.run("/usr/lib/devhook/moved", "doctor", "--engine=podman").stdout
    )


@pytest.mark.parametrize(
    ("line", "said"), [("", "does not run devhook"), ("exec /bin/false prestart", "cannot run /bin/false")]
)
def test_doctor_runs_what_the_guard_runs(machine, line, said):
    machine.write(HOOK_FILE, SHIPPED)
    machine.write(GUARD, f"#!/bin/sh\n{line}\n", 0o755)

    assert said in doctor(machine, "podman")


@pytest.mark.parametrize("closed", ["program", "policy"])
def test_enroot_is_not_wired_to_what_users_cannot_read(machine, closed):
    machine.set_policy("")
    program = "/srv/venv" if machine.build == "source" else "/usr/lib/devhook"
    machine.path(program if closed == "program" else "/etc/devhook/policy.toml").chmod(0o700)
    before = files(machine)

    done = machine.devhook("install", "enroot")

    assert done.returncode == 2 and "users cannot" in done.stderr and files(machine) == before


def test_doctor_warns_that_rootless_podman_cannot_read_the_policy(machine):
    machine.devhook("install", "podman", check=True)
    machine.write("/etc/devhook/policy.toml", "", 0o600)

    assert "try: chmod a+rX /etc/devhook" in machine.devhook("doctor", "--engine=podman", check=True).stdout


@pytest.mark.source_only
def test_uninstall_of_a_pip_install_leaves_the_package_that_replaced_it(machine):
    before, enroot_hook = files(machine), "/etc/enroot/hooks.d/99-devhook.sh"
    packaged = {HOOK_FILE: SHIPPED, enroot_hook: (REPO / "enroot/hooks.d/99-devhook.sh").read_text()}
    for engine in ENGINES:
        machine.devhook("install", engine, check=True)
    for path, text in packaged.items():
        machine.write(path, text, 0o755)

    for engine in ENGINES:
        machine.devhook("uninstall", engine, check=True)

    added = {path: text for path, (_, text) in files(machine).items() if text and path not in before}
    assert added == {machine.path(path): text.encode() for path, text in packaged.items()}


def test_drop_in_that_hides_a_later_hook_directory_is_found_and_mended(machine):
    install = ("install", "crio", "--prefix=/srv/work/opt")
    machine.devhook(*install, check=True)
    machine.write("/etc/crio/crio.conf.d/99-site.conf", '[crio.runtime]\nhooks_dir = ["/etc/site"]\n')
    assert "turns off the hooks in /etc/site" in doctor(machine, "crio")

    machine.devhook(*install, check=True)

    drop_in = machine.path("/etc/crio/crio.conf.d/zz-devhook.conf").read_text()
    assert 'hooks_dir = ["/etc/site", "/etc/containers/oci/hooks.d"]' in drop_in
    assert doctor(machine, "crio") == ""


def test_guard_stays_while_a_shared_hook_file_names_it(machine):
    for argv in (["podman", "--prefix=/srv/work/a"], ["crio", "--prefix=/srv/work/b"]):
        machine.devhook("install", *argv, check=True)

    machine.devhook("uninstall", "crio", check=True)

    assert doctor(machine, "podman") == ""


def test_edited_hook_file_is_saved_and_not_left_pointing_at_nothing(machine):
    machine.devhook("install", "podman", check=True)
    edited = machine.path(HOOK_FILE).read_text().replace("60", "120")
    machine.write(HOOK_FILE, edited)

    assert "wrote /etc/devhook/zz-devhook.json.saved" in machine.devhook("uninstall", "podman").stdout
    assert not machine.path(HOOK_FILE).exists()
    assert machine.path("/etc/devhook/zz-devhook.json.saved").read_text() == edited


def test_snapshot_of_a_live_host_replays_its_plans(simulate):
    host = gpu_node()
    host.mig(0, gi=2)
    machine = simulate(host)
    install_libraries(machine)
    nvml_reports(machine, host)
    machine.set_policy('deny = ["mlx5_0"]  # login-node-7\n')
    snapshot = machine.devhook("snapshot", check=True).stdout
    machine.write("/srv/work/snapshot.json", snapshot)

    for request in (
        "NVIDIA_VISIBLE_DEVICES=0:0,3",
        "MELLANOX_VISIBLE_DEVICES=all",
        "RDMA_VISIBLE_DEVICES=mlx5_1,7",
    ):
        argv = ["plan", request, "NVIDIA_DRIVER_CAPABILITIES=all"]
        assert machine.json(*argv) == machine.json(*argv, "--host=/srv/work/snapshot.json")
    assert not any(secret in snapshot for secret in ("5a3c9e1", "c0ffee", "b859", "login-node-7"))


def test_doctor_warns_of_a_gpu_in_mig_mode_with_no_instance(simulate):
    host = gpu_node()
    host.mig(0, gi=2)
    machine = simulate(host)
    install_libraries(machine)
    nvml_reports(machine, host, extra="mig-mode")
    machine.write("/srv/work/snapshot.json", machine.devhook("snapshot", check=True).stdout)

    for source in ("--engine=none", "--host=/srv/work/snapshot.json"):
        said = machine.devhook("doctor", source, check=True).stdout
        (warning,) = (line for line in said.splitlines() if "MIG mode with no instance" in line)
        assert host.nvml[-1]["bdf"] in warning


def test_watch_keeps_cdi_specs_fresh(machine):
    def names():
        return [device["name"] for device in json.loads(spec.read_text())["devices"]]

    spec = machine.path("/run/cdi/devhook.io-rdma.json")
    # In a network namespace of its own, so that the event sent below reaches nothing else.
    watcher = machine.spawn("unshare", "--net", PROGRAM, "cdi", "--output=/run/cdi", "--watch")
    try:
        assert "6 devices" in watcher.stdout.readline()
        machine.path("/dev/infiniband/umad4").unlink()
        event = b"remove@/x\0ACTION=remove\0DEVPATH=/x\0SUBSYSTEM=infiniband_mad\0SEQNUM=1\0"
        send = (
            "import socket, struct\n"
            f"event = {event!r}\n"
            "sender = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 15)\n"
            "sender.sendto(struct.pack('IHHII', 16 + len(event), 16, 1, 0, 0) + event, (0, 0))\n"
        )
        machine.run("nsenter", "--net", f"--target={watcher.pid}", machine.python, "-c", send, check=True)
        deadline = time.monotonic() + 10
        while "mlx5_4" in names():
            assert time.monotonic() < deadline
            time.sleep(0.05)
    finally:
        watcher.terminate()

    assert names() == ["mlx5_0", "mlx5_1", "mlx5_2", "mlx5_3", "mlx5_5", "all"]


def test_doctor_notices_a_guard_of_an_older_version(machine):
    machine.devhook("install", "podman", check=True)
    guard = machine.path("/usr/local/libexec/devhook/oci-hook")
    assert "another version" not in machine.devhook("doctor", "--engine=podman").stdout

    guard.write_text(guard.read_text().replace("|/dev/infiniband", ""))

    assert "is another version's" in machine.devhook("doctor", "--engine=podman", check=True).stdout


def test_install_turns_the_monitor_on_and_the_last_uninstall_turns_it_off(machine):
    unit = "/etc/systemd/system/devhook-monitor.service"
    wanted = machine.path("/etc/systemd/system/multi-user.target.wants/devhook-monitor.service")
    machine.path("/run/systemd/system").mkdir(parents=True)
    machine.path("/etc/systemd/system").mkdir(parents=True, exist_ok=True)
    machine.write("/usr/local/sbin/systemctl", '#!/bin/sh\n# A stand-in.\necho "$1" >>/tmp/calls\n', 0o755)
    assert "monitor: it is not running" in machine.devhook("doctor", "--engine=none").stdout

    for engine in ("enroot", "crio"):
        machine.devhook("install", engine, check=True)
    (command,) = (line[10:] for line in machine.path(unit).read_text().splitlines() if "ExecStart=" in line)
    machine.run("sh", "-c", f"{command} --once", check=True)
    assert (
        str(wanted.readlink()) == unit and "monitor" not in machine.devhook("doctor", "--engine=none").stdout
    )

    wanted.unlink()
    machine.devhook("install", check=True)
    assert not wanted.is_symlink()
    for engine in ("enroot", "crio"):
        assert machine.path(unit).exists()
        machine.devhook("uninstall", engine, check=True)
    assert not machine.path(unit).exists()
    assert machine.path("/tmp/calls").read_text().split()[1::2] == [
        "restart",
        "restart",
        "try-restart",
        "stop",
    ]


def test_unit_of_an_earlier_install_is_renewed_beside_a_packages(machine):
    unit = machine.path("/etc/systemd/system/devhook-monitor.service")
    unit.parent.mkdir(parents=True, exist_ok=True)
    machine.devhook("install", "enroot", check=True)
    written, ledger = unit.read_text(), machine.path("/etc/devhook/installed.json")
    for file in (unit, ledger):
        file.write_text(file.read_text().replace("ExecStart=", "ExecStart=/opt/old"))
    machine.write("/usr/lib/systemd/system/devhook-monitor.service", "")

    machine.devhook("install", check=True)

    assert unit.read_text() == written
