"""`list`, `plan`, `doctor`, `cdi`, metrics and a real start say the same of every device."""

import contextlib
import json
import random
import re

import pytest

from devhook.families import all_checks
from devhook.samples import VGPU_UUIDS, gpu_node
from tests.support.driver import install_libraries, nvml_reports
from tests.support.machine import SimulatedMachine
from tests.support.oci import Bundle

ADJUSTABLE = {check.id for check in all_checks() if check.adjustable}
VARIABLES = {"rdma": "RDMA", "gpu": "NVIDIA", "mdev": "VFIO", "vfio": "VFIO"}
POLICY_LINES = [
    *(f'deny = ["{name}"]' for name in ("mlx5_0", "nvidia1", "0000:05:00.0", "0000:60:00.0")),
    *(f"rdma.{line}" for line in ('umad = "required"', 'issm = "never"', 'port_down = "refuse"')),
    *(f"vfio.{line}" for line in ("mdev = false", "passthrough = true")),
    'checks.link-degraded = "refuse"\nexpect.link_gbps = 200',
    'checks.addressing = "refuse"',
    "nvidia.libraries = false",
]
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
    host = gpu_node()
    for bdf in list(host.functions)[3:5]:
        host.remove(f"/proc/driver/nvidia/gpus/{bdf}"), host.remove(f"/sys/bus/pci/devices/{bdf}")
    del host.nvml[2:]
    host.mellanox("0000:c0:00.0", link_layer="Ethernet", management=())
    host.function("0000:05:00.0", "8086:56c0", "0x038000", "i915")
    host.mdev("0000:05:00.0", VGPU_UUIDS[0], "i915-1", "small", 70)
    host.vfio_device(host.function("0000:60:00.0", "8086:1521", "0x020000", "vfio-pci"), 9)
    for path in rng.sample([path for path in sorted(host.nodes) if "/dri/" not in path], rng.randint(0, 2)):
        if rng.random() < 0.5:
            del host.nodes[path]
        else:
            host.nodes[path]["major"] = 499
    spoiled = {"state": "1: DOWN", "rate": "100 Gb/sec (2X HDR)", "node_guid": "0000:0000:0000:0000"}
    for path in rng.sample([path for path in sorted(host.files) if path.rpartition("/")[2] in spoiled], 2):
        host.files[path] = spoiled[path.rpartition("/")[2]]
    if rng.random() < 0.3:
        del host.links[f"{rng.choice(sorted(host.functions.values()))}/driver"]
    return host


def random_policy(rng):
    lines = {line.partition(" ")[0]: line for line in rng.sample(POLICY_LINES, rng.randint(0, 4))}
    return "\n".join(lines.values())


def answers(machine, commands):
    if machine.build == "packaged":
        return [machine.json(*command) for command in commands]
    done = machine.run(machine.python, "-c", COMMANDS, stdin=json.dumps(commands), check=True)
    return list(map(json.loads, done.stdout.splitlines()))


def causes(problems):
    return {(problem["check"], problem["problem"]) for problem in problems}


@pytest.mark.parametrize("seed", range(10))
def test_commands_and_a_real_start_agree_on_every_device(seed):
    rng = random.Random(seed)
    host = random_host(rng)
    with contextlib.closing(SimulatedMachine(host)) as machine:
        machine.set_policy(random_policy(rng))
        install_libraries(machine), nvml_reports(machine, host)
        commands = [["list"], ["doctor", "--engine=none"], ["metrics"], ["cdi", "--output=/run/cdi"]]
        listing, doctor, metrics, cdi = answers(machine, commands)
        devices = listing["devices"]
        requests = [{f"{VARIABLES[d['kind']]}_VISIBLE_DEVICES": d["name"]} for d in devices]
        plans = answers(machine, [["plan", *map("=".join, request.items())] for request in requests])
        starts = [Bundle(machine, **request).run("true") for request in requests]
    errors = {(row["check"], row["finding"]) for row in doctor["findings"] if row["level"] == "error"}
    healthy = {
        m["labels"]["device"]: m["value"] for m in metrics["metrics"] if m["name"] == "devhook_device_healthy"
    }
    in_cdi = {name.partition("=")[2] for names in cdi["specs"].values() for name in names}

    assert len(devices) == 7
    assert errors == causes(fault for d in devices if d["status"] == "broken" for fault in d["faults"])
    for device, plan, start in zip(devices, plans, starts, strict=True):
        is_ok = device["status"] == "ok"
        assert is_ok == (not plan["problems"]) == (start.returncode == 0), (device, plan, start.stderr)
        assert causes(device["faults"]) <= causes(plan["problems"])
        assert all(problem["problem"] in start.stderr for problem in plan["problems"])
        assert healthy.get(device["name"]) == {"ok": 1, "broken": 0}.get(device["status"])
        # A spec has a device that only an adjustable check refuses, and its hook then runs that check.
        is_whole = all(fault["check"] in ADJUSTABLE for fault in device["faults"])
        assert (device["name"] in in_cdi) == (is_whole and device["kind"] != "gpu")
        if is_ok:
            warned = set(re.findall(r"\[([a-z-]+)\]$", start.stderr, re.MULTILINE)) - {"verbs-provider"}
            assert warned == {warning["check"] for warning in device["warnings"]}
