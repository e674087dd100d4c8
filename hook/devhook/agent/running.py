"""The containers that are running: each that no hook has checked is checked now."""

import threading
from typing import Any, NamedTuple

from devhook.agent.adjustment import shows_a_device
from devhook.agent.allocations import Allocations
from devhook.agent.cluster import Cluster
from devhook.agent.log import log
from devhook.agent.pod_container import PodContainer
from devhook.agent.policies import overruled
from devhook.callers.running import RunningContainer, is_a_guests
from devhook.linux.child import run_in_child
from devhook.linux.process import start_time
from devhook.oci.caller import is_for_guests
from devhook.policy import usable_policy
from devhook.records.history import is_recorded
from devhook.records.messages import WARNINGS

_TIME_LIMIT = 60


class _Started(NamedTuple):
    pod: Any
    container: Any
    ticks: int

    @property
    def is_running(self) -> bool:
        return start_time(self.container.pid) == self.ticks


class Running:
    def __init__(self, allocations: Allocations) -> None:
        self._allocations, self._lock, self._news = allocations, threading.Lock(), threading.Event()
        # By id: those that are yet to be checked, those of them that could not be, and those with no hook.
        self._due: dict[str, _Started] = {}
        self._failed: dict[str, str] = {}
        self._unhooked: dict[str, _Started] = {}

    def add(self, pod: Any, container: Any) -> None:
        if not (is_for_guests(pod.runtime_handler) or is_a_guests(container.pid)):
            with self._lock:
                self._due[container.id] = _Started(pod, container, start_time(container.pid))
            self._news.set()

    def replace(self, running: list[tuple[Any, Any]]) -> None:
        """Takes the runtime's whole list, in which some may have begun or ended while it was out of touch."""
        with self._lock:
            self._due, self._failed, self._unhooked = {}, {}, {}
        for pod, container in running:
            self.add(pod, container)

    def forget(self, container: str) -> None:
        with self._lock:
            for table in (self._due, self._failed, self._unhooked):
                table.pop(container, None)

    def await_news(self, seconds: float) -> None:
        self._news.wait(seconds)
        self._news.clear()

    def counts(self) -> tuple[int, int]:
        """Returns how many have started with no hook, and how many cannot be checked."""
        with self._lock:
            return len(self._unhooked), len(self._failed)

    def check_new(self, cluster: Cluster) -> None:
        """One that fails is tried again for as long as it runs."""
        with self._lock:
            due, unhooked = list(self._due.values()), list(self._unhooked.values())
        for started in (each for each in unhooked if not each.is_running):
            self.forget(started.container.id)
        untold = None
        for started in due:
            pod, container, _ = started
            if (notice := self._look_at(started)) is None:
                continue
            try:
                if notice:
                    cluster.tell_pod(PodContainer.of(pod, container), "HostPolicy", notice)
            except Exception as error:
                untold = error
            else:
                self._due.pop(container.id, None)
        if untold:
            raise untold

    def _look_at(self, started: _Started) -> str | None:
        """Returns what the pod is to be told of its policy, or None if it could not be checked."""
        pod, container, _ = started
        try:
            if container.pid and not started.ticks:
                return ""
            running = RunningContainer(container.id, container.pid, self._allocations.of(pod, container))
            notice = self._check(started, running) if running.is_of_concern() else ""
        except Exception as error:
            if not (started.is_running and shows_a_device(pod, container)):
                self.forget(container.id)
            elif self._failed.get(container.id) != str(error):
                self._failed[container.id] = str(error)
                log.error("cannot check a container", pod=f"{pod.namespace}/{pod.name}", error=str(error))
            return None
        self._failed.pop(container.id, None)
        return notice

    def _check(self, started: _Started, running: RunningContainer) -> str:
        if not running.hook:
            self._unhooked[running.name] = started
        # A hook does nothing while devhook is uninstalled, and its records go with that.
        if not is_recorded(running.name, "grants", WARNINGS):
            run_in_child(lambda: running.check(usable_policy()), _TIME_LIMIT)
        return overruled(running, _TIME_LIMIT)
