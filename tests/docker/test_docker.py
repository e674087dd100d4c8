"""`install docker`, judged by a real dockerd. tests/containers has what needs only files."""

import pytest

from devhook.samples import gpu_node
from tests.support.cases import FIFTH, FIFTH_ENTRIES, FIFTH_NODES, NEIGHBOURS
from tests.support.machine import PROGRAM
from tests.support.oci import refusal, rows, runtime_path, shown, usable
from tests.support.tools import need

from .daemon import CONFIG, NEW, OLD

SCRIPTS = "/usr/local/libexec/devhook"
ADMINS = '{ "labels": ["site=a"],\n\t"debug": false }'
only_new = pytest.mark.parametrize("version", [NEW])
# Stand-ins for NVIDIA's toolkit. Its runtime has its hook run, which makes some of a GPU's nodes.
NVIDIAS_HOOK = """#!{python}
import json, os, sys
pid, root = json.load(sys.stdin)["pid"], json.load(open("config.json"))["root"]["path"]
for name in open("/run/toolkit-gives").read().split():
    os.system(f"/bin/cp -a /dev/{{name}} /proc/{{pid}}/root{{root}}/dev/")
    number = os.stat("/dev/" + name).st_rdev
    cgroup = next(line for line in open(f"/proc/{{pid}}/cgroup") if ":devices:" in line).split(":")[2].strip()
    with open(f"/sys/fs/cgroup/devices{{cgroup}}/devices.allow", "w") as allow:
        allow.write(f"c {{os.major(number)}}:{{os.minor(number)}} rw")
"""
NVIDIAS_RUNTIME = """#!{python}
import json, os, sys
if "create" in sys.argv:
    path = sys.argv[sys.argv.index("--bundle") + 1] + "/config.json"
    config = json.load(open(path))
    hooks = config["hooks"] = config.get("hooks") or {{}}
    hooks["prestart"] = [*hooks.get("prestart", ()), dict(path="/usr/bin/nvidia-container-runtime-hook")]
    json.dump(config, open(path, "w"))
os.execv("{runc}", ["runc", *sys.argv[1:]])
"""
GPU_NODES = {"nvidia0", "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"}


def doctor(host):
    found = [row for row in host.json("doctor")["findings"] if row["subject"] == "docker"]
    return [f"{row['level']}: {row['finding']}" for row in found]


def logging_runtime(host):
    """crun, behind a script that notes each call. Debian 12's is too old for Docker 28's specs."""
    text = f'#!/bin/sh\necho "$*" >>/tmp/calls\nexec {runtime_path(host, "current-crun")} "$@"\n'
    return host.write("/usr/local/bin/site-crun", text, 0o755)


def creates(host):
    return [line for line in host.path("/tmp/calls").read_text().splitlines() if " create " in line]


def test_whole_set_is_served_with_no_flag_and_doctor_follows_each_step(host):
    host.start()
    assert usable(host.container(**FIFTH)) == set()
    assert "error: its default runtime is plain runc" in doctor(host)[0]

    host.devhook("install", "docker", check=True)
    assert doctor(host) == [f"error: dockerd has not taken the runtimes in {CONFIG}"]
    host.reload()

    assert doctor(host) == ["ok: it calls the hook"]
    done = host.container(script=NEIGHBOURS, **FIFTH)
    assert (usable(done), shown(done)) == (FIFTH_NODES, FIFTH_ENTRIES)
    assert rows(done, "other") == [["denied"]] * 4
    assert usable(host.container()) == set()
    host.restart()
    assert usable(host.container(**FIFTH)) == FIFTH_NODES
    assert doctor(host) == ["ok: it calls the hook"]
    assert host.devhook("install").stdout == "nothing to change\n"


def test_partial_set_is_refused_and_why_and_ps_know_dockers_names(host):
    host.start()
    host.wire()
    holder = host.job("holder", **FIFTH)
    host.path("/dev/infiniband/umad3").unlink()

    said = refusal(host.container("--name=trainer", MELLANOX_VISIBLE_DEVICES="3,4"))
    refusal(host.container("--name=guest", network="container:holder", MELLANOX_VISIBLE_DEVICES="9"))

    assert "it would get 1 of the 2 RDMA devices" in said and "try: udevadm trigger" in said
    assert "umad3 is missing" in host.devhook("why", "trainer", check=True).stdout
    assert "MELLANOX_VISIBLE_DEVICES=9" in host.devhook("why", "guest", check=True).stdout
    found = host.json("why", "holder")
    assert (found["refusals"], [each["id"] for each in found["warnings"]]) == ([], [holder])
    assert "devhook: warning" in host.docker("logs", "holder").stderr
    assert [(each["id"], each["name"]) for each in host.json("ps")["containers"]] == [(holder, "holder")]


