"""The hook's records of warnings and refusals, as Events on their pods."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

from devhook.agent.cluster import Cluster
from devhook.agent.plugin import PodContainer
from devhook.errors import Problem
from devhook.model import Json
from devhook.records import stores
from devhook.records.messages import REFUSALS, WARNINGS
from devhook.records.reading import read_records
from devhook.records.schemas import MESSAGE

_REASONS = {WARNINGS: "DeviceWarning", REFUSALS: "DeviceRefusal"}
DIRECTORIES = [f"{stores.ROOT_STORE}/{kind}" for kind in _REASONS]
# The cluster keeps an Event for an hour, so an older record may have had one already.
_MAX_AGE = timedelta(hours=1)
_MAX_EVENTS = 8


class PodEvents:
    def __init__(self, cluster: Cluster, containers: Mapping[str, PodContainer]) -> None:
        self._cluster, self._containers = cluster, containers
        self._posted: set[tuple[str, str]] = set()

    def post_new(self) -> None:
        """What fails is tried again next time, and holds up no other pod's."""
        oldest = (datetime.now(UTC) - _MAX_AGE).isoformat()
        recent = {
            (record["id"], record["time"]): (reason, record)
            for kind, reason in _REASONS.items()
            for record, *_ in read_records(0, kind, MESSAGE)
            if record["time"] > oldest
        }
        self._posted &= recent.keys()
        failure = None
        for key, (reason, record) in recent.items():
            if key not in self._posted and (container := self._containers.get(record["id"])):
                try:
                    for message in _messages(record):
                        self._cluster.tell_pod(container, reason, message)
                    self._posted.add(key)
                except Exception as error:
                    failure = error
        if failure:
            raise failure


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
