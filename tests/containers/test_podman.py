"""podman, through the shipped hooks.d file, through CDI and through the wrapper."""

import os
import struct

import pytest

from devhook.samples import VGPU_UUIDS, vgpu
from tests.support.cases import FIFTH_ENTRIES, FIFTH_NODES, NEIGHBOURS
from tests.support.machine import PROGRAM, USER
from tests.support.oci import PROBE, nodes, refusal, rows, shown, usable
from tests.support.podman import DETACHED, PAIRS

FIFTH = "--env=MELLANOX_VISIBLE_DEVICES=0000:82:00.0"
every_pair = pytest.mark.parametrize(("version", "runtime"), PAIRS)


@pytest.mark.parametrize(
    ("version", "runtime", "cgroup_version"),
    [*((*pair, None) for pair in PAIRS), ("podman", "runc", 2), ("current-podman", "current-runc", 2)],
)
def test_rootful_run_gets_the_whole_set_or_is_refused(simulate, podman_on, version, runtime, cgroup_version):
    machine = simulate(cgroup_version=cgroup_version)
    podman = podman_on(machine, version, runtime)

    done = podman.run(FIFTH, script=NEIGHBOURS)
    assert (usable(done), shown(done)) == (FIFTH_NODES, FIFTH_ENTRIES)
    assert rows(done, "other") == [["denied"]] * 4

    machine.path("/dev/infiniband/umad4").unlink()
    assert "umad4 is missing, though the kernel lists it as 231:4" in refusal(podman.run(FIFTH))
    assert "umad4 is missing" in machine.devhook("why").stdout


@every_pair
def test_rootless_run_works_with_the_same_configuration(machine, podman_on, version, runtime):
    podman = podman_on(machine, version, runtime, rootless=True)
    assert usable(podman.run(FIFTH)) == {"uverbs4", "rdma_cm"}

    for name in ("umad4", "issm4"):
        machine.path(f"/dev/infiniband/{name}").chmod(0o666)
    done = podman.run(FIFTH, "--user=1000")
    assert (usable(done), shown(done)) == (FIFTH_NODES, FIFTH_ENTRIES)
    assert usable(podman.run(FIFTH, "--userns=keep-id")) == FIFTH_NODES

    machine.path("/dev/infiniband/umad4").unlink()
    assert "umad4 is missing" in refusal(podman.run(FIFTH))
    assert "umad4 is missing" in machine.devhook("why", user=USER).stdout


def only_for_the_users_group(machine, *names):
    machine.extra_group = 777
    for node in (machine.path(f"/dev/infiniband/{name}") for name in names):
        os.chown(node, 0, machine.extra_group)
        node.chmod(0o660)


@every_pair
def test_rootless_user_keeps_a_group_only_where_the_runtime_does(machine, podman_on, version, runtime):
    podman = podman_on(machine, version, runtime, rootless=True)
    only_for_the_users_group(machine, "umad4", "issm4")
    assert usable(podman.run(FIFTH)) == {"uverbs4", "rdma_cm"}

    only_for_the_users_group(machine, "uverbs4")
    assert "uverbs4 is closed to" in refusal(podman.run(FIFTH))
    kept = podman.run(FIFTH, "--group-add=keep-groups")

    if "crun" in runtime:
        assert usable(kept) == FIFTH_NODES
    else:
        assert "uverbs4 is closed to" in refusal(kept)


