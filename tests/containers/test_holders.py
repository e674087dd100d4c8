"""Grant records, `ps` and `metrics`, with real containers and a stand-in NVML behind the real binding."""

import fcntl
import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from devhook.linux.process import start_time
from devhook.samples import VGPU_UUIDS
from devhook.samples.builder import SimulatedHost
from tests.support.busy_node import add_ended_jobs
from tests.support.cases import FIFTH
from tests.support.driver import install_libraries, nvml_reports
from tests.support.enroot import Enroot
from tests.support.machine import PROGRAM, USER
from tests.support.oci import Bundle, usable
from tests.support.schemas import SCHEMAS, conforms
from tests.support.tools import need_tool

T4 = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/nvidia-uvm")


@pytest.fixture
def host():
    host = SimulatedHost()
    host.nvidia_driver()
    host.gpu("0000:3b:00.0")
    return host


@pytest.fixture
def t4(simulate, host):
    machine = simulate(host)
    install_libraries(machine)
    return machine


def pod(machine, name, value="GPU-5a3c9e10-7b2d-4f60-8c11-0d9e8f7a6b5c::1"):
    return Bundle(machine, NVIDIA_VISIBLE_DEVICES=value).in_pod("team", name).grant(*T4).start()


def scrape(machine, *options):
    """Each value, by the metric's short name and its pod or reason."""
    text = machine.devhook("metrics", *options, check=True).stdout
    promtool = [need_tool("prometheus/usr/bin/promtool"), "check", "metrics"]
    assert subprocess.run(promtool, input=text, text=True).returncode == 0
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return {
        (s.name.removeprefix("devhook_"), s.labels.get("pod", s.labels.get("reason"))): s.value
        for s in samples
    }


def holders(machine, **options):
    listing = machine.json("ps", **options)
    assert conforms(listing, SCHEMAS["ps"])
    return listing["containers"]


@pytest.mark.parametrize("cgroup_version", [None, 2])
def test_two_pods_split_one_t4s_power(simulate, host, cgroup_version):
    machine = simulate(host, cgroup_version)
    install_libraries(machine)
    nvml_reports(machine, host, watts=10)
    scrape(machine)
    big, small = pod(machine, "big"), pod(machine, "small")
    nvml_reports(machine, host, watts=70, processes=[(big, 3 << 30, 75), (small, 1 << 30, 25)])

    values = scrape(machine)

    assert values["gpu_power_watts", None] == 70
    assert values["container_gpu_power_estimate_watts", "big"] == 45
    assert values["container_gpu_power_estimate_watts", "small"] == 15
    assert values["gpu_idle_power_estimate_watts", None] == 10
    assert values["gpu_unattributed_power_estimate_watts", None] == 0
    assert values["container_gpu_utilization_ratio", "big"] == 0.75
    assert values["container_gpu_memory_bytes", "small"] == 1 << 30
    assert machine.devhook("ps").stdout.count("nvidia0*") == 2


def test_process_outside_any_container_is_unattributed(t4, host):
    nvml_reports(t4, host, watts=70, processes=[(pod(t4, "one"), 1, 20), (os.getpid(), 1, 40)])
    values = scrape(t4, "--idle-watts=10")

    assert values["container_gpu_power_estimate_watts", "one"] == pytest.approx(20)
    assert values["gpu_unattributed_power_estimate_watts", None] == pytest.approx(40)


def test_no_number_is_invented(t4, host):
    def said():
        return {key for key in scrape(t4) if "estimate" in key[0] or "utilization" in key[0]}

    pid = pod(t4, "one")
    assert said() == {("gpu_estimate_unavailable", "no_nvml")}
    nvml_reports(t4, host, watts=70, processes=[(pid, 1, 50)])
    assert said() == {
        ("gpu_estimate_unavailable", "idle_unknown"),
        ("container_gpu_utilization_ratio", "one"),
    }
    nvml_reports(t4, host, watts=70, processes=[(pid, 1, 50)], extra="mig MIG-1 1 0")
    assert said() == {("gpu_estimate_unavailable", "mig")}
    nvml_reports(t4, host, extra="lost")
    assert said() == {("gpu_estimate_unavailable", "gpu_lost")}


def test_vgpu_holder_gets_no_invented_numbers(simulate, host):
    host.mdev("0000:3b:00.0", VGPU_UUIDS[0], "nvidia-222", "GRID T4-1B", 70)
    machine = simulate(host)
    install_libraries(machine)
    Bundle(machine, VFIO_VISIBLE_DEVICES=VGPU_UUIDS[0]).start()
    nvml_reports(machine, host, watts=70)

    said = {key: value for key, value in scrape(machine).items() if "gpu" in key[0]}

    assert said == {("gpu_power_watts", None): 70, ("gpu_estimate_unavailable", "vgpu"): 1}


