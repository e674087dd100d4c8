"""All that the agent asks of the Kubernetes API. The chart's RBAC allows no more."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from http import HTTPStatus
from typing import NamedTuple

from lightkube import ApiError, Client, KubeConfig
from lightkube.config.kubeconfig import SERVICE_ACCOUNT
from lightkube.models.core_v1 import EventSource, ObjectReference
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.apps_v1 import DaemonSet
from lightkube.resources.core_v1 import Event, Node
from lightkube.types import CascadeType

from devhook.agent.plugin import NAME, PodContainer
from devhook.errors import printable, shorten
from devhook.model import Json

CONDITION = "DevhookDeviceFault"
_MAX_MESSAGE = 1024


class Condition(NamedTuple):
    # "True", "False" or "Unknown".
    status: str
    reason: str
    message: str


class Cluster:
    def __init__(self, node: str, credentials: str | None) -> None:
        """Outside a pod, $KUBECONFIG has the credentials."""
        self._node, self._credentials = node, credentials or SERVICE_ACCOUNT

    def tell_pod(self, container: PodContainer, reason: str, message: str) -> None:
        pod = ObjectReference(
            apiVersion="v1", kind="Pod", namespace=container.namespace, name=container.pod, uid=container.uid
        )
        self._post(pod, container.namespace, reason, f"container {container.name}: {message}")

    def tell_node(self, reason: str, message: str) -> None:
        # `kubectl describe node` looks for a node's Events under its name in place of its uid.
        self._post(ObjectReference(kind="Node", name=self._node, uid=self._node), "default", reason, message)

    def set_condition(self, condition: Condition) -> None:
        with self._client() as client:
            status = client.get(Node.Status, self._node).status  # type: ignore[type-var]
            known = {(each.type, each.status) for each in (status and status.conditions) or ()}
        now = _now().isoformat()
        fields = {**condition._asdict(), "message": _fit(condition.message), "lastHeartbeatTime": now}
        self._patch(
            fields if (CONDITION, condition.status) in known else {**fields, "lastTransitionTime": now}
        )

    def remove_condition(self) -> None:
        self._patch({"$patch": "delete"})

    def is_being_deleted(self, daemon_set: str) -> bool:
        metadata = self._metadata(daemon_set)
        return metadata is None or metadata.deletionTimestamp is not None

    def delete(self, daemon_set: str, seconds: float) -> bool:
        """Whether its pods ended in that time."""
        namespace, _, name = daemon_set.partition("/")
        with self._client() as client, _unless(HTTPStatus.NOT_FOUND):
            client.delete(DaemonSet, name, namespace=namespace, cascade=CascadeType.FOREGROUND)
        deadline = time.monotonic() + seconds
        while self._metadata(daemon_set):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.5)
        return True

    def _metadata(self, daemon_set: str) -> ObjectMeta | None:
        namespace, _, name = daemon_set.partition("/")
        with self._client() as client, _unless(HTTPStatus.NOT_FOUND):
            return client.get(DaemonSet, name, namespace=namespace).metadata
        return None

    def _patch(self, fields: Json) -> None:
        with self._client() as client:
            client.patch(Node.Status, self._node, {"status": {"conditions": [{"type": CONDITION, **fields}]}})

    def _post(self, subject: ObjectReference, namespace: str, reason: str, message: str) -> None:
        """Its name follows from its text, so that neither a restarting pod nor a second agent repeats it."""
        text, now = _fit(message), _now()
        digest = hashlib.sha256(f"{subject.uid} {reason} {text}".encode()).hexdigest()[:20]
        event = Event(
            metadata=ObjectMeta(name=f"{NAME}.{digest}", namespace=namespace),
            involvedObject=subject,
            type="Warning",
            reason=reason,
            message=text,
            source=EventSource(component=NAME, host=self._node),
            count=1,
            firstTimestamp=now,
            lastTimestamp=now,
        )
        with self._client() as client, _unless(HTTPStatus.CONFLICT):
            client.create(event)

    def _client(self) -> Client:
        """Calls are rare, so each makes its own, with the credentials as they are then."""
        return Client(KubeConfig.from_env(self._credentials), field_manager=NAME)


@contextmanager
def _unless(status: HTTPStatus) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status.code != status:
            raise


def _fit(message: str) -> str:
    return shorten(printable(message), _MAX_MESSAGE)


def _now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)
