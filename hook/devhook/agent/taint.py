"""The taint that keeps new pods off a node with a dead device.

Each tainted node has a place in one ConfigMap. The API server takes a write to that only from an agent that
has read the latest, so the cap holds however many nodes break at once.
"""

import time

from devhook.agent.cluster import TAINT, Cluster
from devhook.agent.log import log

# A node has this long to taint itself, before another may have its place.
_GRACE = 300


class Taint:
    def __init__(self, cluster: Cluster, daemon_set: str, max_nodes: int) -> None:
        self._cluster, self._daemon_set, self._max_nodes = cluster, daemon_set, max_nodes
        self.is_on = False
        # The node has a fault, and the cap has been reached.
        self.is_withheld = False

    def follow(self, is_faulty: bool | None) -> None:
        """A doubt neither taints a node nor frees it."""
        cluster, node = self._cluster, self._cluster.node
        self.is_on = cluster.is_tainted(node)
        is_wanted = self.is_on if is_faulty is None else is_faulty
        places, version = cluster.places(self._daemon_set)
        cap = self._cap() if is_wanted else 0
        holders = self._with_own_place(places, cap) if cap else {}
        if node in holders and holders != places:
            cluster.change_places(self._daemon_set, dict.fromkeys(places) | holders, version)
        has_place = node in sorted(holders, key=lambda name: (holders[name], name))[:cap]
        if has_place != self.is_on:
            cluster.set_taint(has_place)
            self.is_on = has_place
            log.info("taint", key=TAINT, on=has_place)
        if not has_place and node in places:
            cluster.change_places(self._daemon_set, {node: None})
        was_withheld, self.is_withheld = self.is_withheld, bool(cap) and not has_place
        if self.is_withheld and not was_withheld:
            text = f"it has a dead device and is not tainted, since the cap of {cap} is taken up by: "
            cluster.tell_node("TaintWithheld", text + ", ".join(sorted(holders.keys() - {node})))

    def _cap(self) -> int:
        """Half of the agents' nodes at most, so that the default spares a small cluster too."""
        return min(self._max_nodes, max(1, self._cluster.agent_count(self._daemon_set) // 2))

    def _with_own_place(self, places: dict[str, str], cap: int) -> dict[str, str]:
        """A node may have been deleted, or have lost its agent and had the taint taken off by hand."""
        node, now = self._cluster.node, time.time()
        if node in places:
            return places
        if len(places) >= cap:
            recent = _stamp(now - _GRACE)
            places = {
                k: since for k, since in places.items() if since > recent or self._cluster.is_tainted(k)
            }
        return places | {node: _stamp(now)} if len(places) < cap else places


def _stamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
