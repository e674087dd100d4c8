import os
from contextlib import ExitStack

import pytest

from .cluster import Cluster

GPUS = {"gpu:4": "Name=gpu File=/dev/nvidia[0-3]\n"}
KINDS = {
    "shared-adapters": {"gres": GPUS},
    "gres-adapters": {"gres": GPUS | {"nic:2": "Name=nic File=/dev/infiniband/uverbs[0-1]\n"}},
    "two-sockets": {
        "gres": {
            "gpu:4": "".join(f"Name=gpu File=/dev/nvidia{n}\n" for n in (0, 2, 1, 3)),
            "nic:2": "".join(f"Name=nic File=/dev/infiniband/uverbs{n} Cores={n}\n" for n in (0, 1)),
        },
        "cpus": "CPUs=2 Sockets=2 CoresPerSocket=1 ThreadsPerCore=1",
        "task_plugins": "task/affinity,task/cgroup",
    },
}


@pytest.fixture(scope="session")
def clusters():
    """Starts each kind of cluster when a test first wants it."""
    started = {}
    with ExitStack() as cleanup:

        def get(kind):
            if kind not in started:
                started[kind] = Cluster(cleanup, **KINDS[kind])
            return started[kind]

        yield get


def lend(cluster):
    logs = [machine.path("/run/daemon.log") for machine in cluster.machines]
    sizes = [log.stat().st_size for log in logs]
    cluster.reset()
    yield cluster
    # pytest shows this when the test has failed.
    for machine, log, size in zip(cluster.machines, logs, sizes, strict=True):
        print(f"{machine.name}:\n{log.read_bytes()[size:].decode()}")


@pytest.fixture
def cluster(clusters):
    """Its adapters are no GRES, so every job may open them."""
    yield from lend(clusters("shared-adapters"))


@pytest.fixture
def gres_cluster(clusters):
    """Its jobs open only the adapters that they ask for with --gres=nic:N."""
    yield from lend(clusters("gres-adapters"))


@pytest.fixture
def socket_cluster(clusters):
    """Each adapter is near one core, and gres.conf lists the GPUs out of order."""
    if os.sched_getaffinity(0) != {0, 1}:
        pytest.skip("needs a machine with just two cores, to which Slurm binds the tasks")
    yield from lend(clusters("two-sockets"))
