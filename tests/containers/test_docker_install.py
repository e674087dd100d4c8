"""`install docker`, as far as files tell. tests/docker has a real dockerd judge the result."""

import json
import os

import pytest

from tests.support.cases import FIFTH, FIFTH_NODES
from tests.support.machine import PROGRAM
from tests.support.oci import Bundle, refusal, usable
from tests.support.schemas import SCHEMAS, conforms

CONFIG, SCRIPTS = "/etc/docker/daemon.json", "/usr/local/libexec/devhook"
SHIM, STOCK = "io.containerd.runc.v2", f"{SCRIPTS}/docker-runc"
UNIT = "/usr/lib/systemd/system/docker.service"
WIRED = {"default-runtime": SHIM, "runtimes": {SHIM: {"path": STOCK}}}
OTHERS = {"log-opts": {"max-size": "10m"}, "labels": ["caf\u00e9=1"], "mtu": 9000}
FAST = {"path": "/usr/bin/crun", "runtimeArgs": ["--cgroup-manager", "cgroupfs"]}
UNSERVED = {"kata": {"runtimeType": "io.containerd.kata.v2"}, "gvisor": {"path": "/usr/bin/runsc"}}
BY_HAND = {"devhook": {"path": f"{PROGRAM}-runtime"}}


def in_front(name, entry=FAST, key="path"):
    return {name: entry | {key: f"{SCRIPTS}/docker-{name}"}}


# What the admin has, and what `install` makes of it.
CASES = {
    "none": (None, WIRED),
    "empty": ("", WIRED),
    "other keys": (json.dumps(OTHERS), OTHERS | WIRED),
    "Windows": ("\ufeff" + json.dumps(OTHERS, indent="\t").replace("\n", "\r\n"), OTHERS | WIRED),
    "nulls": ('{"runtimes": null, "default-runtime": "runc"}', WIRED),
    "own default": (
        json.dumps({"default-runtime": "fast", "runtimes": {"fast": FAST}}),
        {"default-runtime": "fast", "runtimes": in_front("fast")},
    ),
    "spare runtimes": (
        json.dumps({"runtimes": {"fast": {"Path": "crun"}, **UNSERVED, **BY_HAND}}),
        WIRED | {"runtimes": WIRED["runtimes"] | in_front("fast", {}, "Path") | UNSERVED | BY_HAND},
    ),
    "shim": (
        json.dumps({"default-runtime": "s", "runtimes": {"s": {"runtimeType": SHIM}}}),
        {
            "default-runtime": "s",
            "runtimes": {"s": {"runtimeType": SHIM, "options": {"BinaryName": f"{SCRIPTS}/docker-s"}}},
        },
    ),
    "dockerd's second name is taken": (
        json.dumps({"runtimes": {SHIM: FAST}}),
        {"default-runtime": "devhook-runc", "runtimes": in_front(SHIM) | {"devhook-runc": {"path": STOCK}}},
    ),
}


@pytest.fixture
def machine(machine):
    machine.run("sh", "-c", f"rm -rf /etc/docker /etc/default/docker {UNIT}* /etc/systemd/system/docker*")
    dockerd_is(machine, "28.5.2")
    return machine


def dockerd_is(machine, version):
    text = f"#!/bin/sh\n# A stand-in.\necho Docker version {version}, build 0\n"
    machine.write("/usr/local/sbin/dockerd", text, 0o755)


def settings(machine, path=CONFIG):
    return json.loads(machine.path(path).read_text("utf-8-sig"))


def edit(machine, **changes):
    machine.write(CONFIG, json.dumps(settings(machine) | changes))


def files(machine):
    paths = (
        path for top in ("/etc/docker", "/etc/devhook", SCRIPTS) for path in machine.path(top).rglob("*")
    )
    return {path: (path.lstat()[4:6], path.lstat().st_mode, path.read_bytes()) for path in paths}


def doctor(machine, *options):
    found = machine.json("doctor", *options)["findings"]
    return [f"{row['level']}: {row['finding']}" for row in found if row["subject"] == "docker"]


