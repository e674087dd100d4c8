"""The last release's own deb, wired in as its manual says, and then upgraded to this one."""

from contextlib import ExitStack

import pytest

from devhook import __version__
from devhook.install import runtime_scripts
from tests.containers.test_containerd import CONFIG, Containerd
from tests.containers.test_permissions import PASSWORD, WITH_PASSWORD, readable_copies
from tests.containers.test_podman_install import CURRENT, FIFTH, WARNING, WARNS, after_update
from tests.slurm.cluster import Cluster
from tests.slurm.conftest import GPUS
from tests.support.cases import FIFTH_NODES, NEIGHBOURS
from tests.support.machine import PROGRAM
from tests.support.oci import usable
from tests.support.tools import REPO, TOOLS

DPKG = ("dpkg", "--force-depends", "--log=/dev/null")


def install(machine, deb, env=None):
    machine.path("/var/lib/dpkg").mkdir(exist_ok=True)
    return machine.run(*DPKG, "--install", f"{machine.repo}/{deb.relative_to(REPO)}", env=env, check=True)


@pytest.fixture
def debs(built):
    old = next(TOOLS.glob("release/*.deb"), None) or pytest.skip("needs the last release's commit")
    return old, built("devhook_*.deb")


def test_podman_container_is_served_survives_an_update_and_shows_its_warning(simulate, podman_on, debs):
    machine = simulate(cgroup_version=1)
    podman = podman_on(machine, *CURRENT, wired=False)
    env = podman.configure()
    install(machine, debs[0], env)
    machine.devhook("install", "podman", env=env, check=True)
    older = machine.devhook("--version").stdout
    assert podman.run(FIFTH, "--detach", "--name=older", "--health-cmd=true", script="sleep 100").stdout

    install(machine, debs[1], env)

    assert older != machine.devhook("--version").stdout == f"devhook {__version__}\n"
    assert usable(after_update(podman, FIFTH)) == FIFTH_NODES
    assert [podman.run(*WARNS, script="true").stderr.count(WARNING) for _ in range(8)] == [1] * 8
    podman("update", "--cpu-shares=256", "older", check=True)
    assert usable(podman("exec", "older", "sh", "-c", NEIGHBOURS)) == FIFTH_NODES
    assert "warning" not in machine.devhook("doctor", "--engine=podman", env=env, check=True).stdout

    machine.run(*DPKG, "--remove", "devhook", env=env, check=True)
    assert podman.run(script="echo ran").stdout == "ran\n"
    assert machine.run("grep", "-rl", "devhook", "/srv/work/podman-etc", "/usr/local/libexec").stdout == ""


def test_ledger_is_closed_and_what_install_wrote_is_renewed(simulate, debs, monkeypatch):
    machine = simulate()
    containerd = Containerd(machine)
    machine.write(CONFIG, WITH_PASSWORD, 0o640)
    machine.write("/srv/work/enroot/hooks.d/99-mellanox.sh", "#!/bin/sh\n", 0o755)
    install(machine, debs[0])
    containerd.devhook("install", "containerd", "--prefix=/srv/work/opt", check=True)
    machine.devhook("install", "enroot", env={"ENROOT_SYSCONF_PATH": "/srv/work/enroot"}, check=True)
    assert readable_copies(machine) == "/etc/devhook/installed.json\n"
    written = [
        machine.path(path)
        for path in (
            "/srv/work/opt/libexec/devhook/containerd-runc",
            "/srv/work/enroot/hooks.d/99-devhook.sh",
        )
    ]
    for path in written:
        path.write_text(f"{path.read_text()}# As an older devhook wrote it.\n")
    monkeypatch.setattr(runtime_scripts, "wrapper_command", lambda: [f"{PROGRAM}-runtime"])
    script = runtime_scripts.RuntimeScripts("containerd").calling_wrapper("runc").text

    install(machine, debs[1], containerd.env)

    assert readable_copies(machine) == ""
    assert [path.read_text() for path in written] == [
        script,
        (REPO / "enroot/hooks.d/99-devhook.sh").read_text(),
    ]
    assert not machine.path("/usr/local/libexec/devhook/containerd-runc").exists()
    machine.run(*DPKG, "--remove", "devhook", env=containerd.env, check=True)
    assert PASSWORD in machine.path(CONFIG).read_text() == WITH_PASSWORD


def test_job_under_slurm_has_its_warning_in_its_output(debs):
    with ExitStack() as cleanup:
        cluster = Cluster(cleanup, GPUS)
        cluster.reset()

        def output():
            job = cluster.sbatch(
                step=cluster.pyxis.srun(), MELLANOX_VISIBLE_DEVICES="0", NCCL_IB_HCA="mlx5_1"
            )
            return cluster.finish(job)[1]

        for deb, count in zip(debs, (0, 1), strict=True):
            for node in cluster.nodes:
                install(node, deb)
            said = output()
            assert "uverbs0 opens" in said and said.count("NCCL_IB_HCA: it names mlx5_1") == count
