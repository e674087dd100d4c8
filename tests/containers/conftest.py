import fcntl

import pytest

from devhook.samples import six_adapters
from tests.support.enroot import Enroot
from tests.support.machine import SimulatedMachine
from tests.support.podman import Podman


@pytest.fixture
def simulate(request):
    """Makes a simulated host, by default the one with six adapters."""

    def make(host=None, cgroup_version=None, build=None):
        machine = SimulatedMachine(host or six_adapters(), cgroup_version, build)
        request.addfinalizer(machine.close)
        return machine

    return make


@pytest.fixture
def machine(simulate):
    return simulate()


@pytest.fixture
def podman_on(request):
    def make(*arguments, **options):
        podman = Podman(*arguments, **options)
        request.addfinalizer(podman.close)
        return podman

    return make


@pytest.fixture(params=["stand-in", "real"])
def enroot_on(request):
    return lambda machine: Enroot(machine, request.param)


@pytest.fixture
def process_table():
    """For tests that start or look for a program by its name, which every simulated host would see.

    Name it before `simulate`, so that it is held until the host's programs have ended.
    """
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
