"""What `devhook install podman` adds to the hook: devices that survive an update, and warnings that show."""

import pytest

from tests.support.cases import FIFTH_NODES, NEIGHBOURS, QUIET_POLICY
from tests.support.machine import PROGRAM, USER
from tests.support.oci import Bundle, refusal, rows, usable
from tests.support.podman import DETACHED, PAIRS

FIFTH = "--env=MELLANOX_VISIBLE_DEVICES=0000:82:00.0"
WARNS = (FIFTH, "--env=NCCL_IB_HCA=mlx5_0")
WARNING = "devhook: warning: NCCL_IB_HCA"
SCRIPT = "/usr/local/libexec/devhook/podman-crun"
CURRENT = ("current-podman", "current-crun")


def after_update(podman, *options):
    assert podman.run(*options, *DETACHED, script="sleep 100").returncode == 0
    podman("update", "--cpu-shares=512", "job", check=True)
    shares = podman.machine.path(f"/sys/fs/cgroup/cpu/{podman.cgroup}").glob("libpod-*/cpu.shares")
    assert "512\n" in [file.read_text() for file in shares]
    return podman("exec", "job", "sh", "-c", NEIGHBOURS)


@pytest.mark.parametrize(
    ("version", "runtime", "route"),
    [*((*pair, FIFTH) for pair in PAIRS), (*CURRENT, "--device=devhook.io/rdma=mlx5_4")],
)
def test_devices_survive_an_update(simulate, podman_on, version, runtime, route):
    machine = simulate(cgroup_version=1)
    podman = podman_on(machine, version, runtime, wired=False).install()
    machine.devhook("cdi", "--output", "/var/run/cdi", check=True)

    done = after_update(podman, route)

    assert usable(done) == FIFTH_NODES and rows(done, "other") == [["denied"]] * 4


def test_runtime_that_is_named_by_its_path_is_served_too(simulate, podman_on):
    podman = podman_on(simulate(cgroup_version=1), *CURRENT, wired=False).install(by_path=True)

    assert usable(after_update(podman, FIFTH)) == FIFTH_NODES


@pytest.mark.parametrize("rootless", [False, True], ids=["rootful", "rootless"])
@pytest.mark.parametrize(("version", "runtime"), PAIRS)
def test_warning_shows_once_in_every_foreground_run(machine, podman_on, version, runtime, rootless):
    machine.set_policy(QUIET_POLICY)
    podman = podman_on(machine, version, runtime, rootless, wired=False).install()

    # Written by the hook itself, it is missed about every other time.
    for options in ([], [], [], ["--name=job"], ["--tty"]):
        done = podman.run(*WARNS, *options, script="echo out")
        assert (done.stdout.strip(), done.stderr.count(WARNING)) == ("out", 1), done.stderr

    assert podman("logs", "job").stderr.count(WARNING) == 1
    assert podman("start", "--attach", "job").stderr.count(WARNING) == 1


def test_wrapper_shows_the_warning_too(machine, podman_on):
    podman = podman_on(machine, wired=False)
    podman.runtime = f"{PROGRAM}-runtime"

    assert [podman.run(*WARNS, script="true").stderr.count(WARNING) for _ in range(5)] == [1] * 5


def test_only_calls_that_devhook_has_a_part_in_wait_for_it(simulate, podman_on):
    machine = simulate(cgroup_version=1)
    machine.set_policy(QUIET_POLICY)
    podman = podman_on(machine, *CURRENT, wired=False).install()
    script = machine.path(SCRIPT)
    script.write_text(script.read_text().replace("    exec ", '    echo "$*" >>/tmp/slow; exec '))

    after_update(podman)
    assert usable(podman.run(FIFTH, "--rm")) == FIFTH_NODES
    assert not machine.path("/tmp/slow").exists()
    podman.run(*WARNS)
    assert machine.path("/tmp/slow").read_text().split().count("start") == 1


def test_containers_outlast_devhook_and_their_notes_do_not_pile_up(machine, podman_on):
    podman = podman_on(machine, runtime="crun", wired=False).install()
    for _ in range(3):
        podman.run(*WARNS, "--rm")
    assert podman.run(FIFTH, *DETACHED, script="sleep 100").returncode == 0
    assert len(list(machine.path("/run/devhook/notes").iterdir())) == 1

    machine.devhook("uninstall", "podman", check=True)

    assert usable(podman("exec", "job", "sh", "-c", NEIGHBOURS)) == FIFTH_NODES
    podman("stop", "job", check=True)


