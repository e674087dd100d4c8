import pytest

from tests.containers.conftest import simulate
from tests.support.tools import REPO, missing

__all__ = ["simulate"]


@pytest.fixture
def built():
    return lambda pattern: next((REPO / "dist").glob(pattern), None) or missing(f"dist/{pattern}")
