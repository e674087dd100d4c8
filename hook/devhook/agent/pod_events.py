"""The hook's records of warnings and refusals, as Events on their pods."""

import time
from collections.abc import Mapping

from devhook.agent.cluster import Cluster
from devhook.agent.pod_container import PodContainer
from devhook.errors import Problem
from devhook.model import Json
from devhook.records import stores
from devhook.records.messages import EVENT_SECONDS, REFUSALS, WARNINGS, name_at
from devhook.records.reading import read_records
from devhook.records.schemas import MESSAGE

_REASONS = {WARNINGS: "DeviceWarning", REFUSALS: "DeviceRefusal"}
DIRECTORIES = [f"{stores.ROOT_STORE}/{kind}" for kind in _REASONS]
_MAX_EVENTS = 8
_LONGEST_TURN = 60


class PodEvents:
    def __init__(self, cluster: Cluster, containers: Mapping[str, PodContainer]) -> None:
        self._cluster, self._containers = cluster, containers
        # The names of the records that have been read, and by those the Events that are yet to be posted.
        self._read: set[str] = set()
        self._unposted: dict[str, tuple[str, str, list[str]]] = {}

    def post_new(self) -> None:
        """What fails is tried again next time, and holds up no other namespace's."""
        self._read_new()
        failures: dict[str, Exception] = {}
        until = time.monotonic() + _LONGEST_TURN
        for name, (container_id, reason, messages) in list(self._unposted.items()):
            container = self._containers.get(container_id)
            if container and container.namespace not in failures:
                try:
                    while messages:
                        self._cluster.tell_pod(container, reason, messages[0])
                        del messages[0]
                    del self._unposted[name]
                except Exception as error:
                    failures[container.namespace] = error
            if time.monotonic() > until:
                raise TimeoutError("there are more than one turn can post")
        for failure in failures.values():
            raise failure

    def _read_new(self) -> None:
        # The cluster keeps an Event no longer, so an older record may have had one already.
        oldest = name_at(time.time_ns() - EVENT_SECONDS * 10**9)
        self._read = {name for name in self._read if name > oldest}
        self._unposted = {name: events for name, events in self._unposted.items() if name > oldest}
        for kind, reason in _REASONS.items():
            for record, _, name, _ in read_records(
                0, kind, MESSAGE, is_wanted=lambda n: n > oldest and n not in self._read
            ):
                self._read.add(name)
                self._unposted[name] = record["id"], reason, _messages(record)


def _messages(record: Json) -> list[str]:
    """A refusal with no problems, such as for a bad policy, is all in the kubelet's own Event."""
    problems = record["problems"]
    said = [
        Problem(each["subject"], each["problem"], each["remedy"], each.get("check", "set-up")).sentence()
        for each in problems[:_MAX_EVENTS]
    ]
    if len(problems) > _MAX_EVENTS:
        said.append(f"and {len(problems) - _MAX_EVENTS} more, which `devhook why` shows on the node")
    return said
