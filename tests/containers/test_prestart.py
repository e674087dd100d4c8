"""The OCI hook in real containers, on simulated RDMA hosts."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from devhook.samples import dual_port, six_adapters
from tests.support.cases import FIFTH, FIFTH_ENTRIES, FIFTH_NODES, NEIGHBOURS, SET_UPS
from tests.support.machine import GUARD, USER, mount_sources
from tests.support.oci import PROBE, RUNTIMES, Bundle, nodes, refusal, rows, shown, usable
from tests.support.tools import need


@pytest.mark.parametrize(("runtime", "cgroup_version"), SET_UPS)
def test_container_gets_its_adapter_and_no_other(simulate, runtime, cgroup_version):
    done = Bundle(simulate(cgroup_version=cgroup_version), runtime, **FIFTH).run(NEIGHBOURS)

    assert usable(done) == FIFTH_NODES
    assert rows(done, "other") == [["denied"]] * 4
    assert shown(done) == FIFTH_ENTRIES


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_missing_umad_refuses_and_says_why(machine, runtime):
    machine.path("/dev/infiniband/umad4").unlink()
    bundle = Bundle(machine, runtime, MELLANOX_VISIBLE_DEVICES="3,4")

    for said in (refusal(bundle.run()), machine.devhook("why", bundle.name).stdout):
        assert "it would get 1 of the 2 RDMA devices in MELLANOX_VISIBLE_DEVICES=3,4" in said
        assert "/dev/infiniband/umad4 is missing, though the kernel lists it as 231:4" in said
        assert "try: udevadm trigger" in said


@pytest.mark.parametrize(("runtime", "cgroup_version"), SET_UPS)
def test_user_namespace_gets_bind_mounts(simulate, runtime, cgroup_version):
    bundle = Bundle(simulate(cgroup_version=cgroup_version), runtime, owner=200000, **FIFTH)
    done = bundle.in_user_namespace().run()

    # umad and issm belong to the host's root, whom this container's root is not.
    assert usable(done) == {"uverbs4", "rdma_cm"}
    assert shown(done) == FIFTH_ENTRIES


# conda-forge's crun is built without the mount calls that it needs for this.
@pytest.mark.parametrize("runtime", ["runc", "crun", "current-runc"])
def test_user_namespace_with_spec_devices_still_finds_its_bundle(machine, runtime):
    bundle = Bundle(machine, runtime, owner=200000, **FIFTH).in_user_namespace()

    assert usable(bundle.grant("/dev/infiniband/uverbs0").run()) == {"uverbs0", "uverbs4", "rdma_cm"}


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_bare_rootless_runtime_needs_no_cgroup(machine, runtime):
    bundle = Bundle(machine, runtime, owner=USER, **FIFTH).in_user_namespace(USER)
    bundle.user, bundle.runtime[-1] = USER, f"/tmp/{bundle.name}"
    del bundle.linux["resources"]
    for kind in ("uid", "gid"):
        bundle.linux[f"{kind}Mappings"][0]["size"] = 1

    if "crun" in runtime:
        assert "a bare crun hides it" in refusal(bundle.run())
    else:
        assert usable(bundle.run()) == {"uverbs4", "rdma_cm"}


def test_nodes_keep_the_hosts_owner_and_mode(simulate):
    host = six_adapters()
    host.nodes["/dev/infiniband/umad4"] |= {"mode": 0o660, "gid": 44}
    done = (
        Bundle(simulate(host), **FIFTH)
        .run_as(1000, 44)
        .run(PROBE + "stat -c 'is %a %u:%g' /dev/infiniband/umad4")
    )

    assert usable(done) == FIFTH_NODES - {"issm4"}
    assert rows(done, "is") == [["660", "0:44"]]


def test_private_uverbs_refuses_another_user(machine):
    machine.path("/dev/infiniband/uverbs4").chmod(0o600)

    assert "closed to uid 1000: mode 0600, owner 0:0" in refusal(Bundle(machine, **FIFTH).run_as(1000).run())


def test_dual_port_card_gets_both_umads(simulate):
    done = Bundle(simulate(dual_port()), MELLANOX_VISIBLE_DEVICES="1").run()

    assert usable(done) == {"uverbs1", "umad2", "umad3", "issm2", "issm3", "rdma_cm"}


def test_none_shows_no_adapter_anywhere(machine):
    done = Bundle(machine, MELLANOX_VISIBLE_DEVICES="none").run()

    assert (usable(done), shown(done)) == (set(), set())


def test_hide_sysfs_can_be_turned_off(machine):
    machine.set_policy("[rdma]\nhide_sysfs = false\n")

    assert {"mlx5_0", "mlx5_4"} <= shown(Bundle(machine, **FIFTH).run())


def test_directory_that_devices_share_is_filtered_by_entry(simulate):
    host = six_adapters()
    for name in ("rxe0", "rxe1"):
        host.rdma_device("/sys/devices/virtual", name, link_layer="Ethernet", management=["umad"])
    script = (
        PROBE
        + "echo is $(cat /sys/class/infiniband_verbs/uverbs7/ibdev /sys/class/infiniband_verbs/abi_version)"
    )
    done = Bundle(simulate(host), RDMA_VISIBLE_DEVICES="rxe1").run(script)

    assert shown(done) == {"rxe1", "uverbs7", "umad7"}
    assert rows(done, "is") == [["rxe1", "6"]]


def test_device_granted_by_the_spec_stays(machine):
    done = Bundle(machine, **FIFTH).grant("/dev/infiniband/uverbs0").run()

    assert usable(done) == FIFTH_NODES | {"uverbs0"}
    assert {name for name in shown(done) if name.startswith("mlx")} == {"mlx5_0", "mlx5_4"}


def test_privileged_container_keeps_everything(machine):
    done = Bundle(machine, **FIFTH).privileged().bind("/dev").run()

    assert (len(usable(done)), len(shown(done))) == (19, 24)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_hosts_dev_and_sys_with_shared_propagation_stay_untouched(machine, runtime):
    for path in ("/dev", "/sys"):
        machine.run("mount", "--make-rshared", path, check=True)
    bundle = Bundle(machine, runtime, **FIFTH).bind("/dev", "rshared").bind("/sys", "rshared")
    bundle.linux["rootfsPropagation"] = "shared"
    bundle.hooks, ours = {}, bundle.hooks
    bundle.run("true")  # Whatever the runtime itself does to a shared /dev is not the hook's doing.
    bundle.hooks, before = ours, machine.state()

    bundle.start()
    inside, during = bundle.exec(), machine.state()
    bundle.running.communicate()

    assert (usable(inside), shown(inside)) == (FIFTH_NODES, FIFTH_ENTRIES)
    assert during[0] == before[0] and "devhook" not in mount_sources(during[1])
    assert machine.state() == before


@pytest.mark.parametrize("volume", ["/dev", "/dev/infiniband"])
def test_absent_node_is_never_made_in_the_hosts_dev(machine, volume):
    machine.path("/dev/infiniband/uverbs4").unlink()
    before = machine.state()

    assert "uverbs4 is missing" in refusal(Bundle(machine, **FIFTH).bind(volume).run())
    assert machine.state() == before


def test_volume_of_nodes_gets_rules_for_the_selected_only(machine):
    found = nodes(Bundle(machine, **FIFTH).bind("/dev/infiniband").run())

    assert {name for name, result in found.items() if result == "opens"} == FIFTH_NODES


def test_nodev_mount_refuses(machine):
    assert "nodev mount" in refusal(Bundle(machine, **FIFTH).bind("/dev/infiniband", "nodev").run())


def test_wrong_device_under_the_right_name_refuses(machine):
    bundle = Bundle(machine, **FIFTH).grant("/dev/infiniband/uverbs3")
    bundle.linux["devices"][0]["path"] = "/dev/infiniband/uverbs4"

    assert "uverbs4 is stale: it is 231:195" in refusal(bundle.run())


@pytest.mark.parametrize("cgroup_version", [None, 2])
def test_node_mounted_without_a_cgroup_rule_refuses(simulate, cgroup_version):
    bundle = Bundle(simulate(cgroup_version=cgroup_version), **FIFTH).in_pod().bind("/dev/infiniband")

    assert "uverbs4 is there, but the container's cgroup denies it" in refusal(bundle.run())


def test_node_that_is_still_appearing_is_waited_for(machine):
    machine.path("/dev/infiniband/umad4").rename(machine.path("/dev/late"))
    # It appears once the hook is listening for device events, and so has found it missing.
    watcher = "until grep -qs libudev /proc/$$/maps; do sleep 0.01; done; mv /dev/late /dev/infiniband/umad4"
    slow_udev = machine.write(
        "/srv/work/hook", f"#!/bin/sh\n({watcher}) >/dev/null 2>&1 &\nexec {GUARD}\n", 0o755
    )
    bundle = Bundle(machine, **FIFTH)
    bundle.hooks["prestart"][0]["path"] = slow_udev

    assert usable(bundle.run()) == FIFTH_NODES


@pytest.mark.parametrize("asked", [{}, {"NVIDIA_VISIBLE_DEVICES": "void"}], ids=["guard", "devhook"])
def test_container_that_asks_for_nothing_starts_though_its_state_comes_late(machine, asked):
    """Before 1.17, crun fails a container whose hook has left before the state is written."""
    slow_writes = [need("strace"), "-o", "/dev/null", "--inject=write:delay_enter=100ms"]

    assert usable(Bundle(machine, "crun", **asked).run(before=slow_writes)) == set()


def test_container_that_asks_for_nothing_starts_despite_a_broken_policy(machine):
    machine.set_policy("deny = [")

    assert usable(Bundle(machine, MELLANOX_VISIBLE_DEVICES=" ,").run()) == set()
    assert "/etc/devhook/policy.toml: not valid TOML" in refusal(Bundle(machine, **FIFTH).run())


@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_containers_text_stays_text(machine, runtime):
    said = refusal(Bundle(machine, runtime, MELLANOX_VISIBLE_DEVICES="\x1b[2Jx\nforged").run())

    assert "\x1b" not in said + machine.devhook("why").stdout and "\nforged" not in said


def test_hand_edited_state_cannot_change_the_host(machine):
    bundle = Bundle(machine, **FIFTH)
    bundle.save()
    # A service with a private mount namespace is the nearest thing to a container that a host has.
    service = machine.spawn("unshare", "--mount", "sh", "-c", "echo; cat")
    service.stdout.readline()
    before = machine.state(), machine.path(f"/proc/{service.pid}/mountinfo").read_text()

    for root in ("rootfs", "/"):
        config = machine.path(f"{bundle.directory}/config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | {"root": {"path": root}}))
        for pid in (0, 1, machine.holder.pid, service.pid, 4194000):
            done = machine.devhook(
                "prestart", stdin=json.dumps({"id": "../x", "pid": pid, "bundle": bundle.directory})
            )
            assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr

    assert (machine.state(), machine.path(f"/proc/{service.pid}/mountinfo").read_text()) == before
    assert not list(machine.path(f"{bundle.rootfs}/dev").iterdir())


def test_cgroup_shared_with_another_container_is_not_widened(machine):
    first, second = Bundle(machine), Bundle(machine, **FIFTH)
    first.linux["cgroupsPath"] = second.linux["cgroupsPath"] = first.name
    first.start()

    assert "holds other processes than the container's" in refusal(second.run())


@pytest.mark.parametrize(
    ("call", "cgroup_version", "user_namespace"),
    [
        *((call, None, False) for call in ("setns", "mkdirat", "mknodat", "fchownat", "mount", "symlinkat")),
        *((call, None, True) for call in ("setns", "mknodat", "mount", "setresuid", "capset")),
        ("bpf", 2, False),
    ],
)
def test_failure_at_any_step_refuses_and_leaves_the_host_alone(
    simulate, call, cgroup_version, user_namespace
):
    host = dual_port()
    machine = simulate(host, cgroup_version)
    machine.run("mount", "--make-rshared", "/sys", check=True)
    bundle = Bundle(machine, owner=200000 * user_namespace, MELLANOX_VISIBLE_DEVICES="1")
    if user_namespace:
        bundle.in_user_namespace()
    before, log = machine.state(), machine.path("/tmp/trace")

    for nth in range(1, 100):
        trace = ["strace", "-fo", "/tmp/trace", f"--trace={call}", f"--inject={call}:error=EIO:when={nth}"]
        bundle.hooks["prestart"] = [{"path": need("strace"), "args": [*trace, GUARD]}]
        done = bundle.run()
        assert machine.state() == before
        if "INJECTED" not in log.read_text():
            break
        assert "Input/output error" in refusal(done), log.read_text()
    assert nth > 1 and "uverbs1" in usable(done)


def test_failure_to_write_a_v1_rule_refuses(simulate):
    machine = simulate(cgroup_version=1)
    bundle = Bundle(machine, **FIFTH)
    bundle.linux["cgroupsPath"] = f"/{bundle.name}"
    rules, before = f"/sys/fs/cgroup/devices/{bundle.name}/devices.allow", machine.state()
    trace = ["strace", "-fo", "/tmp/trace", "-P", rules, "--inject=write:error=EIO:when=3", GUARD]
    bundle.hooks["prestart"] = [{"path": need("strace"), "args": trace}]

    assert f"cannot add its device rules: {rules}" in refusal(bundle.run())
    assert machine.state() == before


def test_fifty_concurrent_starts_leave_the_host_alone(machine):
    before = machine.state()
    # Index 6 does not exist, so some are refused.
    bundles = [
        Bundle(machine, ("runc", "crun")[n % 2], MELLANOX_VISIBLE_DEVICES=str(n % 7)) for n in range(50)
    ]

    with ThreadPoolExecutor(50) as pool:
        results = list(pool.map(Bundle.run, bundles))

    for n, (bundle, done) in enumerate(zip(bundles, results, strict=True)):
        if n % 7 == 6:
            assert "no such device" in refusal(done)
            assert machine.json("why", bundle.name)["refusals"][0]["id"] == bundle.name
        else:
            assert usable(done) == {"rdma_cm", *(f"{role}{n % 7}" for role in ("uverbs", "umad", "issm"))}
    assert machine.state() == before
    assert 'devhook_refusals_total{uid="0"} 7.0' in machine.devhook("metrics").stdout
