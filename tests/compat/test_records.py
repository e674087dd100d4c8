"""After an upgrade, `ps`, `why` and `metrics` show the records that the release left."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from tests.support.machine import USER

from . import scenes
from .fixtures import load, restore

FILES = load("records.json")
ROOTS_STORE, USERS_STORE = "/run/devhook", f"/run/user/{USER}/devhook"


@pytest.fixture
def machine(simulate):
    return scenes.with_driver(simulate(scenes.mig()), scenes.mig())


def records(directory):
    return [json.loads(saved["text"]) for path, saved in FILES.items() if path.startswith(f"{directory}/")]


def facts_of(pid):
    cgroups = dict(line.split(":", 2)[1:] for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    return {
        "pid": pid,
        "start_time": int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]),
        "mount_namespace": os.stat(f"/proc/{pid}/ns/mnt").st_ino,
        "cgroup": cgroups.get("devices") or cgroups[""],
    }


def put_back(machine, store, pid=None):
    """Leaves only the release's records in the store. Its grants are made out to `pid`."""
    shutil.rmtree(machine.path(store), ignore_errors=True)
    files = {}
    for path, saved in FILES.items():
        if pid and "/grants/" in path:
            facts = facts_of(pid)
            owner = f"job{facts['mount_namespace']}" if "/grants/job" in path else pid
            path = re.sub(r"(?<=/grants/)[^-]+", str(owner), path)
            saved = saved | {"text": json.dumps(json.loads(saved["text"]) | facts)}
        if f"{path}/".startswith(f"{store}/"):
            files[path] = saved
    restore(machine, files)


def samples(machine, name):
    return [sample for sample in machine.json("metrics")["metrics"] if sample["name"] == f"devhook_{name}"]


def named(devices):
    return sorted((device["kind"], device["name"], device["bdf"]) for device in devices)


@pytest.mark.parametrize(
    ("start", "store", "uid"),
    [(scenes.start_pod, ROOTS_STORE, 0), (scenes.start_job, USERS_STORE, USER)],
    ids=["pod", "job"],
)
def test_grant_shows_in_ps_and_metrics(machine, start, store, uid):
    pid = start(machine)
    put_back(machine, store, pid)
    (grant,) = records(f"{store}/grants")

    (shown,) = machine.json("ps", user=uid)["containers"]
    held = [sample["labels"] for sample in samples(machine, "container_device")]

    assert grant["labels"] and shown.items() >= {"id": grant["id"], "pid": pid, **grant["labels"]}.items()
    assert named(shown["devices"]) == named(grant["devices"])
    assert sorted((labels["container_id"], labels["uid"], labels["device"]) for labels in held) == sorted(
        (grant["id"], str(uid), device["name"]) for device in grant["devices"]
    )


@pytest.mark.parametrize("refusal", records(f"{ROOTS_STORE}/refusals"), ids=["first", "second"])
def test_refusal_shows_in_why(machine, refusal):
    put_back(machine, ROOTS_STORE)

    (shown,) = machine.json("why", refusal["id"], check=True)["refusals"]

    assert all(shown[key] == refusal[key] for key in ("id", "time", "message"))
    assert all(
        new.items() >= old.items() for old, new in zip(refusal["problems"], shown["problems"], strict=True)
    )
    assert refusal["problems"][0]["problem"] in machine.devhook("why", refusal["id"][:-1]).stdout


def test_count_of_refusals_goes_on_from_the_releases(machine):
    def total():
        return sum(sample["value"] for sample in samples(machine, "refusals_total"))

    put_back(machine, ROOTS_STORE)
    assert total() == 2

    scenes.refuse(machine)
    assert total() == 3


def test_idle_power_is_remembered_for_a_gpu_that_is_now_busy(machine):
    scenes.load_gpu(machine, os.getpid())
    assert samples(machine, "gpu_idle_power_estimate_watts") == []

    put_back(machine, ROOTS_STORE)

    assert [sample["value"] for sample in samples(machine, "gpu_idle_power_estimate_watts")] == [
        scenes.IDLE_WATTS
    ]
