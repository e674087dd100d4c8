"""A family that is one file and one registration is found by every route and command."""

import json

import pytest

from devhook.samples.builder import SimulatedHost
from tests.support.enroot import Enroot
from tests.support.machine import GUARD
from tests.support.oci import Bundle, refusal
from tests.support.tools import REPO

# The packaged build loads no module from outside itself.
pytestmark = pytest.mark.source_only

MAJOR = 509
# Where the kernel has no driver, getting as far as "No such device" is what opening means.
TOYS = """for n in /dev/toy*; do (: <>$n) 2>&1 | grep -q "No such device" && echo ${n#/dev/}; done; true"""


@pytest.fixture
def machine(simulate, request):
    host = SimulatedHost()
    for number in range(getattr(request, "param", 2)):
        entry = host.function(f"0000:1{number:x}:00.0", "1234:0001", "0x120000", "toy") + f"/toy/toy{number}"
        host.write(entry, dev=f"{MAJOR}:{number}", celsius=40 + 50 * number)
        host.link(f"/sys/class/toy/toy{number}", entry)
        host.node(f"/dev/toy{number}", MAJOR, number)
    host.write("/sys/class/misc/toyctl", dev=f"{MAJOR}:99")
    host.node("/dev/toyctl", MAJOR, 99)
    machine = simulate(host)
    (site,) = machine.path("/srv/venv").glob("lib/*/site-packages")
    (site / "toy_family.py").write_text((REPO / "tests/standins/toy_family.py").read_text())
    (site / "toy.pth").write_text("import toy_family\n")
    return machine


def installed_guard(machine, engine, path):
    machine.devhook("install", engine)
    return machine.path(path).read_text()


@pytest.fixture
def with_guard(machine):
    machine.write(GUARD, installed_guard(machine, "podman", "/usr/local/libexec/devhook/oci-hook"), 0o755)


@pytest.mark.usefixtures("with_guard")
@pytest.mark.parametrize("route", ["hook", "wrapper"])
def test_container_gets_a_whole_toy_or_is_refused(machine, route):
    bundle = Bundle(machine, TOY_DEVICES="10:00.0")
    if route == "wrapper":
        bundle.through_wrapper()

    assert bundle.run(TOYS).stdout.split() == ["toy0", "toyctl"]
    machine.path("/dev/toyctl").unlink()
    assert "(toyctl is missing)" in refusal(bundle.run(TOYS))


@pytest.mark.parametrize("machine", [16], indirect=True)
def test_index_is_the_number_in_its_name(machine):
    assert [device["name"] for device in machine.json("plan", "TOY_DEVICES=2,10")["devices"]] == [
        "toy2",
        "toy10",
    ]


def test_all_leaves_out_a_toy_that_the_cgroup_denies(machine):
    snapshot = json.loads(machine.devhook("snapshot", check=True).stdout)
    snapshot["nodes"]["/dev/toy0"]["denied"] = "cgroup"
    host = machine.write("/srv/work/host.json", json.dumps(snapshot))

    assert [each["name"] for each in machine.json("plan", "--host", host, "TOY_DEVICES=all")["devices"]] == [
        "toy1"
    ]
    assert "outside this job's cgroup" in machine.devhook("plan", "--host", host, "TOY_DEVICES=0").stdout


def test_enroot_job_gets_it_through_the_installed_guard(machine):
    enroot = Enroot(machine)
    enroot.add_hook("99-devhook.sh", installed_guard(machine, "enroot", "/etc/enroot/hooks.d/99-devhook.sh"))

    done = enroot.start(TOYS, TOY_DEVICES="1", ENROOT_RESTRICT_DEV="y")

    assert done.stdout.split() == ["toy1", "toyctl"] and "it is at 90 degrees" in done.stderr


