"""The agent's own metrics, beside those of the devices."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from devhook.agent.node_condition import NodeCondition
from devhook.agent.plugin import Plugin

GAUGES = {
    "agent_ready": "1 while new containers get the hook.",
    "containers_started_unchecked": "Running containers that needed the hook and had none.",
    "containers_unchecked": "Running containers that the agent cannot check.",
    "node_fault": "1 while the node's condition is true.",
    "node_tainted": "1 while the node has devhook's taint.",
    "node_taint_withheld": "1 while the cap keeps that taint off it.",
}


class AgentCollector(Collector):
    def __init__(self, devices: Collector, plugin: Plugin, condition: NodeCondition) -> None:
        self._devices, self._plugin, self._condition = devices, plugin, condition

    def collect(self) -> Iterator[Metric]:
        yield from self._devices.collect()
        (late, unchecked), taint = self._plugin.running.counts(), self._condition.taint
        values = {
            "agent_ready": self._plugin.is_ready(),
            "containers_started_unchecked": late,
            "containers_unchecked": unchecked,
            "node_fault": self._condition.is_faulty is True,
            "node_tainted": taint.is_on,
            "node_taint_withheld": taint.is_withheld,
        }
        yield from (GaugeMetricFamily(f"devhook_{name}", GAUGES[name], each) for name, each in values.items())
