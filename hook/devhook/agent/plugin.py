"""The NRI plugin: one connection to the runtime after another, and the answers to its calls."""

import socket
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from devhook.agent.adjustment import adjustment, hook_only
from devhook.agent.log import log
from devhook.agent.messages import NRI
from devhook.agent.validator import hook_ban
from devhook.agent.wire import Call, Wire
from devhook.errors import BadInput, Problem, explain
from devhook.model.checks import SET_UP
from devhook.records.agents import ban_finding, presence

# Last among the plugins, to see the devices, variables and limits that the others add.
NAME, INDEX = "devhook", "99"
_ON_CONTAINER_CREATION = 8
_REMEMBERED = 4096


class PodContainer(NamedTuple):
    namespace: str
    pod: str
    uid: str
    name: str


class Plugin:
    def __init__(
        self, socket_path: str, command: list[str], take_over: Callable[[], None] | None = None
    ) -> None:
        """`command` is how the runtime is to run devhook. `take_over` is called once it first answers."""
        self._socket_path, self._command, self._take_over = socket_path, command, take_over
        # By id. A refused container is gone before its record is read, so they lapse only by age.
        self.containers: OrderedDict[str, PodContainer] = OrderedDict()
        self.is_connected = False
        # Why the runtime would reject the hook, as a sentence for the admin.
        self.ban = ""
        self._wire: Wire | None = None
        self._pods: dict[str, Any] = {}
        self._serving, self._stopped = threading.Lock(), False

    def is_ready(self) -> bool:
        return self.is_connected and not self.ban

    def serve(self) -> None:
        """Returns when the runtime hangs up."""
        with self._serving, ExitStack() as until_hung_up:
            if self._stopped:
                return
            wire = self._wire = Wire(self._connect(until_hung_up))
            until_hung_up.callback(self._forget_runtime)
            wire.register(NRI.Registration(name=NAME, index=INDEX))
            for call in wire.calls():
                wire.answer(call, self._answer(call, wire, until_hung_up))
            log.info("disconnected, so containers start unchecked")

    def stop(self) -> None:
        self._stopped = True
        while not self._serving.acquire(timeout=0.05):
            if self._wire:
                self._wire.hang_up()
        self._serving.release()

    def _forget_runtime(self) -> None:
        self.is_connected, self.ban = False, ""

    def _connect(self, stack: ExitStack) -> socket.socket:
        connection = stack.enter_context(socket.socket(socket.AF_UNIX))
        try:
            connection.connect(self._socket_path)
        except OSError as error:
            raise BadInput(
                f"{self._socket_path}: {explain(error)}; the runtime is down, or does not have NRI turned on"
            ) from None
        return connection

    def _answer(self, call: Call, wire: Wire, until_hung_up: ExitStack) -> bytes:
        """Never an error, which would fail the container's creation."""
        try:
            match call.method:
                case "Configure":
                    configuration = NRI.Configuration.FromString(call.payload)
                    self._announce(configuration, wire, until_hung_up)
                    answer = NRI.Subscription(events=_ON_CONTAINER_CREATION)
                case "Synchronize":
                    answer = self._catch_up(NRI.Snapshot.FromString(call.payload))
                case "CreateContainer":
                    answer = NRI.CreationAnswer(adjust=self._adjust(call.payload, wire))
                    if self.ban:
                        answer.adjust.ClearField("hooks")
                case _:
                    return b""
            return bytes(answer.SerializeToString())
        except Exception as error:
            log.error("cannot answer the runtime", call=call.method, error=repr(error))
            return b""

    def _announce(self, configuration: Any, wire: Wire, until_hung_up: ExitStack) -> None:
        log.info("connected", runtime=configuration.runtime, version=configuration.version)
        if key := hook_ban(configuration.runtime, wire.runtime_pid):
            self.ban = Problem(*ban_finding(configuration.runtime, key)[1:4], SET_UP.id).sentence()
            log.error(self.ban)
        until_hung_up.enter_context(presence(configuration.runtime))
        if self._take_over:
            self._take_over()
            self._take_over = None

    def _catch_up(self, snapshot: Any) -> Any:
        """A large node's pods and containers come in several parts."""
        self._pods |= {pod.id: pod for pod in snapshot.pods}
        for container in snapshot.containers:
            if pod := self._pods.get(container.pod_id):
                self._remember(pod, container)
        if not snapshot.more:
            self._pods, self.is_connected = {}, True
        return NRI.SnapshotAnswer(more=snapshot.more)

    def _adjust(self, payload: bytes, wire: Wire) -> Any:
        try:
            creation = NRI.Creation.FromString(payload)
            self._remember(creation.pod, creation.container)
            return adjustment(creation.pod, creation.container, self._command, wire.runtime_pid)
        except Exception as error:
            log.error("cannot tell what a container has, so it gets the hook", error=repr(error))
            return hook_only(self._command)

    def _remember(self, pod: Any, container: Any) -> None:
        self.containers[container.id] = PodContainer(pod.namespace, pod.name, pod.uid, container.name)
        if len(self.containers) > _REMEMBERED:
            self.containers.popitem(last=False)