def test_runtime_that_comes_or_goes_later_stops_no_container_and_doctor_tells(machine, podman_on):
    podman = podman_on(machine, wired=False)
    podman.runtime = None
    crun, kept = machine.path("/usr/bin/crun"), machine.path("/usr/bin/kept")
    crun.rename(kept)
    machine.devhook("install", "podman", check=True)
    assert usable(podman.run(FIFTH, "--rm")) == FIFTH_NODES
    assert "directly" not in machine.devhook("doctor", "--engine=podman").stdout

    kept.rename(crun)
    assert "it calls crun directly" in machine.devhook("doctor", "--engine=podman").stdout
    machine.devhook("install", check=True)
    assert "directly" not in machine.devhook("doctor", "--engine=podman").stdout

    crun.unlink()
    assert usable(podman.run(FIFTH, "--rm")) == FIFTH_NODES


def test_rootless_users_records_outlast_the_session(machine, podman_on):
    podman = podman_on(machine, rootless=True, wired=False).install()
    assert podman.run("--env=MELLANOX_VISIBLE_DEVICES=9").returncode

    machine.run("rm", "-rf", f"/run/user/{USER}/devhook", f"/tmp/devhook-{USER}", check=True)

    assert "no such device" in machine.devhook("why").stdout
    assert machine.path("/etc/tmpfiles.d/devhook.conf").read_text() == "d /run/devhook-users 1777 root root\n"


def test_restore_that_would_lose_its_devices_is_refused(machine):
    """With echo for the runtime, called as conmon calls it."""
    machine.write("/etc/containers/containers.conf", '[engine.runtimes]\ncrun = ["/bin/echo"]\n')
    machine.devhook("install", "podman", check=True)

    def restore(**request):
        bundle = Bundle(machine, **request)
        bundle.save()
        return machine.run(SCRIPT, "restore", "--detach", "--bundle", bundle.directory, bundle.name)

    assert restore().stdout.startswith("restore --detach")
    assert "in a restore from a checkpoint" in refusal(restore(MELLANOX_VISIBLE_DEVICES="4"))


def test_container_that_ran_before_the_install_keeps_its_devices(simulate, podman_on):
    podman = podman_on(simulate(cgroup_version=1), *CURRENT, wired=False)
    env = podman.configure()
    podman.machine.devhook("install", "podman", env=env, check=True)
    podman.machine.run("find", "/srv/work/podman-etc", "-name", "*-runtimes.conf", "-delete", check=True)
    assert podman.run(FIFTH, *DETACHED, script="sleep 100").returncode == 0

    podman.machine.devhook("install", "podman", env=env, check=True)

    podman("update", "--cpu-shares=512", "job", check=True)
    assert usable(podman("exec", "job", "sh", "-c", NEIGHBOURS)) == FIFTH_NODES


def test_runtime_with_a_name_from_us_keeps_it_and_a_later_choice_is_noticed(machine, podman_on):
    podman = podman_on(machine, wired=False)
    machine.run("install", "-D", podman.runtime, "/srv/work/site/runc-site", check=True)
    podman.runtime = "/srv/work/site/runc-site"
    assert podman.install(by_path=True).run(FIFTH, *DETACHED, script="sleep 100").returncode == 0
    later = machine.write("/etc/containers/containers.conf.d/50-site.conf", '[engine]\nruntime = "crun"\n')
    assert "overrides the choice of a runtime" in machine.devhook("doctor", "--engine=podman").stdout
    machine.path(later).unlink()

    machine.devhook("uninstall", "podman", check=True)

    assert usable(podman("exec", "job", "sh", "-c", NEIGHBOURS)) == FIFTH_NODES


def test_runtime_that_was_asked_for_by_name_is_never_replaced_by_another(machine):
    sandbox = machine.write("/srv/work/sandbox", "#!/bin/sh\n", 0o755)
    machine.write("/etc/containers/containers.conf", f'[engine.runtimes]\nsandbox = ["{sandbox}"]\n')
    machine.devhook("install", "podman", check=True)
    assert machine.run(SCRIPT.replace("crun", "sandbox"), "--version").returncode == 0

    machine.path(sandbox).unlink()

    assert machine.run(SCRIPT.replace("crun", "sandbox"), "--version").returncode == 127


def test_prefix_that_users_cannot_enter_is_refused(machine):
    machine.path("/srv/work/closed").mkdir(0o700)

    done = machine.devhook("install", "podman", "--prefix=/srv/work/closed/opt")

    assert done.returncode == 2 and "users cannot enter /srv/work/closed" in done.stderr
