"""devhook-runtime, called by hand and by containerd."""

import json
import os
import time

import pytest

from tests.support.cases import FIFTH, FIFTH_ENTRIES, FIFTH_NODES, NEIGHBOURS, SET_UPS
from tests.support.machine import PROGRAM
from tests.support.oci import PROBE, RUNTIMES, Bundle, refusal, rows, shown, usable
from tests.support.tools import REPO, need_tool


@pytest.mark.parametrize(("runtime", "cgroup_version"), SET_UPS)
def test_plan_goes_into_the_spec_and_is_still_verified(simulate, runtime, cgroup_version):
    machine = simulate(cgroup_version=cgroup_version)
    bundle = Bundle(machine, runtime, **FIFTH).through_wrapper()
    # Another program's hook. It reads the state, as an older crun demands.
    bundle.hooks = {
        "prestart": [{"path": "/bin/sh", "args": ["sh", "-c", "read -r _; :", "/opt/devhook-notes"]}]
    }

    done = bundle.run(NEIGHBOURS)

    assert (usable(done), shown(done), rows(done, "other")) == (FIFTH_NODES, FIFTH_ENTRIES, [["denied"]] * 4)
    config = json.loads(machine.path(f"{bundle.directory}/config.json").read_text())
    assert {"allow": True, "type": "c", "major": 231, "minor": 196, "access": "rw"} in config["linux"][
        "resources"
    ]["devices"]
    assert "nodev mount" in refusal(bundle.bind("/dev/infiniband", "nodev").run())


def test_bundle_that_is_started_again_loses_its_earlier_grant(machine):
    bundle = Bundle(machine, **FIFTH).through_wrapper()
    argv, config = bundle.save(), machine.path(f"{bundle.directory}/config.json")
    assert usable(machine.run(*argv)) == FIFTH_NODES

    config.write_text(config.read_text().replace("0000:82:00.0", "1"))
    assert usable(machine.run(*argv)) == {"uverbs1", "umad1", "issm1", "rdma_cm"}
    config.write_text(config.read_text().replace("MELLANOX_VISIBLE_DEVICES", "UNRELATED"))
    assert usable(machine.run(*argv)) == set()


@pytest.mark.parametrize("flag", ["-r", "--resources"])
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_update_by_hand_keeps_the_devices(machine, runtime, flag):
    bundle = Bundle(machine, runtime, **FIFTH).through_wrapper()
    bundle.start()
    resources = {"devices": [{"allow": False, "access": "rwm"}], "cpu": {"shares": 512}}

    bundle.call("update", flag, machine.write("/srv/work/update.json", json.dumps(resources)), bundle.name)

    assert usable(bundle.exec()) == FIFTH_NODES


@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_update_from_standard_input_keeps_the_devices(machine, runtime):
    bundle = Bundle(machine, runtime, **FIFTH).through_wrapper()
    bundle.start()
    resources = {"devices": [{"allow": False, "access": "rwm"}], "cpu": {"shares": 512}}

    bundle.call("update", "--resources", "-", bundle.name, stdin=json.dumps(resources))

    assert usable(bundle.exec()) == FIFTH_NODES


def test_failed_update_is_no_refused_start(machine):
    bundle = Bundle(machine, **FIFTH).through_wrapper()
    bundle.start()

    done = machine.run(*bundle.runtime, "update", "--resources", "-", bundle.name, stdin="{")

    assert f"cannot update {bundle.name}: standard input: not valid JSON" in refusal(done)
    assert machine.json("why")["refusals"] == []
    assert 'devhook_refusals_total{uid="0"} 0' in machine.devhook("metrics").stdout
    assert usable(bundle.exec()) == FIFTH_NODES


def test_no_node_is_left_in_a_volume(machine):
    volume = machine.path("/srv/work/volume")
    volume.mkdir()
    bundle = Bundle(machine, **FIFTH).through_wrapper().bind("/dev/infiniband")
    bundle.mounts[-1]["source"] = "/srv/work/volume"

    assert "uverbs4 is missing in the container" in refusal(bundle.run())
    assert list(volume.iterdir()) == []


@pytest.mark.parametrize("runtime", ["runc", "crun"])
@pytest.mark.parametrize("route", ["hook", "wrapper"])
def test_no_node_is_left_in_a_volume_that_a_link_moves_into_dev(machine, route, runtime):
    volume = machine.path("/srv/work/volume")
    volume.mkdir()
    bundle = Bundle(machine, runtime, **FIFTH)
    machine.path(f"{bundle.rootfs}/ib").symlink_to("/dev/infiniband")
    if runtime == "crun":  # It mounts nothing through a dangling link.
        bundle.mounts.append({"destination": "/dev/infiniband", "type": "tmpfs", "source": "tmpfs"})
    bundle.mounts.append({"destination": "/ib", "source": "/srv/work/volume", "options": ["rbind"]})
    if route == "wrapper":
        bundle.through_wrapper()

    refusal(bundle.run())

    assert list(volume.iterdir()) == []
    assert "uverbs4 is missing in the container" in machine.devhook("why").stdout


@pytest.mark.parametrize("route", ["hook", "wrapper"])
def test_no_node_is_left_in_a_volume_that_a_link_moves_onto_dev(machine, route):
    machine.write("/srv/work/volume/kept", "")
    bundle = Bundle(machine, **FIFTH)
    machine.path(f"{bundle.rootfs}/data").symlink_to("/dev")
    bundle.mounts.append({"destination": "/data", "source": "/srv/work/volume", "options": ["rbind"]})
    if route == "wrapper":
        bundle.through_wrapper()

    assert usable(bundle.run(f"cat /dev/kept || exit; {PROBE}")) == FIFTH_NODES
    assert not machine.path("/srv/work/volume/infiniband").exists()


