"""A real start and every command say the same, on random hosts, of every family and however it is given."""

import contextlib
import json
import random

import pytest

from devhook.families import FAMILIES, all_checks
from tests.support.driver import install_libraries, nvml_reports
from tests.support.every_family import KITS, QUIET, WAYS, bundle_with, host_with_every_family
from tests.support.machine import SimulatedMachine
from tests.support.oci import Bundle

ADJUSTABLE = {check.id for check in all_checks() if check.adjustable}
VARIABLES = {kind: family.variables[-1] for family in FAMILIES for kind in family.kinds}
POLICY_LINES = [
    *(f'deny = ["{name}"]' for name in ("mlx5_0", "nvidia0", "0000:05:00.0", "0000:60:00.0", "cxi0")),
    *(f"rdma.{line}" for line in ('umad = "required"', 'issm = "never"')),
    *(f"vfio.{line}" for line in ("mdev = false", "passthrough = true")),
    'checks.link-degraded = "refuse"\nexpect.link_gbps = 200',
    *(f'checks.{check} = "refuse"' for check in ("addressing", "port-down")),
    "nvidia.libraries = false",
]
SPOILED = {"state": "1: DOWN", "rate": "100 Gb/sec (2X HDR)", "node_guid": "0000:0000:0000:0000", "link": "0"}
# Several commands in one process, since most of each one's time is its imports.
COMMANDS = """
import contextlib, io, json, sys
from devhook.cli.parser import run
for arguments in json.load(sys.stdin):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        run([*arguments, "--json"])
    print(json.dumps(json.loads(output.getvalue())))
"""


def random_host(rng):
    host = host_with_every_family()
    host.vfio_device(host.function("0000:60:00.0", "8086:1521", "0x020000", "vfio-pci"), 9)
    for path in rng.sample(sorted(host.nodes), rng.randint(1, 4)):
        if rng.random() < 0.5:
            del host.nodes[path]
        else:
            host.nodes[path]["major"] = 499
    for path in rng.sample([path for path in sorted(host.files) if path.rpartition("/")[2] in SPOILED], 2):
        host.files[path] = SPOILED[path.rpartition("/")[2]]
    if rng.random() < 0.5:
        del host.links[f"{rng.choice(sorted(host.functions.values()))}/driver"]
    return host


def random_policy(rng):
    lines = {line.partition(" ")[0]: line for line in rng.sample(POLICY_LINES, rng.randint(0, 4))}
    return "\n".join(lines.values()) + "\n"


@pytest.fixture(params=range(8))
def scene(request):
    rng = random.Random(request.param)
    host = random_host(rng)
    with contextlib.closing(SimulatedMachine(host)) as machine:
        install_libraries(machine), nvml_reports(machine, host)
        yield machine, random_policy(rng), rng


def answers(machine, commands):
    if machine.build == "packaged":
        return [machine.json(*command) for command in commands]
    done = machine.run(machine.python, "-c", COMMANDS, stdin=json.dumps(commands), check=True)
    return list(map(json.loads, done.stdout.splitlines()))


def causes(problems):
    return {(problem["check"], problem["problem"]) for problem in problems}


def recorded(why):
    """Whether the start was refused, and then its problems, or else its warnings."""
    records = why["refusals"] or why["warnings"]
    return bool(why["refusals"]), causes(problem for record in records for problem in record["problems"])


def planned(plan):
    level = "refuse" if plan["problems"] else "warn"
    return bool(plan["problems"]), causes(each for each in plan["findings"] if each["level"] == level)


