"""The NRI plugin: one connection to the runtime after another, and the answers to its calls."""

import socket
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from devhook.agent.adjustment import adjustment, hook_only, shows_a_device
from devhook.agent.allocations import Allocations
from devhook.agent.cluster import NAME
from devhook.agent.log import log
from devhook.agent.messages import NRI
from devhook.agent.pod_container import PodContainer
from devhook.agent.running import Running
from devhook.agent.tasks import watched
from devhook.agent.unseen_ban import UnseenBan
from devhook.agent.validator import hook_ban
from devhook.agent.wire import Call, Wire
from devhook.errors import BadInput, Problem, explain
from devhook.model.checks import SET_UP
from devhook.records.agents import ban_finding, presence

# Last among the plugins, to see the devices, variables and limits that the others add.
INDEX = "99"
# NRI's numbers for a container's events, and for its state.
_CREATING, _CREATED, _STARTED, _REMOVED = 4, 5, 7, 11
_RUNNING = 3
# A newer runtime has a method for each, where an older one has StateChange.
_METHODS = {"PostCreateContainer": _CREATED, "PostStartContainer": _STARTED, "RemoveContainer": _REMOVED}
_REMEMBERED = 16384
# Asking the runtime for its settings may take 20 of these seconds.
_LONGEST_ANSWER = 30


class Plugin:
    def __init__(self, socket_path: str, guard: str, take_over: Callable[[], None] | None = None) -> None:
        """`guard` is the script that the hook is to run. `take_over` is called once it first answers."""
        self._socket_path, self._guard, self._take_over = socket_path, guard, take_over
        self._allocations = Allocations()
        self.running = Running(self._allocations)
        self._unseen_ban = UnseenBan()
        # By id. A refused container is gone before its record is read, so they lapse only by age.
        self.containers: OrderedDict[str, PodContainer] = OrderedDict()
        self.is_connected = False
        # Why the runtime would reject the hook, as a sentence for the admin.
        self.ban = ""
        self._wire: Wire | None = None
        self._pods: dict[str, Any] = {}
        self._found: list[Any] = []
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
                with watched(_LONGEST_ANSWER):
                    wire.answer(call, self._answer(call, wire, until_hung_up))
            log.info("disconnected, so containers start unchecked")

    def stop(self) -> None:
        self._stopped = True
        while not self._serving.acquire(timeout=0.05):
            if self._wire:
                self._wire.hang_up()
        self._serving.release()

    def _forget_runtime(self) -> None:
        self.is_connected, self.ban, self._pods, self._found = False, "", {}, []
        self._unseen_ban = UnseenBan()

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
                    answer = NRI.Subscription(
                        events=sum(1 << event - 1 for event in (_CREATING, *_METHODS.values()))
                    )
                case "Synchronize":
                    answer = self._catch_up(NRI.Snapshot.FromString(call.payload))
                case "CreateContainer":
                    answer = NRI.CreationAnswer(adjust=self._adjust(call.payload, wire))
                    if self.ban:
                        answer.adjust.ClearField("hooks")
                case "StateChange":
                    self._follow((change := NRI.Change.FromString(call.payload)).event, change)
                    return b""
                case method:
                    if method in _METHODS:
                        self._follow(_METHODS[method], NRI.Creation.FromString(call.payload))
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
        self._found += snapshot.containers
        if not snapshot.more:
            found = [(self._pods[each.pod_id], each) for each in self._found if each.pod_id in self._pods]
            for pod, container in found:
                self._remember(pod, container)
                self._allocations.note(container)
            self.running.replace([(pod, each) for pod, each in found if each.state == _RUNNING])
            self._pods, self._found, self.is_connected = {}, [], True
        return NRI.SnapshotAnswer(more=snapshot.more)

    def _follow(self, event: int, change: Any) -> None:
        pod, container = change.pod, change.container
        if event == _CREATED:
            self._unseen_ban.created(pod, container)
        elif event == _STARTED:
            self._remember(pod, container)
            self.running.add(pod, container)
        elif event == _REMOVED:
            self.running.forget(container.id)

    def _adjust(self, payload: bytes, wire: Wire) -> Any:
        try:
            creation = NRI.Creation.FromString(payload)
            pod, container = creation.pod, creation.container
            self._remember(pod, container)
            allocation = self._allocations.of(pod, container)
            self._allocations.note(container)
            adjust = adjustment(pod, container, self._guard, allocation, wire.runtime_pid)
            was_stopped = self._unseen_ban.may_have_stopped(pod, container)
            if was_stopped and not (allocation.promised or shows_a_device(pod, container)):
                adjust.ClearField("hooks")
            return adjust
        except Exception as error:
            log.error("cannot tell what a container has, so it gets only the hook", error=repr(error))
            return hook_only(self._guard)

    def _remember(self, pod: Any, container: Any) -> None:
        self.containers[container.id] = PodContainer.of(pod, container)
        if len(self.containers) > _REMEMBERED:
            self.containers.popitem(last=False)
