"""The monitor as its systemd service, against a real kernel's events, sysfs and log."""

import shutil
import time
from pathlib import Path

import pytest

from devhook.host import Host
from devhook.install.monitor_unit import NAME
from tests.support.machine import PROGRAM
from tests.support.tools import REPO
from tests.support.waiting import eventually

from ..lab.layout import HCA_FUNCTIONS
from ..lab.tools import run
from . import pci
from .containers import container

RECORD, NOTICES = Path("/run/devhook/health.json"), Path("/run/devhook/warnings")
pytestmark = pytest.mark.boots("6.12-v2")


@pytest.fixture
def monitor(machine, hcas, rxes):
    devices = [hcas.bind(bdf) for bdf in HCA_FUNCTIONS]
    unit = Path("/run/systemd/system", NAME)
    # The guest has none of the targets that a service waits for by default.
    unit.write_text((REPO / "hook/devhook/install" / NAME).read_text() + "[Unit]\nDefaultDependencies=no\n")
    assert f"ExecStart={PROGRAM} monitor" in unit.read_text()
    run("systemctl", "daemon-reload"), run("systemctl", "start", NAME)
    eventually(lambda: RECORD.exists() and all(each.name in RECORD.read_text() for each in devices), "a look")
    yield devices
    run("systemctl", "stop", NAME)
    RECORD.unlink(), unit.unlink()
    shutil.rmtree("/run/devhook/monitor"), shutil.rmtree("/var/lib/devhook")


def seconds_until_told(holder, text, cause):
    """Until the holder's notice is there. The record that the next start reads is written before it."""
    started = time.monotonic()
    cause()

    def is_told():
        records = (path.read_text() for path in NOTICES.glob("*.json"))
        return any(
            holder.name in record and "during this job" in record and text in record for record in records
        )

    eventually(is_told, text)
    print(f"{text}: {time.monotonic() - started:.1f} s")
    return time.monotonic() - started


def test_lost_function_and_dead_link_reach_their_holders_and_the_next_start(machine, rxes, monitor):
    lost, rxe = monitor[0], rxes[0]
    holder = container(machine, RDMA_VISIBLE_DEVICES=f"{lost.bdf},{rxe.name}")
    holder.start()

    assert seconds_until_told(holder, "not active", lambda: run("ip", "link", "set", rxe.netdev, "down")) < 5
    done = container(machine, RDMA_VISIBLE_DEVICES="all").run("true")
    assert done.returncode == 0 and f"{rxe.name}: its port 1 is not active" in done.stderr

    try:
        remove = pci.sysfs(lost.bdf) / "remove"
        assert seconds_until_told(holder, lost.bdf, lambda: remove.write_text("1")) < 5
        done = container(machine, RDMA_VISIBLE_DEVICES="all").run("true")
        assert done.returncode != 0 and f"{lost.bdf} ({lost.name}): it has left the PCI bus" in done.stderr
    finally:
        (pci.BUS / "rescan").write_text("1")

    pci.bind(lost.bdf, "standin_hca"), run("ip", "link", "set", rxe.netdev, "up")
    eventually(lambda: "not active" not in RECORD.read_text(), "the link")
    done = container(machine, RDMA_VISIBLE_DEVICES="all").run("true")
    assert done.returncode == 0 and "port-down" not in done.stderr and "device-lost" not in done.stderr


def test_only_the_kernels_own_lines_are_read_from_its_log():
    Path("/dev/kmsg").write_text("<4>Linux version forged\n")

    lines = Host().kernel_log(r"Linux version (\S+)")

    assert [line[1].startswith("6.12") for _, _, line in lines] == [True]
