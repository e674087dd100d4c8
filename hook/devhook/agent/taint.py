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
    def __init__(self, cluster: Cluster, daemon_set: str, max_nodes: int | None) -> None:
        """With None it is turned off, and the chart has made no ConfigMap."""
        self._cluster, self._daemon_set, self._max_nodes = cluster, daemon_set, max_nodes
        self.is_on = False
        # The node has a fault, and the cap has been reached.
        self.is_withheld = False

    def follow(self, is_faulty: bool | None) -> None:
        """A doubt neither taints a node nor frees it."""
        cluster, node = self._cluster, self._cluster.node
        self.is_on = cluster.is_tainted(node)
        cap = self._cap() if (self.is_on if is_faulty is None else is_faulty) else 0
        holders = self._take_place(cap) if cap else []
        self.is_withheld = bool(cap) and node not in holders
        if (node in holders) != self.is_on:
            self._switch()
        if not self.is_on and self._max_nodes is not None and node in cluster.places(self._daemon_set)[0]:
            cluster.change_places(self._daemon_set, {node: None})
        if self.is_withheld:
            text = f"it has a dead device and is not tainted, since the cap of {cap} is taken up by: "
            cluster.tell_node("TaintWithheld", text + ", ".join(holders))

    def _switch(self) -> None:
        try:
            self._cluster.set_taint(not self.is_on)
        except Exception:
            # As after a rollback, which takes the right away.
            if self._max_nodes is None:
                command = f"kubectl taint node {self._cluster.node} {TAINT}-"
                self._cluster.tell_node(
                    "TaintLeft", f"the agent may no longer take its taint off; try: {command}"
                )
            raise
        self.is_on = not self.is_on
        log.info("taint", key=TAINT, on=self.is_on)

    def _cap(self) -> int:
        """Half of the agents' nodes at most, so that the default spares a small cluster too."""
        most = self._max_nodes or 0
        return most and min(most, max(1, self._cluster.agent_count(self._daemon_set) // 2))

    def _take_place(self, cap: int) -> list[str]:
        """Returns the nodes that may have the taint, which are those that have had their place longest."""
        places, version = self._cluster.places(self._daemon_set)
        if (after := self._with_own_place(places, cap)) != places:
            self._cluster.change_places(self._daemon_set, dict.fromkeys(places) | after, version)
        return sorted(after, key=lambda name: (after[name], name))[:cap]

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