def test_tmpfs_of_its_own_at_the_nodes_directory_gets_them(machine):
    bundle = Bundle(machine, **FIFTH).through_wrapper()
    bundle.mounts.append({"destination": "/dev/infiniband", "type": "tmpfs", "source": "tmpfs"})

    assert usable(bundle.run()) == FIFTH_NODES


def test_container_that_asks_for_nothing_keeps_its_config_and_signals(machine):
    machine.set_policy("broken")
    bundle = Bundle(machine).through_wrapper()
    argv, config = (
        bundle.save("grep SigIgn /proc/self/status"),
        machine.path(f"{bundle.directory}/config.json"),
    )
    before = config.stat()

    assert machine.run(*argv).stdout == Bundle(machine).run("grep SigIgn /proc/self/status").stdout != ""
    assert config.stat().st_ino == before.st_ino and config.stat().st_mtime_ns == before.st_mtime_ns


@pytest.mark.parametrize(
    "argv", [["--version"], ["--root", "run", "kill", "create", ""], ["update", "--cpu-quota=1", "x"], []]
)
def test_other_calls_pass_through_unchanged(machine, argv):
    echo = machine.write("/srv/work/runc", '#!/bin/sh\nprintf "%s|" "$@"; cat; env | sort; exit 7\n', 0o755)
    direct = machine.run(echo, *argv, stdin="input", env={"KEPT": "1"})

    wrapped = machine.run(
        f"{PROGRAM}-runtime", f"--devhook-runtime={echo}", *argv, stdin="input", env={"KEPT": "1"}
    )

    assert (wrapped.returncode, wrapped.stdout) == (7, direct.stdout)


def test_void_container_starts_though_its_bundle_cannot_be_edited(machine):
    bundle = Bundle(machine, NVIDIA_VISIBLE_DEVICES="void").through_wrapper()
    argv, config = bundle.save(), f"{bundle.directory}/config.json"
    machine.run("mount", "--bind", "-o", "ro", config, config, check=True)

    assert usable(machine.run(*argv)) == set()


def test_containerd_starts_a_container_through_the_wrapper(machine):
    programs = f"{machine.repo}/{need_tool('containerd/usr/bin').relative_to(REPO)}"
    env = {"PATH": f"{programs}:/usr/sbin:/usr/bin"}
    machine.write(
        "/etc/containerd/config.toml",
        'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n',
    )
    daemon = machine.spawn(f"{programs}/containerd", "--log-level=fatal", env=env)
    rootfs, name = machine.image(), f"devhook-test-{os.urandom(4).hex()}"

    def run(value):
        options = [
            f"--runc-binary={PROGRAM}-runtime",
            f"--cgroup=/{name}",
            f"--env=MELLANOX_VISIBLE_DEVICES={value}",
        ]
        options += ["--mount=type=bind,src=/sys,dst=/sys,options=rbind:ro", "--rm", "--rootfs"]
        return machine.run("ctr", "run", *options, rootfs, name, "/bin/sh", "-c", PROBE, env=env)

    try:
        while not machine.path("/run/containerd/containerd.sock").exists():
            assert daemon.poll() is None
            time.sleep(0.05)
        done, refused = run("mlx5_4"), run("mlx5_9")
    finally:
        daemon.terminate()

    assert (usable(done), shown(done)) == (FIFTH_NODES, FIFTH_ENTRIES)
    assert "'mlx5_9': no such device" in refusal(refused)


@pytest.mark.parametrize(("value", "gets"), [("1", "uverbs1"), ("all", None)])
def test_adapter_that_leaves_before_the_hook_shifts_no_index_and_leaves_no_gap(machine, value, gets):
    bundle = Bundle(machine, MELLANOX_VISIBLE_DEVICES=value).through_wrapper()
    entries = (
        "infiniband/mlx5_0 infiniband_verbs/uverbs0 infiniband_mad/*[dm]0 ../bus/pci/devices/0000:03:00.0"
    )
    unplug = machine.write("/srv/work/unplug", f"#!/bin/sh\ncd /sys/class && /bin/rm {entries}\n", 0o755)
    bundle.hooks = {"prestart": [{"path": unplug}]}

    done = bundle.run()

    assert gets in usable(done) if gets else "(mlx5_0): it is arriving or leaving" in refusal(done)


@pytest.mark.parametrize("named_by", ["flag", "link"])
def test_call_that_is_only_passed_on_keeps_its_arguments_and_status(machine, named_by):
    runtime = machine.write(
        "/srv/work/runtime", '#!/bin/sh\nprintf "[%s]" "$@" "$container"\nexit 7\n', 0o755
    )
    machine.run("sh", "-c", f"mkdir -p /etc/devhook; ln -s {runtime} /etc/devhook/runtime", check=True)
    flag = [f"--devhook-runtime={runtime}"] * (named_by == "flag")

    for call in (
        ["state", "a b"],
        ["exec", "x", "run", "", "*"],
        ["exec", "x", "--devhook-runtime=/bin/false"],
    ):
        done = machine.run("/usr/lib/devhook/devhook-runtime", *flag, *call, env={"container": "kind"})

        assert (done.returncode, done.stdout) == (7, "".join(f"[{word}]" for word in (*call, "kind")))
