from contextlib import ExitStack

import pytest

from devhook.samples import six_adapters

from .daemon import NEW, OLD, DockerHost


@pytest.fixture(params=[NEW, OLD])
def version(request):
    return request.param


@pytest.fixture
def simulate(version):
    """Makes a host whose dockerd has yet to be started."""
    with ExitStack() as cleanup:

        def make(sample=six_adapters):
            host = DockerHost(cleanup, sample(), version)
            # pytest shows this when the test has failed.
            cleanup.callback(lambda: print(host.log()[-4000:]))
            return host

        yield make


@pytest.fixture
def host(simulate):
    return simulate()
