import pytest

from tests.containers.conftest import podman_on, simulate
from tests.support.tools import REPO, missing

__all__ = ["podman_on", "simulate"]


@pytest.fixture
def built():
    return lambda pattern: next((REPO / "dist").glob(pattern), None) or missing(f"dist/{pattern}")
