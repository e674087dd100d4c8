from contextlib import ExitStack

import pytest

from .chart import Chart
from .cluster import Cluster


@pytest.fixture(scope="session")
def release():
    with ExitStack() as cleanup:
        yield Chart(Cluster(cleanup))


@pytest.fixture
def chart(release):
    """As the last test left it, which saves an upgrade."""
    yield release
    # pytest shows this when the test has failed.
    print(release.cluster.kubectl("get", "pods,events", "--all-namespaces").stdout[-6000:])
    print(release.log(), *map(release.node.log, ("kubelet", "runtime")))
    release.cluster.remove_pods()


@pytest.fixture
def cluster(chart):
    return chart.cluster