def stopped_container(machine, runtime, top="/var/lib/docker"):
    machine.write(f"{top}/containers/1/hostconfig.json", json.dumps({"Runtime": runtime}))
    machine.write(f"{top}/containers/1/config.v2.json", '{"State": {"Pid": 0}}')
    return f"{top}/containers"


def stops_install(machine, cause):
    before = files(machine)
    done = machine.devhook("install", "docker")
    assert (done.returncode, cause in done.stderr, files(machine)) == (2, True, before), done.stderr
    return done.stderr


@pytest.mark.parametrize("case", CASES)
def test_install_changes_only_the_runtimes_and_uninstall_puts_back_every_byte(machine, case):
    text, expected = CASES[case]
    if text is not None:
        os.chown(machine.path(machine.write(CONFIG, text, 0o640)), 7, 8)
    before = files(machine)
    assert doctor(machine)[0].startswith("error")
    planned = machine.json("install", "docker", "--dry-run")
    assert files(machine) == before and conforms(planned, SCHEMAS["install"])

    assert machine.json("install", "docker", check=True)["changes"] == planned["changes"]

    installed, path = files(machine), machine.path(CONFIG)
    assert settings(machine) == expected and doctor(machine) == ["ok: it calls the hook"]
    assert text is None or installed[path][:2] == before[path][:2]
    assert case != "Windows" or path.read_bytes().startswith('\ufeff{\r\n\t"log-opts"'.encode())
    assert machine.devhook("install", "docker", check=True).stdout == "nothing to change\n"
    assert "would remove" in machine.devhook("uninstall", "docker", "--dry-run").stdout
    assert files(machine) == installed
    machine.devhook("uninstall", "docker", check=True)
    assert files(machine) == before


def test_script_gives_all_or_nothing_through_the_admins_runtime(machine):
    machine.write(CONFIG, CASES["own default"][0])
    machine.devhook("install", "docker", check=True)
    script = f"{SCRIPTS}/docker-fast"

    def start(**env):
        bundle = Bundle(machine, **env)
        bundle.hooks, bundle.runtime[:1] = {}, [script, *FAST["runtimeArgs"]]
        return bundle.run()

    assert machine.run(script, "--version").stdout.startswith("crun")
    assert usable(start(**FIFTH)) == FIFTH_NODES
    assert "no such device" in refusal(start(MELLANOX_VISIBLE_DEVICES="4,9"))


def test_docker_is_checked_only_where_dockerd_is_or_when_asked_for(machine):
    assert machine.devhook("doctor", "--engine=docker").returncode == 1
    machine.path("/usr/local/sbin/dockerd").unlink()
    for path in ("/usr/bin/dockerd", "/usr/sbin/dockerd"):
        machine.path(path).unlink(missing_ok=True)

    assert doctor(machine) == [] and "plain runc" in doctor(machine, "--engine=docker")[0]
    assert "dockerd is not installed" in machine.devhook("install", "docker", check=True).stdout


@pytest.mark.parametrize("default", UNSERVED)
def test_default_that_no_hook_can_serve_stays_and_draws_a_warning(machine, default):
    machine.write(CONFIG, json.dumps({"default-runtime": default, "runtimes": {"fast": FAST, **UNSERVED}}))

    machine.devhook("install", "docker", check=True)

    assert settings(machine) == {"default-runtime": default, "runtimes": in_front("fast") | UNSERVED}
    assert [line.partition(",")[0] for line in doctor(machine)] == ["warning: its default runtime"]


def test_default_that_is_the_wrapper_already_needs_nothing(machine):
    machine.write(CONFIG, json.dumps({"default-runtime": "devhook", "runtimes": BY_HAND}))
    before = files(machine)

    machine.devhook("install", "docker", check=True)

    assert files(machine)[machine.path(CONFIG)] == before[machine.path(CONFIG)]
    assert doctor(machine) == ["ok: it calls the hook"] and not machine.path(SCRIPTS).exists()


