"""All that the agent asks of the Kubernetes API. The chart's RBAC allows no more."""

import hashlib
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any, NamedTuple

from lightkube import ApiError, Client, KubeConfig
from lightkube.config.kubeconfig import SERVICE_ACCOUNT
from lightkube.models.core_v1 import EventSource, ObjectReference
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.apps_v1 import DaemonSet
from lightkube.resources.core_v1 import ConfigMap, Event, Node
from lightkube.types import CascadeType, PatchType

from devhook.agent.pod_container import PodContainer
from devhook.errors import printable, shorten
from devhook.model import Json

NAME, CONDITION, TAINT = "devhook", "DevhookDeviceFault", "devhook.io/device-fault"
# Seconds without a call, where the server does not say how long, and at most.
_USUAL_PAUSE, _LONGEST_PAUSE = 1, 300
_MAX_MESSAGE = 1024


class Condition(NamedTuple):
    # "True", "False" or "Unknown".
    status: str
    reason: str
    message: str


class Cluster:
    def __init__(self, node: str, credentials: str | None) -> None:
        """Outside a pod, $KUBECONFIG has the credentials."""
        self.node, self._credentials = node, credentials or SERVICE_ACCOUNT
        self._paused_until = 0.0

    def tell_pod(self, container: PodContainer, reason: str, message: str) -> None:
        pod = ObjectReference(
            apiVersion="v1", kind="Pod", namespace=container.namespace, name=container.pod, uid=container.uid
        )
        self._post(pod, container.namespace, reason, f"container {container.name}: {message}")

    def tell_node(self, reason: str, message: str) -> None:
        # `kubectl describe node` looks for a node's Events under its name in place of its uid.
        self._post(ObjectReference(kind="Node", name=self.node, uid=self.node), "default", reason, message)

    def set_condition(self, condition: Condition) -> None:
        status = self._get_node(self.node).status
        known = {(each.type, each.status) for each in (status and status.conditions) or ()}
        now = _now().isoformat()
        fields = {**condition._asdict(), "message": _fit(condition.message), "lastHeartbeatTime": now}
        self._patch(
            fields if (CONDITION, condition.status) in known else {**fields, "lastTransitionTime": now}
        )

    def remove_condition(self) -> None:
        self._patch({"$patch": "delete"})

    def labels(self) -> dict[str, str]:
        return dict(self._get_node(self.node).metadata.labels or {})

    def is_tainted(self, node: str) -> bool:
        with _unless(HTTPStatus.NOT_FOUND):
            return any(taint.key == TAINT for taint in self._get_node(node).spec.taints or ())
        return False

    def set_taint(self, is_on: bool) -> None:
        """The list is replaced whole, so this fails if another has changed the node meanwhile."""
        node = self._get_node(self.node)
        taints = [taint.to_dict() for taint in node.spec.taints or () if taint.key != TAINT]
        taints += [{"key": TAINT, "effect": "NoSchedule"}] * is_on
        patch = {"metadata": {"resourceVersion": node.metadata.resourceVersion}, "spec": {"taints": taints}}
        with self._client() as client:
            client.patch(Node, self.node, patch, patch_type=PatchType.MERGE)

    def places(self, daemon_set: str) -> tuple[dict[str, str], str]:
        """Returns since when each tainted node has had its place, and the version of that list."""
        namespace, _, name = daemon_set.partition("/")
        with self._client() as client:
            found: Any = client.get(ConfigMap, f"{name}-tainted", namespace=namespace)
        return dict(found.data or {}), found.metadata.resourceVersion

    def change_places(self, daemon_set: str, changes: Mapping[str, str | None], version: str = "") -> None:
        """None frees a place. Given a version, this fails unless the list still has that."""
        namespace, _, name = daemon_set.partition("/")
        patch = {"metadata": {"resourceVersion": version} if version else {}, "data": changes}
        with self._client() as client:
            client.patch(ConfigMap, f"{name}-tainted", patch, namespace=namespace, patch_type=PatchType.MERGE)

    def agent_count(self, daemon_set: str) -> int:
        found = self._get_daemon_set(daemon_set)
        return int(found.status.desiredNumberScheduled) if found else 0

    def is_being_deleted(self, daemon_set: str) -> bool:
        found = self._get_daemon_set(daemon_set)
        return found is None or found.metadata.deletionTimestamp is not None

    def delete(self, daemon_set: str, seconds: float) -> bool:
        """Whether its pods ended in that time."""
        namespace, _, name = daemon_set.partition("/")
        with self._client() as client, _unless(HTTPStatus.NOT_FOUND):
            client.delete(DaemonSet, name, namespace=namespace, cascade=CascadeType.FOREGROUND)
        deadline = time.monotonic() + seconds
        while self._get_daemon_set(daemon_set):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.5)
        return True

    def _get_node(self, name: str) -> Any:
        with self._client() as client:
            return client.get(Node.Status, name)  # type: ignore[type-var]

    def _get_daemon_set(self, daemon_set: str) -> Any:
        namespace, _, name = daemon_set.partition("/")
        with self._client() as client, _unless(HTTPStatus.NOT_FOUND):
            return client.get(DaemonSet, name, namespace=namespace)
        return None

    def _patch(self, fields: Json) -> None:
        with self._client() as client:
            client.patch(Node.Status, self.node, {"status": {"conditions": [{"type": CONDITION, **fields}]}})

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
            source=EventSource(component=NAME, host=self.node),
            count=1,
            firstTimestamp=now,
            lastTimestamp=now,
        )
        with self._client() as client, _unless(HTTPStatus.CONFLICT):
            client.create(event)

    @contextmanager
    def _client(self) -> Iterator[Client]:
        """Calls are rare, so each makes its own, with the credentials as they are then.

        While the server is in trouble they fail at once, and no task makes another.
        """
        if time.monotonic() < self._paused_until:
            raise OSError("waiting for the API server")
        try:
            with Client(KubeConfig.from_env(self._credentials), field_manager=NAME) as client:
                yield client
        except Exception as error:
            self._paused_until = max(self._paused_until, time.monotonic() + _pause_after(error))
            raise


def _pause_after(error: Exception) -> int:
    if (response := getattr(error, "response", None)) is None:
        return _USUAL_PAUSE
    if response.status_code != HTTPStatus.TOO_MANY_REQUESTS and not response.is_server_error:
        return 0
    asked = response.headers.get("Retry-After", "")
    return min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else _USUAL_PAUSE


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
