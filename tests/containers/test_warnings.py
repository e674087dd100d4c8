"""The node opens, and the job cannot use it: each check, on each route, in real containers."""

import json
import os
import resource
import time

import pytest

from devhook.samples import gpu_node, six_adapters
from tests.containers.test_job_cgroup import confine
from tests.support import hosts
from tests.support.cases import FIFTH, FIFTH_NODES, QUIET_POLICY
from tests.support.driver import install_libraries, nvml_reports
from tests.support.oci import Bundle, nodes, refusal, usable
from tests.support.routes import (
    ROUTES,
    Job,
    add_cdi,
    bundle_for,
    first_line,
    limit_memlock,
    start_enroot,
    warned,
    warnings,
    with_verbs,
)
from tests.support.verbs import LIBIBVERBS, add_verbs, plugin

ALL = {"MELLANOX_VISIBLE_DEVICES": "all"}
AILING = ["addressing", "app-selection", "link-degraded", "memlock", "port-down", "verbs-provider"]
every_route = pytest.mark.parametrize("route", ROUTES)


def ailing_job(simulate, route, **env):
    """One of its adapters is down, and the other is slow and has no GUID."""
    host = hosts.set_port(hosts.unplug(six_adapters(), "mlx5_4"), "mlx5_5", rate="100 Gb/sec (2X HDR)")
    host.write(hosts.entry(host, "mlx5_5"), node_guid="0000:0000:0000:0000")
    return Job(simulate(host), route, 4, 5, NCCL_IB_HCA="mlx5_0", **env)


def levels(level, checks=AILING):
    return "expect.link_gbps = 200\n[checks]\n" + "".join(f'{check} = "{level}"\n' for check in checks)


@every_route
def test_ailing_job_hears_of_each_fault_once_and_policy_sets_the_level(simulate, route):
    job = ailing_job(simulate, route)

    job.machine.set_policy("expect.link_gbps = 200")
    done = job.run()
    assert warned(done) == AILING
    assert {"uverbs4", "uverbs5", "rdma_cm"} <= set(nodes(done))
    assert job.why().returncode == 0
    told = job.why().stdout
    assert [told.count(line) for line in warnings(done)] == [1] * len(AILING)

    job.machine.set_policy(levels("ignore"))
    assert warned(job.run()) == []

    job.machine.set_policy(levels("refuse"))
    refusal(job.run())
    (record,) = json.loads(job.why("--json").stdout)["refusals"]
    assert {problem["check"] for problem in record["problems"]} == set(AILING)

    job.machine.set_policy(levels("refuse", ["verbs-provider"]))
    assert first_line(job.run()).endswith("(the image has no libibverbs)")


@every_route
def test_healthy_node_and_image_have_no_finding_even_when_strict(machine, route):
    policy = "[expect]\nrdma = 6\nactive_ports = 6\nlink_gbps = 200\n"
    env = {"DEVHOOK_STRICT": "1", "NCCL_IB_HCA": "=mlx5_4,mlx5_5", "UCX_NET_DEVICES": "mlx5_5:1"}
    if route.endswith("enroot"):
        job = Job(machine, route, 4, 5, **env)
        add_verbs(machine, job.rootfs)
        can_lift = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] == resource.RLIM_INFINITY
        machine.set_policy(policy + ("" if can_lift else '[checks]\nmemlock = "ignore"'))
        done = start_enroot(job.enroot, *["prlimit", "--memlock=unlimited"] * can_lift, **job.env)
    else:
        machine.set_policy(policy)
        done = with_verbs(bundle_for(machine, route, 4, 5, **env)).run()

    assert (done.returncode, done.stderr) == (0, "")


@every_route
def test_strict_job_is_refused_where_another_is_warned(machine, route):
    machine.set_policy('checks.verbs-provider = "ignore"')

    line = first_line(Job(machine, route, 4, DEVHOOK_STRICT="1").run())

    assert "(the container: the memlock limit is 64 KiB" in line and line.endswith(")")