def test_link_stays_a_link(machine):
    machine.write("/srv/work/site.json", "{}")
    machine.path("/etc/docker").mkdir()
    machine.path(CONFIG).symlink_to("/srv/work/site.json")

    machine.devhook("install", "docker", check=True)
    assert settings(machine, "/srv/work/site.json") == WIRED
    machine.devhook("uninstall", "docker", check=True)

    assert machine.path(CONFIG).is_symlink() and machine.path("/srv/work/site.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"debug": true,}', "not valid JSON"),
        ('{"mtu": NaN}', "NaN is no value"),
        ("{}".encode("utf-16"), "not in UTF-8"),
        ("[]", "object"),
        ('{"debug": true, "debug": false}', "debug is given twice"),
        ('{"runtimes": {"a": {"path": "x", "Path": "y"}}}', "runtimes.a: path is given twice"),
        ('{"runtimes": {"a": "/usr/bin/crun"}}', "runtimes.a"),
        ('{"runtimes": {"a": {"path": "x", "runtimeArgs": "--debug"}}}', "runtimes.a: runtimeArgs"),
        ('{"runtimes": {"runc": {"path": "/usr/bin/crun"}}}', "a runtime named runc"),
        ('{"default-runtime": "nvidia"}', "nvidia, is not among"),
        ('{"runtimes": {"a": {"path": "env", "runtimeArgs": ["A=1", "runc"]}}}', "told from a command"),
        (json.dumps({"runtimes": in_front("fast")}), "docker-fast is missing"),
    ],
)
def test_bad_file_is_explained_and_left_alone(machine, text, cause):
    machine.write(CONFIG, text)

    assert stops_install(machine, cause).count("\n") == 1
    assert doctor(machine)[0].startswith("error")


SERVICE = (
    "[Service]\nEnvironmentFile=-/etc/default/docker\nExecStart=/usr/sbin/dockerd -H fd:// $DOCKER_OPTS\n"
)
DROP_IN = "/etc/systemd/system/docker.service.d/site.conf"


@pytest.mark.parametrize(
    "written",
    [
        {UNIT: SERVICE, "/etc/default/docker": 'DOCKER_OPTS="--debug\n  @"\n'},
        {UNIT: SERVICE, DROP_IN: '[Service]\nEnvironment=A=1 "DOCKER_OPTS=--debug @"\n'},
        {UNIT: SERVICE, DROP_IN: "[Service]\nExecStart=\nExecStart=/usr/bin/dockerd \\\n# Ours.\n  @\n"},
        {"/etc/default/docker": "DOCKER_OPTS='@'\n"},
    ],
    ids=["variable file", "variable", "command", "no systemd"],
)
def test_flags_of_a_stopped_dockerd_are_heeded(machine, written):
    def start_with(flags):
        for path, text in written.items():
            machine.write(path, text.replace("@", flags))

    start_with("--default-runtime runc")
    stops_install(machine, "--default-runtime=runc")
    start_with("--add-runtime=fast=/usr/bin/crun")
    stops_install(machine, "--add-runtime=fast=")
    start_with("--config-file=/etc/site.json --default-runtime=fast")
    machine.write("/etc/site.json", json.dumps({"runtimes": {"fast": FAST}}))

    machine.devhook("install", "docker", check=True)

    assert settings(machine, "/etc/site.json") == {"runtimes": in_front("fast")}
    assert not machine.path(CONFIG).exists()


def test_flag_counts_only_while_it_is_in_force(machine):
    machine.write(UNIT, SERVICE)
    machine.write("/etc/default/docker", '#DOCKER_OPTS="--default-runtime=runc"\n')
    machine.devhook("install", "docker", check=True)

    machine.write("/etc/default/docker", 'DOCKER_OPTS="--default-runtime=runc"\n')
    assert "does not start with both" in doctor(machine)[0]
    machine.write(DROP_IN, "[Service]\nExecStart=\nExecStart=/usr/sbin/dockerd\n")
    assert doctor(machine) == ["ok: it calls the hook"]


def test_uninstall_keeps_what_others_have_changed_since(machine):
    machine.write(CONFIG, '{"mtu": 1500}')
    machine.devhook("install", "docker", check=True)
    edit(machine, mtu=9000, runtimes=WIRED["runtimes"] | {"fast": FAST})
    assert doctor(machine) == ["error: its runtime fast does not go through devhook-runtime"]
    machine.devhook("install", check=True)
    assert doctor(machine) == ["ok: it calls the hook"]
    edit(machine, debug=True)

    machine.devhook("uninstall", "docker", check=True)

    assert settings(machine) == {"mtu": 9000, "debug": True, "runtimes": {"fast": FAST}}
    assert list(files(machine)) == [machine.path(CONFIG)]


