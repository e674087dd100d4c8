"""The guest's hardware. Each fixture takes away what it added, even if it fails half-way."""

from functools import partial

import pytest

from tests.support.machine import Machine

from ..lab import layout
from ..lab.tools import run
from . import pci, rdma, vfio

MDEV_UUIDS = ("aaaaaaaa-0000-4000-8000-000000000001", "bbbbbbbb-0000-4000-8000-000000000002")


@pytest.fixture(autouse=True)
def boot(request) -> str:
    """The name of the running boot, such as "6.1-v2"."""
    return request.param


@pytest.fixture
def machine(tmp_path):
    """The guest, with the hook installed and no policy."""
    guest = Machine(tmp_path)
    guest.install()
    guest.set_policy("")
    yield guest
    guest.close()


@pytest.fixture
def hcas(request) -> rdma.StandinHcas:
    """Binds the stand-in adapter to the functions in HCA_FUNCTIONS. None is bound at first."""
    adapters = rdma.StandinHcas()
    request.addfinalizer(adapters.unbind_all)
    return adapters


@pytest.fixture
def rxes(request) -> list[rdma.Rxe]:
    """Two Soft-RoCE devices on separate subnets. Each can talk to itself."""
    devices = []
    for number, address in enumerate(["192.0.2.1", "198.51.100.1"]):
        name, netdev = f"rxe{number}", f"roce{number}"
        request.addfinalizer(partial(rdma.remove_rxe, name, netdev))
        devices.append(rdma.add_rxe(name, netdev, address))
    return devices


@pytest.fixture
def exclusive_netns(request) -> None:
    """Each RDMA device belongs to one network namespace. Afterwards, deletes those of `ip netns`.

    The mode only changes while there is a single namespace: list this before fixtures that add one.
    """
    pci.load(*rdma.CORE_MODULES)
    rdma.set_netns_mode("exclusive")
    request.addfinalizer(partial(rdma.set_netns_mode, "shared"))
    request.addfinalizer(partial(run, "ip", "-all", "netns", "delete"))


@pytest.fixture
def vfio_device(request) -> vfio.VfioDevice:
    """LONE_FUNCTION on vfio-pci, alone in its group."""
    request.addfinalizer(partial(pci.unbind, layout.LONE_FUNCTION))
    return vfio.bind_vfio(layout.LONE_FUNCTION)


@pytest.fixture
def unviable_vfio_device(request) -> vfio.VfioDevice:
    """SHARED_FUNCTION on vfio-pci, grouped with SHARED_SIBLING on virtio-pci. Tests may rebind both."""
    request.addfinalizer(partial(pci.bind, layout.SHARED_SIBLING, "virtio-pci"))
    request.addfinalizer(partial(pci.unbind, layout.SHARED_FUNCTION))
    return vfio.bind_vfio(layout.SHARED_FUNCTION)


@pytest.fixture
def mdevs(request) -> list[vfio.VfioDevice]:
    """Two mediated devices under MDEV_PARENT, each in a group of its own."""
    request.addfinalizer(vfio.remove_mdevs)
    return [vfio.add_mdev(uuid) for uuid in MDEV_UUIDS]
