"""Warnings reach the host's logger, here a stand-in socket on the simulated machine."""

import socket
import struct
from contextlib import suppress

import pytest

from tests.support.oci import Bundle, usable

JOURNAL, SYSLOG = "/run/systemd/journal/socket", "/dev/log"
WARNS = {"MELLANOX_VISIBLE_DEVICES": "4", "NCCL_IB_HCA": "mlx5_0"}


@pytest.fixture
def listen(machine):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as logger:

        def at(path):
            machine.set_policy('[rdma]\nlow_memlock = "ignore"\n')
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
    ("env", "priority", "start"),
    [
        (WARNS, "4", "devhook: warning: NCCL_IB_HCA"),
        ({"MELLANOX_VISIBLE_DEVICES": "9"}, "3", "devhook: refusing"),
    ],
)
def test_journal_gets_the_message_with_its_priority_and_container(machine, listen, env, priority, start):
    journal, bundle = listen(JOURNAL), Bundle(machine, **env)

    bundle.run()

    fields = journal_fields(journal.recv(65536))
    assert fields.pop("MESSAGE").startswith(start)
    assert fields == {"PRIORITY": priority, "SYSLOG_IDENTIFIER": "devhook", "CONTAINER_ID_FULL": bundle.name}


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
