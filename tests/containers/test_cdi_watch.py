"""`cdi --watch` on a host whose events never pause."""

import time

from tests.support.machine import PROGRAM

SEND_EVENTS = r"""
import socket, struct, time
event = b"change@/x\0ACTION=change\0DEVPATH=/x\0SUBSYSTEM=infiniband_mad\0SEQNUM=1\0"
sender = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 15)
while True:
    sender.sendto(struct.pack("IHHII", 16 + len(event), 16, 1, 0, 0) + event, (0, 0))
    print("sent", flush=True)
    time.sleep(0.1)
"""


def test_specs_are_rewritten_under_a_steady_stream_of_events(machine):
    spec = machine.path("/run/cdi/devhook.io-rdma.json")
    # In a network namespace of its own, so that the events reach nothing else.
    watcher = machine.spawn("unshare", "--net", PROGRAM, "cdi", "--output=/run/cdi", "--watch")
    try:
        assert "6 devices" in watcher.stdout.readline()
        sender = machine.spawn(
            "nsenter", "--net", f"--target={watcher.pid}", machine.python, "-c", SEND_EVENTS
        )
        assert sender.stdout.readline() == "sent\n"
        machine.path("/dev/infiniband/umad4").unlink()
        deadline = time.monotonic() + 10
        while "mlx5_4" in spec.read_text() and time.monotonic() < deadline:
            time.sleep(0.05)
        assert sender.poll() is None
    finally:
        for process in machine.background:
            process.terminate()

    assert "mlx5_4" not in spec.read_text()


def test_specs_follow_the_policy_and_a_nodes_mode_with_no_device_event(machine):
    spec = machine.path("/run/cdi/devhook.io-rdma.json")
    watcher = machine.spawn("unshare", "--net", PROGRAM, "cdi", "--output=/run/cdi", "--watch")
    try:
        assert "6 devices" in watcher.stdout.readline()
        machine.set_policy('deny = ["mlx5_4"]')
        assert "5 devices" in watcher.stdout.readline()
        machine.path("/dev/infiniband/umad0").chmod(0o641)
        assert "5 devices" in watcher.stdout.readline()
    finally:
        watcher.terminate()

    assert "mlx5_4" not in spec.read_text() and f'"fileMode": {0o641}' in spec.read_text()
