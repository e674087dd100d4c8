from contextlib import ExitStack

import pytest

from .cluster import Cluster

GRES = {"shared-adapters": ("gpu:4",), "gres-adapters": ("gpu:4", "nic:2")}


@pytest.fixture(scope="session")
def clusters():
    """Starts each kind of cluster when a test first wants it."""
    started = {}
    with ExitStack() as cleanup:

        def get(kind):
            if kind not in started:
                started[kind] = Cluster(cleanup, GRES[kind])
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
