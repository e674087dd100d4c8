"""A ban on hooks that the runtime's settings do not show, which must not stop every container of the node."""

from typing import Any

from devhook.agent.pod_container import PodContainer
from devhook.oci.spec_entries import is_agents_hook
from devhook.records.history import is_recorded
from devhook.records.messages import REFUSALS


class UnseenBan:
    """For one connection. The runtime tells a plugin nothing of a creation that has failed."""

    def __init__(self) -> None:
        self._is_ruled_out = False
        # The id of each container's last try that has not been seen through.
        self._tries: dict[PodContainer, str] = {}

    def may_have_stopped(self, pod: Any, container: Any) -> bool:
        """Notes this try, and speaks of the one before. Under CRI-O, devhook's own refusal fails one too."""
        if self._is_ruled_out:
            return False
        before = self._tries.get(whose := PodContainer.of(pod, container))
        self._tries[whose] = container.id
        return before is not None and not is_recorded(before, REFUSALS)

    def created(self, pod: Any, container: Any) -> None:
        self._tries.pop(PodContainer.of(pod, container), None)
        self._is_ruled_out |= any(is_agents_hook(hook.args) for hook in container.hooks.createRuntime)