@pytest.mark.parametrize("route", ["hook", "cdi", "enroot"])
def test_warnings_that_are_not_shown_are_still_recorded(machine, route):
    machine.set_policy("show_warnings = false")
    job = Job(machine, route, 4)

    done = job.run()

    assert (done.returncode, done.stderr) == (0, "")
    assert "[memlock]" in job.why().stdout


def test_second_cdi_devices_own_warning_is_not_lost(simulate):
    host = six_adapters()
    host.mellanox("0000:83:00.0", link_layer="Ethernet")
    bundle = with_verbs(bundle_for(simulate(host), "cdi", 4, 6))
    bundle.linux["namespaces"].append({"type": "network"})

    (warning,) = warnings(bundle.run())

    assert warning.startswith("0000:83:00.0 (mlx5_6): RoCE needs eth0")


def test_variable_beside_a_cdi_device_repeats_no_warning(machine):
    bundle = limit_memlock(add_cdi(Bundle(machine, NCCL_IB_HCA="mlx5_0", **FIFTH), "mlx5_5"))

    assert warned(bundle.run()) == ["app-selection", "memlock", "verbs-provider"]


@pytest.mark.parametrize(
    ("providers", "lack"),
    [(None, "the image has no libibverbs"), (("mlx4",), "the image's libibverbs has no mlx5 provider")],
)
def test_image_without_verbs_or_provider_warns_at_a_start_and_in_a_plan(machine, providers, lack):
    bundle = Bundle(machine, **ALL)
    if providers:
        with_verbs(bundle, *providers)

    def planned():
        return machine.json("plan", "--rootfs", bundle.rootfs, "MELLANOX_VISIBLE_DEVICES=all")["findings"]

    (warning,) = warnings(bundle.run())
    assert lack in warning and warning.endswith("[verbs-provider]")
    assert [(f["check"], f["fault"], lack in f["problem"]) for f in planned()] == [
        ("verbs-provider", "image", True)
    ]
    with_verbs(bundle)
    assert planned() == []


def test_library_in_a_volume_on_the_library_path_counts(machine):
    bundle = with_verbs(Bundle(machine, LD_LIBRARY_PATH="/srv/work/verbs", **FIFTH))
    machine.path("/srv/work/verbs").mkdir()
    machine.path(bundle.rootfs + LIBIBVERBS).rename(machine.path("/srv/work/verbs/libibverbs.so.1"))

    assert warned(bundle.run()) == ["verbs-provider"]
    assert warned(bundle.bind("/srv/work/verbs", "ro").run()) == []


DAMAGE = {
    "cut short": lambda file: os.truncate(file, 20),
    "huge": lambda file: os.truncate(file, 1 << 40),
    "fifo": lambda file: (file.unlink(), os.mkfifo(file)),
    "loop": lambda file: (file.unlink(), file.symlink_to(file.name)),
}


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        (LIBIBVERBS, "cut short"),
        (LIBIBVERBS, "huge"),
        (LIBIBVERBS, "loop"),
        ("provider", "fifo"),
        ("/etc/libibverbs.d/mlx5.driver", "huge"),
        ("/etc/ld.so.cache", "huge"),
        ("/etc/ld.so.cache", "fifo"),
    ],
)
def test_damaged_image_file_is_a_finding_and_does_not_hold_up_the_start(machine, file, damage):
    bundle = with_verbs(Bundle(machine, **FIFTH))
    path = machine.path(bundle.rootfs + (plugin("mlx5") if file == "provider" else file))
    path.touch()
    DAMAGE[damage](path)
    began = time.monotonic()

    assert warned(bundle.run()) == ["verbs-provider"]
    assert time.monotonic() - began < 10


