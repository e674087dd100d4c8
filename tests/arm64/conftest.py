from tests.containers.conftest import simulate

__all__ = ["simulate"]
