"""Whose a container is."""

from typing import Any, NamedTuple


class PodContainer(NamedTuple):
    namespace: str
    pod: str
    uid: str
    name: str

    @classmethod
    def of(cls, pod: Any, container: Any) -> "PodContainer":
        """From NRI's messages."""
        return cls(pod.namespace, pod.name, pod.uid, container.name)
