import pytest

from tests.containers.conftest import simulate  # noqa: F401

from .hosts import install_driver, node


@pytest.fixture
def machine(request):
    machine = request.getfixturevalue("simulate")(node())
    install_driver(machine)
    return machine