def test_renamed_runtime_keeps_its_program_when_another_takes_its_name(machine):
    machine.write(CONFIG, json.dumps({"runtimes": {"fast": FAST}}))
    machine.devhook("install", "docker", check=True)
    edit(machine, runtimes=WIRED["runtimes"] | {"old": in_front("fast")["fast"], "fast": {"path": "runc"}})

    machine.devhook("install", "docker", check=True)
    machine.devhook("uninstall", "docker", check=True)

    assert settings(machine) == {"runtimes": {"old": FAST, "fast": {"path": "runc"}}}


def test_file_that_was_deleted_does_not_come_back(machine):
    machine.write(CONFIG, '{"mtu": 1500}')
    machine.devhook("install", "docker", check=True)
    machine.path(CONFIG).unlink()

    for command in ("install", "uninstall"):
        machine.devhook(command, "docker", check=True)

    assert files(machine) == {}


def test_file_that_was_broken_since_stops_the_uninstall(machine):
    machine.devhook("install", "docker", check=True)
    machine.write(CONFIG, machine.path(CONFIG).read_text() + "}")
    before = files(machine)

    done = machine.devhook("uninstall", "docker")

    assert (done.returncode, f"{CONFIG}: not valid JSON" in done.stderr, files(machine)) == (2, True, before)


def test_renewal_mends_the_scripts_under_their_prefix(machine):
    machine.write(CONFIG, CASES["own default"][0])
    machine.devhook("install", "docker", "--prefix=/srv/work/opt", check=True)
    script = machine.path("/srv/work/opt/libexec/devhook/docker-fast")
    written = script.read_text()

    script.write_text(written.replace("[ ! -e /", "[ ! -e /gone/"))
    assert "/gone/" in doctor(machine)[0]
    machine.devhook("install", check=True)
    assert script.read_text() == written
    script.unlink()
    assert "docker-fast is missing" in doctor(machine)[0]
    machine.devhook("install", check=True)
    assert script.read_text() == written


@pytest.mark.parametrize("top", ["/var/lib/docker", "/srv/work/data", "/var/lib/docker/1000.1000"])
def test_name_that_an_older_dockers_containers_remember_stays_as_plain_runc(machine, top):
    dockerd_is(machine, "24.0.9")
    admins = {"data-root": top.removesuffix("/1000.1000")}
    machine.write(CONFIG, json.dumps(admins))
    before = files(machine)
    machine.devhook("install", "docker", check=True)
    containers = stopped_container(machine, settings(machine)["default-runtime"], top)
    dockerd_is(machine, "28.5.2")
    assert machine.devhook("install").stdout == "nothing to change\n"

    assert "keeps devhook-runc" in machine.devhook("uninstall", "docker", check=True).stdout

    plain = {"default-runtime": "runc", "runtimes": {"devhook-runc": {"path": "runc"}}}
    assert settings(machine) == admins | plain and machine.devhook("install").stdout == "nothing to change\n"
    machine.devhook("install", "docker", check=True)
    assert settings(machine)["runtimes"] == {SHIM: {"path": STOCK}, "devhook-runc": {"path": STOCK}}
    machine.run("rm", "-r", containers, check=True)
    machine.devhook("uninstall", "docker", check=True)
    assert files(machine) == before


def test_uninstall_keeps_a_script_that_another_file_names(machine):
    machine.devhook("install", "docker", check=True)
    machine.write("/etc/site.json", machine.path(CONFIG).read_text())
    machine.write("/etc/default/docker", "DOCKER_OPTS=--config-file=/etc/site.json\n")

    assert f"{STOCK} stays" in machine.devhook("uninstall", "docker", check=True).stdout

    assert machine.run(STOCK, "--version").stdout.startswith("runc")
    assert "devhook-runtime" not in machine.path(STOCK).read_text()
