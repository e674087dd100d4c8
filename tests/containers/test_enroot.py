"""The enroot hook, as an unprivileged user in real user and mount namespaces."""

import socket

import pytest

from devhook.samples import aws_p4d, gpu_node, six_adapters
from tests.support.cases import FIFTH, FIFTH_ENTRIES, QUIET_POLICY
from tests.support.enroot import Enroot
from tests.support.machine import USER
from tests.support.oci import PROBE, nodes, refusal, shown, usable

every_mode = pytest.mark.parametrize(
    "mode",
    [
        {},
        {"ENROOT_RESTRICT_DEV": "y"},
        {"remap_root": True},
        {"ENROOT_RESTRICT_DEV": "y", "remap_root": True},
    ],
    ids=["whole-dev", "restricted", "whole-dev-root", "restricted-root"],
)


def adapters(done):
    return {name for name in shown(done) if not name.startswith(("uverbs", "umad", "issm"))}


@every_mode
def test_none_shows_no_adapter_anywhere(machine, enroot_on, mode):
    done = enroot_on(machine).start(MELLANOX_VISIBLE_DEVICES="none", **mode)

    assert (usable(done), shown(done)) == (set(), set())


@every_mode
def test_bdf_shows_only_its_adapter(machine, enroot_on, mode):
    machine.path("/dev/infiniband/umad4").chmod(0o666)
    done = enroot_on(machine).start(**FIFTH, **mode)

    assert usable(done) == {"uverbs4", "umad4", "rdma_cm"}
    assert shown(done) == FIFTH_ENTRIES


@every_mode
def test_absent_node_refuses_and_the_host_is_untouched(machine, enroot_on, mode):
    enroot = enroot_on(machine)
    machine.path("/dev/infiniband/uverbs4").unlink()
    before = machine.state()

    assert "uverbs4 is missing" in refusal(enroot.start(**FIFTH, **mode))
    for asker in (USER, None):
        assert "uverbs4 is missing" in machine.devhook("why", "job", user=asker).stdout
    assert machine.state() == before


@pytest.mark.parametrize(
    ("caller", "image", "expected"),
    [
        (None, ["1", "2"], {"mlx5_2"}),
        ("3", ["1"], {"mlx5_3"}),
        ("", ["1"], {f"mlx5_{n}" for n in range(6)}),
        ("void", ["none"], {f"mlx5_{n}" for n in range(6)}),
    ],
)
def test_caller_wins_then_the_images_last_line(machine, enroot_on, caller, image, expected):
    lines = [f"MELLANOX_VISIBLE_DEVICES={value}" for value in image]

    assert adapters(enroot_on(machine).start(image_env=lines, MELLANOX_VISIBLE_DEVICES=caller)) == expected


def test_hook_needs_no_path_and_ignores_the_jobs_python(machine, enroot_on):
    enroot = enroot_on(machine)
    machine.write("/srv/work/job/os.py", "raise SystemExit('the job chose our code')")
    machine.path("/etc/enroot/hooks.d/99-devhook.sh").rename(machine.path("/etc/enroot/hook"))
    job = "-u PATH PYTHONHOME=/srv/work/job PYTHONPATH=/srv/work/job PYTHONINSPECT=1"
    enroot.add_hook("99-as-pyxis.sh", f"#!/bin/sh\nexec /usr/bin/env {job} /etc/enroot/hook\n")

    assert adapters(enroot.start(**FIFTH)) == {"mlx5_4"}


def test_persistent_root_is_left_as_it_was(machine, enroot_on):
    enroot = enroot_on(machine)
    enroot.start("true")
    before = machine.run("find", enroot.rootfs).stdout

    for index in "01":
        done = enroot.start(MELLANOX_VISIBLE_DEVICES=index, ENROOT_RESTRICT_DEV="y")
        assert usable(done) == {f"uverbs{index}", "rdma_cm"}
    assert sorted(machine.run("find", enroot.rootfs).stdout.split()) == sorted(before.split())


def test_other_families_stay(simulate, enroot_on):
    host = six_adapters()
    host.rdma_device(host.function("0000:10:1b.0", "1d0f:efa0", "0x020000", "efa"), "efa_0", management=())
    enroot = enroot_on(simulate(host))

    done = enroot.start(MELLANOX_VISIBLE_DEVICES="none")
    assert (usable(done), adapters(done)) == ({"uverbs6", "rdma_cm"}, {"efa_0"})
    # With a /dev of its own the container cannot use it, so it must not show.
    assert adapters(enroot.start(MELLANOX_VISIBLE_DEVICES="none", ENROOT_RESTRICT_DEV="y")) == set()


def test_device_from_an_earlier_hook_stays(machine, enroot_on):
    enroot = enroot_on(machine)
    node = '"$ENROOT_ROOTFS/dev/infiniband/uverbs0"'
    grant = (
        f'mkdir "$ENROOT_ROOTFS/dev/infiniband"; : >{node}; mount -n --bind /dev/infiniband/uverbs0 {node}'
    )
    enroot.add_hook("50-site.sh", f"#!/bin/sh\n{grant}\n")

    assert adapters(enroot.start(**FIFTH, ENROOT_RESTRICT_DEV="y", remap_root=True)) == {"mlx5_0", "mlx5_4"}


def test_shared_mounts_keep_the_hosts_view(machine, enroot_on):
    enroot = enroot_on(machine)
    for path in ("/dev", "/sys"):
        machine.run("mount", "--make-rshared", path, check=True)
    before = machine.state()

    job = enroot.spawn(**FIFTH)
    assert machine.state() == before
    job.communicate()
    assert machine.state() == before


