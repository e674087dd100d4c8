from tests.containers.conftest import machine, podman_on, simulate

__all__ = ["machine", "podman_on", "simulate"]