@pytest.mark.parametrize("value", ["nvidia0/gi{}", "all", "void"])
def test_pods_on_different_mig_instances_share_nothing(simulate, host, value):
    for gi in (1, 2):
        host.mig(0, gi)
    machine = simulate(host)
    for gi in (1, 2):
        caps = (f"/dev/nvidia-caps/nvidia-cap{minor + 9 * gi}" for minor in (3, 4))
        Bundle(machine, NVIDIA_VISIBLE_DEVICES=value.format(gi)).in_pod().grant(*T4, *caps).start()

    held = sorted((d["name"], d["shared"]) for holder in holders(machine) for d in holder["devices"])

    assert held == [("nvidia0/gi1/ci0", False), ("nvidia0/gi2/ci0", False)]


def test_job_with_a_private_tmp_records_where_the_admin_has_made_room(machine):
    enroot = Enroot(machine)
    machine.run("install", "-d", "-m1777", "/run/devhook-users", check=True)
    enroot.spawn(**FIFTH)
    enroot.start(MELLANOX_VISIBLE_DEVICES="9")

    machine.run("rm", "-rf", f"/run/user/{USER}", f"/tmp/devhook-{USER}", check=True)

    assert [holder["uid"] for holder in holders(machine)] == [USER]
    assert "'9': no such device" in machine.devhook("why").stdout


def test_hostile_label_text_stays_text(t4, host):
    nvml_reports(t4, host, processes=[(pod(t4, 'a"} 1\nforged{b="\\\x1b\u00e9'), 1, 1)])

    assert ("container_device", 'a"} 1\\nforged{b="\\\\x1b\u00e9') in scrape(t4, "--idle-watts=1")
    assert len(t4.devhook("ps").stdout.splitlines()) == 2


def test_killed_container_leaves_ps_and_the_metrics(t4, host):
    nvml_reports(t4, host)
    doomed, _ = pod(t4, "doomed"), pod(t4, "stays")
    assert {holder["pod"] for holder in holders(t4)} == {"doomed", "stays"}

    os.kill(doomed, signal.SIGKILL)
    t4.background[0].wait()

    assert [(holder["pod"], holder["devices"][0]["shared"]) for holder in holders(t4)] == [("stays", False)]
    assert {name for _, name in scrape(t4)} == {None, "stays"}


def test_record_does_not_pass_to_a_process_that_reuses_its_pid(machine):
    Bundle(machine, **FIFTH).start()
    (file,) = machine.path("/run/devhook/grants").iterdir()
    record = json.loads(file.read_text())
    assert conforms(record, SCHEMAS["grant"]) and holders(machine)

    file.write_text(json.dumps(record | {"start_time": record["start_time"] - 1}))

    assert holders(machine) == []


def test_gpus_from_nvidias_cdi_path_are_recorded(t4):
    pod(t4, "by-cdi", value="void")

    assert [(holder["pod"], holder["devices"][0]["name"]) for holder in holders(t4)] == [
        ("by-cdi", "nvidia0")
    ]


def test_failing_to_record_never_refuses(machine):
    machine.write("/run/devhook", "not a directory")

    assert "uverbs4" in usable(Bundle(machine, **FIFTH).run())


def test_root_takes_nothing_from_a_users_records_on_trust(machine, enroot_on):
    victim = Bundle(machine, **FIFTH).in_pod().privileged().start()
    enroot_on(machine).spawn(MELLANOX_VISIBLE_DEVICES="0", SLURM_JOB_ID="77")
    assert [holder["slurm_job"] for holder in holders(machine, user=USER)] == ["77"]
    store = machine.path(f"/run/user/{USER}/devhook/grants")
    (own,), (roots,) = store.iterdir(), machine.path("/run/devhook/grants").iterdir()
    record = json.loads(own.read_text())
    record["labels"]["pod"] = "forged"
    record["devices"].append({"kind": "rdma", "name": "mlx5_4", "bdf": "0000:82:00.0"})
    own.write_text(json.dumps(record))
    (store / "stolen.json").write_text(roots.read_text())
    (store / "cut.json").write_text("[" * 100000)
    (store / "link.json").symlink_to("/dev/zero")
    os.mkfifo(store / "pipe.json")
    for path in store.iterdir():
        os.lchown(path, USER, USER)

    found = {holder["uid"]: holder for holder in holders(machine)}

    assert len(holders(machine)) == 2 and found[0]["pid"] == victim
    assert (found[USER]["pod"], found[USER]["slurm_job"]) == (None, None)
    assert [device["name"] for device in found[USER]["devices"]] == ["mlx5_0"]


def test_slurm_record_lives_as_long_as_its_tasks(machine, enroot_on):
    """pyxis lets enroot's process end once the tasks have joined its namespaces."""
    join = "read pid; exec nsenter --user --mount --preserve-credentials --target=$pid sh -c 'echo; cat'"
    task = machine.spawn("sh", "-c", join, user=USER)
    starter = enroot_on(machine).spawn(**FIFTH, SLURM_JOB_ID="77")
    time.sleep(0.05)
    # This one stands for a later job that is given the same namespace number.
    later = machine.spawn("sh", "-c", join, user=USER)
    for process in (task, later):
        print(starter.pid, file=process.stdin, flush=True)
        process.stdout.readline()

    starter.communicate()
    assert [holder["slurm_job"] for holder in holders(machine, user=USER)] == ["77"]
    task.communicate()
    assert holders(machine, user=USER) == []


