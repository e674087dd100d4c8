"""What the cluster has allocated to each container.

The kubelet's checkpoint has each device plugin's whole answer, for init containers too, where its
pod-resources service has only ids. A DRA driver's devices are among those that NRI shows.
"""

import base64
import json
from typing import Any

from devhook.agent.log import log
from devhook.agent.messages import KUBELET
from devhook.families import FAMILIES, key_of, node_prefixes
from devhook.linux.files import exists, read_bytes
from devhook.model import Json
from devhook.model.allocation import Allocation
from devhook.request import Request, parse_env

# It is here whatever the kubelet's --root-dir.
CHECKPOINT = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
# Whoever mounts one of the kubelet's directories of sockets allocates devices or watches them all.
_OF_ALLOCATORS = ("device-plugins", "pod-resources", "plugins_registry")
# The variables that a vendor's runtime acts on.
_OF_TOOLS = [name for family in FAMILIES if family.tool.runtimes for name in family.variables]
# A resource that has more stands for shares of something, such as megabytes of a GPU's memory.
_MOST_DEVICES = 256


class Allocations:
    def __init__(self) -> None:
        self._handed_out: set[str] = set()

    def note(self, container: Any) -> None:
        """Only the cluster can have given it the nodes that NRI shows, and so it may give them again."""
        self._handed_out.update(_nodes(container))

    def of(self, pod: Any, container: Any) -> Allocation:
        """Empty if there is nothing to compare, or no telling."""
        try:
            return self._read(pod, container)
        except Exception as error:
            log.warning("cannot tell an allocation", pod=f"{pod.namespace}/{pod.name}", error=repr(error))
            return Allocation()

    def _read(self, pod: Any, container: Any) -> Allocation:
        data = json.loads(read_bytes(CHECKPOINT))["Data"] if exists(CHECKPOINT) else {}
        own, promised, by_plugins = _nodes(container), set[str](), set[tuple[str, str]]()
        for entry in (each for each in data.get("PodDeviceEntries") or () if each["PodUID"] == pod.uid):
            answer = KUBELET.Answer.FromString(base64.b64decode(entry["AllocResp"] or ""))
            ids, given = _keys(entry["DeviceIDs"]), {variable.key: variable.value for variable in answer.env}
            # A plugin that has a scheduler of its own may name other devices than the kubelet has picked.
            named = {
                k for each in Request(given).selections.values() for k in each.named if isinstance(k, str)
            }
            own |= ids | named | {node.path for node in answer.nodes}
            if entry["ContainerName"] == container.name:
                promised |= set() if answer.nodes else named or ids
                by_plugins.update(given.items())
        env = parse_env(container.env)
        asking = {name: each.value for name, each in Request(env).selections.items() if not each.none}
        variables = [name for name in _OF_TOOLS if name in asking and (name, asking[name]) not in by_plugins]
        if _is_allocator(container):
            variables = []
        # It has a vendor's tool give it nothing, so it may only be reserving the device.
        if any(name in env and name not in asking for name in _OF_TOOLS):
            promised = set()
        offered = _keys(data.get("RegisteredDevices")) | self._handed_out if variables else set()
        if not (promised or offered):
            return Allocation()
        return Allocation(*(tuple(sorted(each)) for each in (promised, variables, own, offered)))


def _keys(ids: Json | None) -> set[str]:
    """A plugin's own count of its devices is not devhook's index."""
    groups = (set(map(key_of, group or ())) for group in (ids or {}).values())
    return {key for keys in groups if len(keys) <= _MOST_DEVICES for key in keys if isinstance(key, str)}


def _nodes(container: Any) -> set[str]:
    if any(rule.allow and not rule.HasField("major") for rule in container.linux.resources.devices):
        return set()  # It is privileged.
    return {device.path for device in container.linux.devices if device.path.startswith(node_prefixes())}


def _is_allocator(container: Any) -> bool:
    return any(part in _OF_ALLOCATORS for mount in container.mounts for part in mount.source.split("/"))
