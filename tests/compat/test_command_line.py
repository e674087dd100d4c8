"""The release's commands, flags and exit statuses."""

import pytest

from devhook.cli.parser import build_parser
from tests.support.machine import PROGRAM

from .fixtures import load
from .scenes import ENGINES

ON_A_HOST = ["--json", "--host FILE", "--policy FILE"]
# Each command with what it requires, and what may follow.
USAGE = {
    "list": [*ON_A_HOST, "--tree"],
    "plan A=1": [*ON_A_HOST, "B=2", "--user 1", "--user 1:2"],
    "doctor": [*ON_A_HOST, "--quiet", "--engine none", " ".join(f"--engine {name}" for name in ENGINES)],
    "check": [*ON_A_HOST, "--pid 1"],
    "why": ["--json", "ID"],
    "ps": ["--json"],
    "metrics": [*ON_A_HOST, "--textfile FILE", "--listen", "--listen 9479", "--idle-watts 9.5"],
    "snapshot": ON_A_HOST,
    "cdi --output DIR": [*ON_A_HOST, "--watch"],
    **{
        f"{verb} {engine}": ["--json", "--dry-run", "--prefix DIR"]
        for verb in ("install", "uninstall")
        for engine in ENGINES
    },
    **{f"schema {name}": [] for name in load("schemas.json")},
    "prestart": [*ON_A_HOST, "--state FILE", "--dry-run", "--cdi rdma=all", "--debug"],
    "enroot": ["--debug"],
}
SAMPLES = ("six-adapters", "dual-port", "gpu-node", "vgpu", "dgx2", "aws-p4d", "azure-ndv5")
STATUSES = {
    "--version": 0,
    "--help": 0,
    **{f"list --host {sample}": 0 for sample in SAMPLES},
    "plan MELLANOX_VISIBLE_DEVICES=0": 0,
    "doctor --quiet --engine none": 0,
    "plan MELLANOX_VISIBLE_DEVICES=9": 1,
    "doctor --quiet --engine crio": 1,
    "why": 1,
    "no-such-command": 2,
    "list --no-such-flag": 2,
    "list --host /no/such/file": 2,
    "plan MELLANOX_VISIBLE_DEVICES=0 --policy /etc/passwd": 2,
    "prestart --state /etc/passwd": 2,
}


@pytest.mark.source_only
@pytest.mark.parametrize("command", USAGE)
def test_command_takes_the_releases_flags(command):
    for rest in ("", *USAGE[command]):
        assert build_parser().parse_known_args(f"{command} {rest}".split())[1] == []


def test_exit_statuses_are_the_releases(machine):
    assert {line: machine.devhook(*line.split()).returncode for line in STATUSES} == STATUSES


def test_wrapper_finds_its_runtime_by_flag_or_link(machine):
    machine.run("sh", "-c", "mkdir -p /etc/devhook && ln -s /bin/echo /etc/devhook/runtime", check=True)

    assert machine.run(f"{PROGRAM}-runtime", "list").stdout == "list\n"
    assert machine.run(f"{PROGRAM}-runtime", "--devhook-runtime=/bin/false", "list").returncode == 1