@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_update_and_restart_keep_the_devices(host, runtime):
    if runtime == "crun":
        host.configure({"default-runtime": "fast", "runtimes": {"fast": {"path": logging_runtime(host)}}})
    host.start()
    host.wire()
    host.job("job", **FIFTH)

    # crun takes the 0 that Docker sends for a memory limit that is left out.
    host.docker("update", "--cpu-shares=512", "--memory=256m", "--memory-swap=512m", "job")
    assert usable(host.inside("job")) == FIFTH_NODES
    host.docker("restart", "job")
    assert usable(host.inside("job")) == FIFTH_NODES


def test_admins_default_runtime_still_runs_containers_with_its_arguments(host):
    site = {"path": logging_runtime(host), "runtimeArgs": ["--cgroup-manager", "cgroupfs"]}
    host.configure({"default-runtime": "site", "runtimes": {"site": site}})
    before = host.path(CONFIG).read_bytes()
    host.start()
    host.job("earlier", **FIFTH)
    host.wire()

    host.job("job", **FIFTH)
    host.docker("restart", "earlier")

    assert usable(host.inside("job")) == usable(host.inside("earlier")) == FIFTH_NODES
    assert host.docker("info", "--format={{.DefaultRuntime}}").stdout == "site\n"
    assert [line.split()[:2] for line in creates(host)] == [site["runtimeArgs"]] * 3
    assert "no such device" in refusal(host.container(MELLANOX_VISIBLE_DEVICES="9"))
    host.devhook("uninstall", "docker", check=True)
    host.reload()
    assert host.path(CONFIG).read_bytes() == before
    assert usable(host.inside("job")) == FIFTH_NODES
    host.docker("restart", "job")
    assert (usable(host.inside("job")), len(creates(host))) == (set(), 4)


@only_new
def test_runtime_of_runcs_shim_is_served_and_another_shims_is_left(host):
    options = {"binaryName": logging_runtime(host)}
    kata = {"runtimeType": "io.containerd.kata.v2"}
    runtimes = {"site": {"runtimeType": "io.containerd.runc.v2", "options": options}, "kata": kata}
    host.configure({"default-runtime": "site", "runtimes": runtimes})
    host.start()

    host.wire()

    assert (usable(host.container(**FIFTH)), len(creates(host))) == (FIFTH_NODES, 1)
    assert (host.settings()["runtimes"]["kata"], doctor(host)) == (kata, ["ok: it calls the hook"])


@pytest.mark.parametrize("way", ["default", "--runtime=nvidia", "--gpus=device=0"])
def test_what_nvidias_toolkit_gives_is_checked(simulate, way):
    host = simulate(gpu_node)
    for name, text in (("runtime", NVIDIAS_RUNTIME), ("runtime-hook", NVIDIAS_HOOK)):
        host.write(
            f"/usr/bin/nvidia-container-{name}", text.format(python=host.python, runc=need("runc")), 0o755
        )
    # As nvidia-ctk writes it.
    settings = {"runtimes": {"nvidia": {"args": [], "path": "nvidia-container-runtime"}}}
    host.configure(settings | ({"default-runtime": "nvidia"} if way == "default" else {}))
    host.start()
    host.wire()

    def start(*nodes):
        host.write("/run/toolkit-gives", " ".join(nodes))
        asking = {} if "gpus" in way else {"NVIDIA_VISIBLE_DEVICES": "0"}
        return host.container(*[way] * (way != "default"), RDMA_VISIBLE_DEVICES="0", **asking)

    assert usable(start(*GPU_NODES)) == GPU_NODES | {"uverbs0", "umad0", "issm0", "rdma_cm"}
    assert "/dev/nvidiactl is missing in the container" in refusal(start(*GPU_NODES - {"nvidiactl"}))