def test_all_with_every_port_down_refuses_where_policy_says_so(simulate):
    machine = simulate(hosts.unplug(six_adapters(), *(f"mlx5_{number}" for number in range(6))))
    machine.set_policy('rdma.port_down = "refuse"')

    assert first_line(Bundle(machine, **ALL).run()).endswith(": none of the 6 has an active port)")


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ('rdma.port_down = "refuse"', "(0000:82:00.0 (mlx5_4): it has no active port)"),
        ('rdma.umad = "required"', "(umad4 is missing)"),
        ('rdma.low_memlock = "refuse"', "registering memory with a device will fail)"),
    ],
)
def test_pod_that_names_its_adapter_is_held_to_the_policy(simulate, policy, cause):
    job = Job(simulate(hosts.unplug(six_adapters(), "mlx5_4")), "pod", 4)
    job.machine.set_policy(policy)

    done = job.run()

    assert first_line(done).endswith(cause)
    assert "--ulimit" not in done.stderr


def test_pod_with_a_host_path_and_no_rule_refuses_all(machine):
    done = Bundle(machine, **ALL).in_pod().bind("/dev/infiniband").run()

    assert "its cgroup denies uverbs0" in first_line(done)
    assert "device plugin" in done.stderr


@pytest.mark.parametrize("propagation", ["rprivate", "rshared"])
@pytest.mark.parametrize("route", ["hook", "wrapper"])
def test_other_adapters_nodes_in_a_volume_are_covered_and_the_host_is_untouched(machine, route, propagation):
    machine.run("mount", "--make-rshared", "/dev", check=True)
    bundle = with_verbs(bundle_for(machine, route, 4)).bind("/dev/infiniband", propagation)
    bundle.linux["rootfsPropagation"] = propagation
    before = machine.state()

    pid = bundle.start()

    assert usable(bundle.exec()) == FIFTH_NODES
    assert machine.state()[0] == before[0]
    assert " /dev/infiniband" not in machine.state()[1]
    assert machine.devhook("check", "--pid", pid).stdout == "Every device that shows is usable: mlx5_4\n"


@pytest.mark.parametrize("route", ["pod", "plugin", "cdi"])
def test_other_adapters_node_in_a_volume_is_a_stray_where_nothing_covers_it(simulate, route):
    host = hosts.SimulatedHost()
    for bdf in ("0000:03:00.0", "0000:81:00.0"):
        host.mellanox(bdf)
    machine = simulate(host)
    bundle = with_verbs(bundle_for(machine, route, 0)).bind("/dev/infiniband")

    (warning,) = warnings(bundle.run())
    assert "(mlx5_1): /dev/infiniband/uverbs1 is there" in warning and warning.endswith("[stray-node]")

    report = machine.json("check", "--pid", bundle.start())
    assert [(each["subject"], each["check"]) for each in report["problems"]] == [("mlx5_1", "stray-node")]

    machine.set_policy('checks.stray-node = "refuse"')
    again = with_verbs(bundle_for(machine, route, 0)).bind("/dev/infiniband")
    assert "its cgroup denies uverbs1" in first_line(again.run())


@pytest.mark.parametrize("wrapped", [False, True])
def test_all_in_a_pod_outside_allow_namespaces_says_why_it_gets_nothing(machine, wrapped):
    bundle = Bundle(machine, **ALL).in_pod()

    done = (bundle.through_wrapper() if wrapped else bundle).run()

    (warning,) = warnings(done)
    assert nodes(done) == {} and "allow_namespaces" in warning and warning.endswith("[nothing-granted]")


def test_index_in_a_pod_outside_allow_namespaces_names_the_ways_to_get_it(machine):
    said = refusal(Bundle(machine, MELLANOX_VISIBLE_DEVICES="0").in_pod().run())

    assert "allow_namespaces" in said and "device plugin" in said and "--device" not in said