def test_active_stock_hook_is_reported_to_the_journal_too(machine, enroot_on):
    machine.set_policy(QUIET_POLICY)
    enroot = enroot_on(machine)
    enroot.add_hook("99-mellanox.sh", "#!/bin/sh\n")
    machine.path("/run/systemd/journal").mkdir(parents=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as stand_in_journal:
        stand_in_journal.bind(str(machine.path("/run/systemd/journal/socket")))
        machine.path("/run/systemd/journal/socket").chmod(0o666)
        stand_in_journal.settimeout(5)

        said = enroot.start(**FIFTH).stderr
        logged = stand_in_journal.recv(65536)

    assert "99-mellanox.sh: it is still active" in said and "try: devhook install enroot" in said
    assert b"99-mellanox.sh: it is still active" in logged and b"PRIORITY\n\x01\0\0\0\0\0\0\x004\n" in logged


def test_stock_hook_selects_the_same_adapters(simulate, enroot_on):
    host = six_adapters()
    host.mellanox("0000:90:00.0", driver="mlx4_core")
    enroot = enroot_on(simulate(host))
    if enroot.kind != "real":
        pytest.skip("the stock hook comes only with the real enroot")
    values = ("all", "0", "6,1", "2 3", ",4,,3,", "05")
    ours = [set(nodes(enroot.start(MELLANOX_VISIBLE_DEVICES=v, ENROOT_RESTRICT_DEV="y"))) for v in values]

    enroot.add_hook("99-devhook.sh", (enroot.stock / "hooks.d/99-mellanox.sh").read_text())

    assert ours == [
        set(nodes(enroot.start(MELLANOX_VISIBLE_DEVICES=v, ENROOT_RESTRICT_DEV="y"))) for v in values
    ]


def test_nvidias_hook_owns_the_gpus_where_it_is_installed(simulate, enroot_on):
    enroot = enroot_on(simulate(gpu_node()))
    request = {"NVIDIA_VISIBLE_DEVICES": "1", "ENROOT_RESTRICT_DEV": "y"}
    assert usable(enroot.start(**request)) == {"nvidia1", "nvidiactl"}

    enroot.add_hook("98-nvidia.sh", "#!/bin/sh\n")

    assert "/dev/nvidia1 is missing in the container" in refusal(enroot.start(**request))
    assert enroot.start(PROBE, NVIDIA_VISIBLE_DEVICES="1").returncode == 0


def test_job_that_asks_for_nothing_starts_where_sh_is_bash_and_inherits_errexit(machine, enroot_on):
    enroot = enroot_on(machine)
    machine.run("ln", "-sf", "bash", "/bin/sh", check=True)

    done = enroot.start("echo up", SHELLOPTS="braceexpand:errexit")

    assert (done.returncode, done.stdout) == (0, "up\n")


def test_job_with_its_own_network_has_no_adapter_in_exclusive_mode(machine, enroot_on):
    enroot = enroot_on(machine)
    machine.write("/sys/module/ib_core/parameters/netns_mode", "N\n")

    assert "uverbs4" in usable(enroot.start(**FIFTH))
    assert "in another network namespace" in refusal(enroot.start(**FIFTH, ENROOT_UNSHARE_NET="y"))


def test_other_vendors_adapter_is_hidden_only_if_the_user_cannot_open_it(simulate, enroot_on):
    host = aws_p4d()
    host.nodes["/dev/infiniband/uverbs0"]["mode"] = 0o600

    done = enroot_on(simulate(host)).start(MELLANOX_VISIBLE_DEVICES="none")

    assert {name for name in shown(done) if name.startswith("efa")} == {"efa_1", "efa_2", "efa_3"}


@pytest.mark.parametrize("kind", ["directory", "tmpfs", "half-filled"])
def test_dev_that_is_some_other_directory_of_the_host_gains_nothing(machine, enroot_on, kind):
    enroot, other = enroot_on(machine), "/srv/work/other dev"
    machine.path(other).mkdir()
    if kind == "tmpfs":
        machine.run("mount", "-t", "tmpfs", "tmpfs", other, check=True)
    machine.write(f"{other}/kept", "")
    machine.write(f"{other}/null", "")
    machine.run("mount", "--bind", "/dev/null", f"{other}/null", check=True)
    if kind == "half-filled":
        machine.path(f"{other}/infiniband").mkdir()
    machine.run("find", other, "-type", "d", "-exec", "chown", USER, "{}", "+", check=True)
    enroot.add_hook("50-site.sh", f'#!/bin/sh\nmount -n --rbind "{other}" "$ENROOT_ROOTFS/dev"\n')
    before = machine.run("find", other).stdout

    done = enroot.start(f"cat /dev/kept || exit; {PROBE}", remap_root=True, **FIFTH)

    assert usable(done) == {"uverbs4", "rdma_cm"}
    assert machine.run("find", other).stdout == before


@pytest.mark.parametrize("node", ["nvidia2", "nvidiactl"])
def test_all_is_verified_whole_after_the_stock_gpu_hook(simulate, node):
    enroot = Enroot(machine := simulate(gpu_node()))
    enroot.add_hook("98-nvidia.sh", "#!/bin/sh\n# A stand-in, since the host's whole /dev has the nodes.\n")
    assert nodes(enroot.start(NVIDIA_VISIBLE_DEVICES="all"))[node] == "opens"

    machine.path(f"/dev/{node}").unlink()

    assert f"{node} is missing" in refusal(enroot.start(NVIDIA_VISIBLE_DEVICES="all"))