def test_containers_outlive_uninstall_and_the_package(host):
    host.write(CONFIG, ADMINS)
    host.start()
    host.wire()
    for name in ("running", "stopped"):
        host.job(name, **FIFTH)
    host.docker("stop", "stopped")

    host.devhook("uninstall", "docker", check=True)
    host.run("mount", "-t", "tmpfs", "gone", "/usr/lib/devhook", check=True)

    assert (host.path(CONFIG).read_text() == ADMINS) == (host.version == NEW)
    assert not host.path(PROGRAM).exists() and usable(host.inside("running")) == FIFTH_NODES
    for step in (lambda: None, host.reload, host.restart):
        step()
        assert usable(host.container(**FIFTH)) == set()
        for name in ("running", "stopped"):
            host.docker("restart", name)
            host.docker("update", "--cpu-shares=512", name)
            assert usable(host.inside(name)) == set()
        host.docker("stop", "stopped")


@pytest.mark.parametrize("version", [OLD])
def test_our_name_goes_once_neither_dockerd_nor_a_container_has_it(host):
    def keeps_name():
        return "keeps devhook-runc" in host.devhook("uninstall", "docker", check=True).stdout

    host.write(CONFIG, ADMINS)
    host.start()
    host.wire()
    assert keeps_name()
    host.job("late")
    host.reload()
    assert keeps_name() and host.devhook("install").stdout == "nothing to change\n"
    host.docker("rm", "--force", "late")

    assert not keeps_name()

    assert host.path(CONFIG).read_text() == ADMINS
    host.reload()
    assert host.container().returncode == 0


@only_new
def test_script_stays_until_dockerd_and_the_containers_that_it_inherited_have_ended(host):
    def stays():
        host.devhook("uninstall", "docker", check=True)
        return host.path(f"{SCRIPTS}/docker-runc").exists()

    host.configure({"live-restore": True})
    host.start()
    host.wire()
    assert stays() and stays()
    host.job("job")
    host.stop()
    assert stays()
    host.start()
    assert stays() and host.inside("job").returncode == 0
    host.docker("restart", "job")

    assert not stays()

    assert host.inside("job").returncode == 0 and not host.path("/etc/devhook/installed.json").exists()


@only_new
def test_container_that_is_restarted_as_advised_lives_through_a_restart_of_dockerd(host):
    site = {"path": need("runc"), "runtimeArgs": ["--debug"]}
    host.configure({"live-restore": True, "default-runtime": "site", "runtimes": {"site": site}})
    host.start()
    for name in ("advised", "left"):
        host.job(name, **FIFTH)

    assert "restart the containers of runtime site" in host.wire()
    host.docker("restart", "advised")
    host.restart()

    assert usable(host.inside("advised")) == FIFTH_NODES
    assert host.docker("exec", "left", "true", check=False).returncode


def test_running_daemons_own_file_is_the_one_that_is_edited(host):
    site = {"site": {"path": logging_runtime(host)}}
    host.configure({"runtimes": site})
    host.run("mv", CONFIG, "/etc/site.json", check=True)
    flags = ("--config-file", "/etc/site.json", "--default-runtime=site")
    host.start(*flags)

    host.wire()
    host.restart(*flags)

    assert (usable(host.container(**FIFTH)), len(creates(host))) == (FIFTH_NODES, 1)
    assert not host.path(CONFIG).exists() and doctor(host) == ["ok: it calls the hook"]


@only_new
@pytest.mark.parametrize("flag", ["--default-runtime=runc", "--add-runtime=fast=/usr/bin/crun"])
def test_flag_that_would_clash_with_the_file_stops_the_install(host, flag):
    host.start(flag)

    done = host.devhook("install", "docker")

    assert (done.returncode, flag in done.stderr) == (2, True), done.stderr
    assert not host.path(CONFIG).exists() and not host.path(SCRIPTS).exists()


@only_new
@pytest.mark.parametrize("text", ["", '\ufeff{\r\n\t"labels": ["a=\u00e9"],\r\n\t"runtimes": null\r\n}\r\n'])
def test_dockerd_starts_with_an_odd_file_after_install(host, text):
    host.write(CONFIG, text)

    host.devhook("install", "docker", check=True)
    host.start()

    assert usable(host.container(**FIFTH)) == FIFTH_NODES


def test_runtime_that_was_named_by_hand_goes_on_working(host):
    host.configure({"runtimes": {"devhook": {"path": f"{PROGRAM}-runtime"}}})
    host.start()
    assert doctor(host)[0].startswith("error")

    host.wire()

    for options in ([], ["--runtime=devhook"]):
        assert usable(host.container(*options, **FIFTH)) == FIFTH_NODES
    host.devhook("uninstall", "docker", check=True)
    host.restart()
    assert usable(host.container("--runtime=devhook", **FIFTH)) == FIFTH_NODES