def test_all_in_a_slurm_job_without_gres_says_why_it_gets_nothing(machine, enroot_on):
    enroot = enroot_on(machine)
    confine(machine, *(f"/dev/infiniband/uverbs{number}" for number in range(6)))

    (warning,) = warnings(enroot.start(SLURM_JOB_ID="7", **ALL))

    assert "(--gres)" in warning and warning.endswith("[nothing-granted]")


def test_slurm_user_is_told_to_pass_a_node_fault_to_the_admin(machine, enroot_on):
    machine.set_policy(QUIET_POLICY)
    enroot = enroot_on(machine)

    machine.path("/dev/infiniband/uverbs4").chmod(0o600)
    assert "try: as the cluster's admin, " in refusal(enroot.start(SLURM_JOB_ID="7", **FIFTH))
    machine.path("/dev/infiniband/uverbs4").unlink()
    assert "try: as the cluster's admin, " in refusal(enroot.start(SLURM_JOB_ID="7", **FIFTH))


@pytest.mark.parametrize("route", ["hook", "wrapper", "cdi", "pod"])
def test_roce_adapter_is_addressable_by_an_address_of_the_containers_own(simulate, route):
    machine = simulate(hosts.roce("0000:0000:0000:0000:0000:ffff:c000:0207"))
    machine.set_policy('checks.addressing = "refuse"')
    # The address is in a network namespace of the test's own, as a macvlan's would be.
    holder = machine.spawn("unshare", "--net", "sh", "-c", "ip link set lo up; echo $$; cat")
    network = f"/proc/{int(holder.stdout.readline())}/ns/net"
    bundle = with_verbs(bundle_for(machine, route, 0))
    bundle.linux["namespaces"].append({"type": "network", "path": network})

    assert "RoCE needs eth0" in first_line(bundle.run())
    machine.run(
        "nsenter", f"--net={network}", "ip", "address", "add", "192.0.2.7/24", "dev", "lo", check=True
    )
    assert warned(bundle.run()) == []


def nvswitch_node(simulate):
    host = gpu_node()
    host.write("/proc/driver/nvidia-nvswitch/devices/0000:c4:00.0", information="")
    machine = simulate(host)
    install_libraries(machine)
    return host, machine


def fabric_findings(machine):
    done = machine.devhook("doctor", "--engine=none", "--json")
    findings = [each for each in json.loads(done.stdout)["findings"] if each["level"] != "ok"]
    assert done.returncode == bool(findings) and {each["check"] for each in findings} <= {"gpu-fabric"}
    return " ".join(each["finding"] for each in findings)


def test_doctor_fails_a_gpu_that_has_not_joined_the_fabric(process_table, simulate):
    host, machine = nvswitch_node(simulate)

    for answer, state in (("1 0", "not started"), ("2 0", "in progress"), ("3 999", "failed")):
        nvml_reports(machine, host, extra=f"fabric {answer}")
        assert f"fabric is {state}, so CUDA fails with error 802" in fabric_findings(machine)
    nvml_reports(machine, host, extra="fabric 3 0")
    assert fabric_findings(machine) == ""


def test_doctor_looks_for_the_fabric_manager_where_nvml_does_not_tell(process_table, simulate):
    host, machine = nvswitch_node(simulate)
    nvml_reports(machine, host)
    assert "no fabric manager runs" in fabric_findings(machine)

    program = machine.write("/usr/bin/nv-fabricmanager", "#!/bin/sh\necho up\nread line\n", 0o755)
    assert machine.spawn(program).stdout.readline() == "up\n"

    assert fabric_findings(machine) == ""


def test_memlock_remedy_is_no_option_where_rootless_podman_could_not_obey_it(machine, podman_on):
    podman = podman_on(machine, rootless=True).install()
    podman.argv[:0] = ["prlimit", "--memlock=65536"]

    said = podman.run("--env=MELLANOX_VISIBLE_DEVICES=4").stderr

    assert "the memlock limit is 64 KiB" in said and "limits.conf" in said and "--ulimit" not in said