def test_lapsed_records_are_removed_by_later_starts(machine):
    for _ in range(3):
        usable(Bundle(machine, **FIFTH).run())

    assert len(list(machine.path("/run/devhook/grants").iterdir())) == 1


def test_user_cannot_make_root_list_a_host_process_or_read_without_end(machine):
    shell = machine.spawn("sh", "-c", "echo; cat", user=USER)
    shell.stdout.readline()
    Bundle(machine, **FIFTH).start()
    (real,) = machine.path("/run/devhook/grants").iterdir()
    forged = json.loads(real.read_text()) | {"pid": shell.pid, "start_time": start_time(shell.pid)}
    machine.write(f"/tmp/devhook-{USER}/grants/0.json", json.dumps(forged))
    big = machine.path(machine.write(f"/tmp/devhook-{USER}/grants/1.json", "[" + "{}," * 300_000 + "{}]"))
    for number in range(2, 2000):
        os.link(big, big.with_name(f"{number}.json"))
    machine.path("/tmp/devhook-777").mkdir()
    machine.run("sh", "-c", f"chown -R {USER} /tmp/devhook-*", check=True)

    started = time.monotonic()
    assert [holder["uid"] for holder in holders(machine)] == [0]
    assert time.monotonic() - started < 20 and 'uid="777"' not in machine.devhook("metrics").stdout


@pytest.mark.parametrize("fault", ["lost", "no answer"])
def test_doctor_and_metrics_agree_that_a_gpu_is_dead(t4, host, fault):
    t4.devhook("install", "crio", check=True)
    nvml_reports(t4, host)
    assert (t4.devhook("doctor", "--engine=crio").returncode, scrape(t4)["device_healthy", None]) == (0, 1)

    if fault == "lost":
        nvml_reports(t4, host, extra="lost")
    else:
        t4.path("/run/stand-in-nvml").unlink()

    assert (t4.devhook("doctor", "--engine=crio").returncode, scrape(t4)["device_healthy", None]) == (1, 0)


def test_broken_policy_is_a_metric_and_stops_no_report(machine):
    machine.set_policy("deny =")

    assert scrape(machine)["policy_valid", None] == 0
    assert json.loads(machine.devhook("snapshot", check=True).stdout)["nodes"]


def test_textfile_and_listener_give_the_same_metrics(machine):
    expected = machine.devhook("metrics").stdout
    assert 'devhook_device_healthy{bdf="0000:82:00.0",device="mlx5_4",kind="rdma"} 1.0' in expected

    machine.devhook("metrics", "--textfile=/srv/work/devhook.prom", check=True)
    server = machine.spawn(PROGRAM, "metrics", "--listen", "0")
    try:
        *_, address, _, port = server.stdout.readline().split()
        assert address == "127.0.0.1"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://127.0.0.1:{port}/metrics"
        ) as reply:
            served = reply.read().decode()
    finally:
        server.terminate()

    assert served == machine.path("/srv/work/devhook.prom").read_text() == expected


def test_idle_clients_hold_up_no_scrape(t4, host):
    nvml_reports(t4, host, watts=70)
    server = t4.spawn(PROGRAM, "metrics", "--listen", "0")

    def fetch(_):
        with socket.create_connection(address, timeout=20) as client:
            client.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
            return client.makefile().read()

    try:
        address = "127.0.0.1", int(server.stdout.readline().split()[-1])
        idle = [socket.create_connection(address, timeout=20) for _ in range(16)]
        idle[0].sendall(b"GET /met")
        started = time.monotonic()
        with ThreadPoolExecutor() as pool:
            replies = list(pool.map(fetch, range(4)))
        took = time.monotonic() - started
        assert [client.recv(1) for client in idle] == [b""] * 16
    finally:
        server.terminate()

    assert took < 3 and all("devhook_gpu_power_watts{" in reply for reply in replies)
    assert server.stdout.read() == ""


@pytest.mark.parametrize("value", ["0", "no-such-adapter"])
def test_killed_hooks_temporary_files_are_swept_and_a_live_writers_stay(machine, value):
    for kind in ("grants", "refusals", "counts", "idle"):
        machine.write(f"/run/devhook/{kind}/.killed.json.0123456789ab.tmp", "{", 0o600)
    live = machine.path(machine.write("/run/devhook/grants/.live.json.0123456789ab.tmp", "{", 0o600))

    with live.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        Bundle(machine, MELLANOX_VISIBLE_DEVICES=value).run()

    assert list(machine.path("/run/devhook").rglob("*.tmp")) == [live]


def test_ps_sweeps_the_records_of_ended_jobs(machine):
    add_ended_jobs(machine, 20)

    assert machine.json("ps") == {"containers": []}
    assert list(machine.path("/run/devhook/grants").iterdir()) == []