def test_rootless_user_is_let_in_by_an_acl(machine, podman_on):
    podman = podman_on(machine, rootless=True)
    # As setfacl writes it: the owner, one user, the group, the mask and others.
    entries = [(1, 6, -1), (2, 6, USER), (4, 0, -1), (16, 6, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(machine.path("/dev/infiniband/uverbs4"), "system.posix_acl_access", acl)

    assert usable(podman.run(FIFTH, "--cap-drop=dac_override")) == {"uverbs4", "rdma_cm"}
    assert "uverbs4 is closed to" in refusal(podman.run(FIFTH, "--user=1000"))


@pytest.mark.parametrize("prefix", [[], ["--prefix=/srv/work/opt"]])
def test_install_makes_podman_call_the_hook(machine, podman_on, prefix):
    podman = podman_on(machine, wired=False)

    machine.devhook("install", "podman", *prefix, check=True)
    assert usable(podman.run(FIFTH)) == FIFTH_NODES
    machine.devhook("uninstall", "podman", check=True)
    assert usable(podman.run(FIFTH)) == set()


@every_pair
def test_cdi_device_starts_and_a_stale_spec_refuses(machine, podman_on, version, runtime):
    podman = podman_on(machine, version, runtime, wired=False)
    machine.devhook("cdi", "--output", "/var/run/cdi", check=True)

    assert usable(podman.run("--device=devhook.io/rdma=mlx5_4")) == FIFTH_NODES
    assert len(usable(podman.run("--device=devhook.io/rdma=all"))) == 19

    machine.write("/sys/class/infiniband_verbs/uverbs4/ibdev", "mlx5_5\n")
    machine.write("/sys/class/infiniband_verbs/uverbs5/ibdev", "mlx5_4\n")
    assert "uverbs5 is missing in the container" in refusal(podman.run("--device=devhook.io/rdma=mlx5_4"))


@pytest.mark.parametrize(
    ("policy", "device", "node"),
    [('deny = ["mlx5_4"]', "all", "uverbs4"), ('rdma.issm = "never"', "mlx5_4", "issm4")],
)
def test_cdi_spec_that_is_older_than_the_policy_refuses(machine, podman_on, policy, device, node):
    podman = podman_on(machine, wired=False)
    machine.devhook("cdi", "--output", "/var/run/cdi", check=True)
    machine.set_policy(policy)

    assert f"does not hand out /dev/infiniband/{node}" in refusal(
        podman.run(f"--device=devhook.io/rdma={device}")
    )
    machine.devhook("cdi", "--output", "/var/run/cdi", check=True)
    given = usable(podman.run(f"--device=devhook.io/rdma={device}"))
    assert "rdma_cm" in given and node not in given


def wrapped(podman):
    podman.machine.path("/etc/devhook").mkdir(exist_ok=True)
    podman.machine.path("/etc/devhook/runtime").symlink_to(podman.runtime)
    podman.runtime = f"{PROGRAM}-runtime"
    return podman


@every_pair
def test_wrapper_keeps_devices_across_update(machine, podman_on, version, runtime):
    podman = wrapped(podman_on(machine, version, runtime, wired=False))
    assert podman.run(FIFTH, *DETACHED, script="sleep 100").returncode == 0

    podman("update", "--cpu-shares=512", "job", check=True)

    done = podman("exec", "job", "sh", "-c", NEIGHBOURS)
    assert usable(done) == FIFTH_NODES
    assert rows(done, "other") == [["denied"]] * 4
    assert "no such device" in refusal(podman.run("--env=MELLANOX_VISIBLE_DEVICES=9"))


@pytest.mark.parametrize("route", [FIFTH, "--device=devhook.io/rdma=mlx5_4"])
def test_update_without_the_wrapper_drops_the_rules(machine, podman_on, route):
    """The fault that the wrapper and `install` mend, without which their tests prove nothing."""
    podman = podman_on(machine, "current-podman", "current-crun")
    machine.devhook("cdi", "--output", "/var/run/cdi", check=True)
    assert podman.run(route, *DETACHED, script="sleep 100").returncode == 0

    podman("update", "--cpu-shares=512", "job", check=True)

    assert set(nodes(podman("exec", "job", "sh", "-c", PROBE)).values()) == {"denied"}


def test_cdi_gives_an_mdev_by_its_uuid(simulate, podman_on):
    machine = simulate(vgpu())
    podman = podman_on(machine, "current-podman", "current-crun", wired=False)
    machine.devhook("cdi", "--output", "/var/run/cdi", check=True)

    assert usable(podman.run(f"--device=devhook.io/vfio={VGPU_UUIDS[0]}")) == {"vfio/70", "vfio/vfio"}
    assert usable(podman.run("--device=devhook.io/vfio=all")) == {"vfio/70", "vfio/71", "vfio/vfio"}


@every_pair
def test_wrapper_serves_rootless_podman(machine, podman_on, version, runtime):
    podman = wrapped(podman_on(machine, version, runtime, rootless=True, wired=False))

    assert usable(podman.run(FIFTH)) == {"uverbs4", "rdma_cm"}