def test_commands_about_the_host_agree_with_a_start_that_names_each_device(scene):
    machine, policy, _ = scene
    machine.set_policy(QUIET + policy)
    commands = [["list"], ["doctor", "--engine=none"], ["metrics"], ["cdi", "--output=/run/cdi"]]
    listing, doctor, metrics, cdi = answers(machine, commands)
    devices = listing["devices"]
    requests = [{VARIABLES[d["kind"]]: d["name"]} for d in devices]
    bundles = [Bundle(machine, **request) for request in requests]
    statuses = [bundle.run("true").returncode for bundle in bundles]
    plans = answers(machine, [["plan", *map("=".join, request.items())] for request in requests])
    starts = answers(machine, [["why", bundle.name] for bundle in bundles])

    errors = {(row["check"], row["finding"]) for row in doctor["findings"] if row["level"] == "error"}
    healthy = {
        m["labels"]["device"]: m["value"] for m in metrics["metrics"] if m["name"] == "devhook_device_healthy"
    }
    in_cdi = {name.partition("=")[2] for names in cdi["specs"].values() for name in names}
    assert {VARIABLES[device["kind"]] for device in devices} == set(VARIABLES.values())
    assert errors == causes(fault for d in devices if d["status"] == "broken" for fault in d["faults"])
    for device, status, plan, start in zip(devices, statuses, plans, starts, strict=True):
        listed = device["status"] != "ok", causes(device["faults"] or device["warnings"])
        assert listed == planned(plan) == recorded(start) and bool(status) == listed[0], device
        assert healthy.get(device["name"]) == {"ok": 1, "broken": 0}.get(device["status"])
        # A spec has a device that only an adjustable check refuses, and its hook then runs that check.
        is_whole = all(fault["check"] in ADJUSTABLE for fault in device["faults"])
        assert (device["name"] in in_cdi) == (is_whole and device["kind"] != "gpu")


def dry_run(machine, bundle):
    state = json.dumps({"id": bundle.name, "bundle": bundle.directory})
    return ["prestart", "--dry-run", "--state", machine.write(f"{bundle.directory}/state.json", state)]


@pytest.mark.parametrize("family", KITS)
def test_dry_run_agrees_with_a_start_whoever_gives_the_device(scene, family):
    machine, policy, rng = scene
    for way in rng.sample(WAYS, 3):
        bundle = bundle_with(machine, family, way, policy)
        status = (bundle.through_wrapper() if rng.random() < 0.3 else bundle).run("true").returncode
        plan, start = answers(machine, [dry_run(machine, bundle), ["why", bundle.name]])

        assert planned(plan) == recorded(start) and bool(status) == bool(plan["problems"]), way


def test_check_agrees_with_the_start_of_a_pod_that_has_the_same_nodes(scene):
    machine, policy, _ = scene
    # A denied device refuses a variable that names it, and `check` knows of no variable.
    policy = "".join(
        line for line in policy.splitlines(keepends=True) if not line.startswith(("deny", "vfio"))
    )
    for family in KITS:
        pod = bundle_with(machine, family, "pod and variable", policy)
        is_refused = bool(pod.run("true").returncode)
        unhooked = bundle_with(machine, family, "--device", policy)
        unhooked.hooks = {}
        # What only shows is another matter.
        for directory in ("/sys/bus/pci/devices", *["/sys/class/infiniband"] * (family != "rdma")):
            unhooked.mounts.append({"destination": directory, "type": "tmpfs", "source": "tmpfs"})
        check, start = answers(machine, [["check", f"--pid={unhooked.start()}"], ["why", pod.name]])

        own = [each for each in check["problems"] if "mlx5_1" not in each["subject"]]
        opens = bool(check["usable"])
        assert (bool(own) or not opens) == is_refused, json.dumps((family, policy, check, start))
        assert not opens or causes(own or check["warnings"]) == recorded(start)[1]


def test_dry_run_applies_a_default(machine):
    machine.set_policy('defaults.MELLANOX_VISIBLE_DEVICES = "mlx5_4"')
    bundle = Bundle(machine)
    bundle.save()

    assert [device["name"] for device in machine.json(*dry_run(machine, bundle))["devices"]] == ["mlx5_4"]


def test_check_plan_and_doctor_all_fail_without_a_required_umad_node(machine):
    machine.set_policy('rdma.umad = "required"')
    machine.path("/dev/infiniband/umad4").unlink()

    for command in (["check"], ["plan", "MELLANOX_VISIBLE_DEVICES=4"], ["doctor", "--engine=none"]):
        done = machine.devhook(*command)
        assert done.returncode == 1 and "umad4 is missing" in done.stdout, command
