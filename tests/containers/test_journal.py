"""Warnings reach the host's logger, here a stand-in socket on the simulated machine."""

import os
import socket
import struct
from contextlib import suppress

import pytest

from tests.support.cases import QUIET_POLICY
from tests.support.oci import Bundle, usable

JOURNAL, SYSLOG = "/run/systemd/journal/socket", "/dev/log"
WARNS = {"MELLANOX_VISIBLE_DEVICES": "4", "NCCL_IB_HCA": "mlx5_0"}


@pytest.fixture
def listen(machine):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as logger:

        def at(path):
            machine.set_policy(QUIET_POLICY)
            machine.path(path).parent.mkdir(parents=True, exist_ok=True)
            machine.path(path).unlink(missing_ok=True)
            logger.bind(str(machine.path(path)))
            logger.settimeout(5)
            return logger

        yield at


def journal_fields(datagram):
    fields = {}
    while datagram:
        key, _, rest = datagram.partition(b"\n")
        (size,) = struct.unpack_from("<Q", rest)
        fields[key.decode()], datagram = rest[8 : 8 + size].decode(), rest[9 + size :]
    return fields


@pytest.mark.parametrize(
    ("env", "priority", "start", "about"),
    [
        (WARNS, "4", "devhook: warning: NCCL_IB_HCA", ("app-selection", "request", "NCCL_IB_HCA")),
        (
            {"MELLANOX_VISIBLE_DEVICES": "0"},
            "3",
            "devhook: refusing",
            ("device-node", "node", "0000:03:00.0 (mlx5_0)"),
        ),
    ],
)
def test_journal_gets_the_message_with_its_fields(machine, listen, env, priority, start, about):
    machine.path("/dev/infiniband/umad0").unlink()
    journal, bundle = listen(JOURNAL), Bundle(machine, **env).in_pod("hpc", "trainer").privileged()

    bundle.run()

    fields = journal_fields(journal.recv(65536))
    assert fields.pop("MESSAGE").startswith(start)
    assert tuple(fields.pop(f"DEVHOOK_{name}") for name in ("CHECK", "FAULT", "DEVICE")) == about
    assert (fields.pop("DEVHOOK_NAMESPACE"), fields.pop("DEVHOOK_POD")) == ("hpc", "trainer")
    assert (fields.pop("DEVHOOK_USER"), fields.pop("DEVHOOK_NODE")) == ("root", os.uname().nodename)
    assert fields == {"PRIORITY": priority, "SYSLOG_IDENTIFIER": "devhook", "CONTAINER_ID_FULL": bundle.name}


def test_journal_gets_a_refused_jobs_id(machine, listen, enroot_on):
    journal = listen(JOURNAL)
    machine.path(JOURNAL).chmod(0o666)

    enroot_on(machine).start(MELLANOX_VISIBLE_DEVICES="9", SLURM_JOB_ID="26")

    assert journal_fields(journal.recv(65536))["DEVHOOK_JOB"] == "26"


def test_syslog_gets_it_where_there_is_no_journal(machine, listen):
    syslog = listen(SYSLOG)

    Bundle(machine, **WARNS).run()

    assert syslog.recv(65536).startswith(b"<12>devhook: warning: NCCL_IB_HCA")


def test_logger_that_never_reads_does_not_hold_up_a_start(machine, listen):
    listen(JOURNAL)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as filler, suppress(BlockingIOError):
        filler.setblocking(False)
        while True:
            filler.sendto(b"x", str(machine.path(JOURNAL)))

    assert "uverbs4" in usable(Bundle(machine, **WARNS).run())