@pytest.mark.usefixtures("with_guard")
def test_toy_that_others_gave_is_checked_and_recorded(machine):
    pid = Bundle(machine).grant("/dev/toy0", "/dev/toyctl").start()

    assert [device["name"] for device in machine.json("ps")["containers"][0]["devices"]] == ["toy0"]
    assert machine.json("check", "--pid", pid)["usable"] == ["/dev/toy0"]
    assert "/dev/toyctl is missing" in Bundle(machine).grant("/dev/toy0").run("true").stderr
    denied = Bundle(machine).grant("/dev/toy0", "/dev/toyctl", rule=False).start()
    assert "/dev/toy0: it is there, but does not open" in machine.devhook("check", "--pid", denied).stdout


def test_commands_show_it_and_policy_holds(machine):
    machine.set_policy('[toy]\nmax_celsius = 60\n[checks]\ntoy-too-hot = "refuse"\n')

    assert [(d["name"], d["status"]) for d in machine.json("list")["devices"]] == [
        ("toy0", "ok"),
        ("toy1", "broken"),
    ]
    assert "0000:10:00.0" in machine.devhook("list").stdout
    assert "Toy toy0" in machine.devhook("list", "--tree").stdout
    assert [n["path"] for n in machine.json("plan", "TOY_DEVICES=0")["nodes"]] == ["/dev/toy0", "/dev/toyctl"]
    assert [p["check"] for p in machine.json("plan", "TOY_DEVICES=all")["problems"]] == ["toy-too-hot"]
    assert "(toy1): it is at 90 degrees" in machine.devhook("doctor", "--quiet", "--engine=none").stdout
    assert (
        'devhook_device_healthy{bdf="0000:11:00.0",device="toy1",kind="toy"} 0'
        in machine.devhook("metrics").stdout
    )
    assert "toy" in json.loads(machine.devhook("schema", "policy").stdout)["properties"]


def test_snapshot_replays_it(machine):
    snapshot = machine.write("/srv/work/host.json", machine.devhook("snapshot", check=True).stdout)

    for command in (["list"], ["plan", "TOY_DEVICES=all"]):
        assert machine.json(*command, "--host", snapshot) == machine.json(*command)
    assert machine.json("list", "--host", snapshot)["devices"][1]["warnings"]


def test_cdi_spec_has_it_with_a_hook_that_verifies_it(machine):
    machine.devhook("cdi", "--output=/run/cdi", check=True)
    spec = json.loads(machine.path("/run/cdi/devhook.io-toy.json").read_text())
    edits = spec["devices"][0]["containerEdits"]

    def start(nodes):
        bundle = Bundle(machine).grant(*(node["path"] for node in nodes))
        bundle.hooks = {"createRuntime": edits["hooks"]}
        return bundle.run(TOYS)

    assert [device["name"] for device in spec["devices"]] == ["toy0", "toy1", "all"]
    assert start(edits["deviceNodes"]).stdout.split() == ["toy0", "toyctl"]
    assert "toyctl is missing" in refusal(start(edits["deviceNodes"][:1]))


def test_all_refuses_for_a_card_with_no_driver_or_fewer_than_expected(machine):
    machine.set_policy("expect.toy = 2")
    machine.run("rm", "/sys/class/toy/toy1", "/sys/bus/pci/devices/0000:11:00.0/driver", check=True)

    problems = machine.json("plan", "TOY_DEVICES=all")["problems"]

    assert sorted(problem["check"] for problem in problems) == ["broken-device", "expect"]


def test_nodes_in_a_directory_of_their_own_are_given_and_the_others_hidden(machine):
    (site,) = machine.path("/srv/venv").glob("lib/*/site-packages")
    source = (site / "toy_family.py").read_text().replace("shared=", 'node_directory="/dev/toys", shared=')
    (site / "toy_family.py").write_text(source)
    machine.run("sh", "-c", "mkdir /dev/toys; mv /dev/toy[01] /dev/toys", check=True)
    enroot = Enroot(machine)
    enroot.add_hook("99-devhook.sh", installed_guard(machine, "enroot", "/etc/enroot/hooks.d/99-devhook.sh"))

    assert [enroot.start("ls /dev/toys", TOY_DEVICES=value).stdout for value in ("0", "none")] == [
        "toy0\n",
        "",
    ]
