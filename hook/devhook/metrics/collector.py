"""The metrics."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from devhook.errors import REFUSE, printable
from devhook.families import FAMILIES, family_named
from devhook.families.reports import Meter, Sample
from devhook.inventory import Inventory
from devhook.model.caller import METRICS, SURVEY
from devhook.model.checks import HOST, POLICY
from devhook.policy import Policy
from devhook.records.history import lowest_idle, refusal_total
from devhook.records.holders import current_holders, owner_of
from devhook.records.reading import visible_users
from devhook.survey import OK, Survey


def gauges() -> dict[str, str]:
    """Each one's help, by its name."""
    return {
        "device_healthy": "1 unless `devhook doctor` finds an error in the device or what it needs.",
        "policy_valid": "0 while the policy file has an error, which refuses every request.",
        "container_device": "1 for each device that a running container holds.",
        **{name: text for family in FAMILIES for name, text in family.reports().gauges.items()},
    }


class DeviceCollector(Collector):
    def __init__(
        self, scan: Callable[[], tuple[Inventory, Policy]], live: bool, idle_watts: float | None
    ) -> None:
        self.scan = scan
        self.live = live
        self.idle_watts = idle_watts

    def collect(self) -> Iterator[Metric]:
        inventory, policy = self.scan()
        samples = [*self._samples(inventory, policy), ("policy_valid", {}, not policy.error)]
        values: dict[str, dict[tuple[tuple[str, str], ...], float]] = defaultdict(lambda: defaultdict(float))
        for name, labels, value in samples:
            # Two containers can have the same name, and Prometheus drops a scrape that repeats a series.
            values[name][tuple((key, printable(text)) for key, text in labels.items())] += value
        for name, text in gauges().items():
            if name in values:
                gauge = GaugeMetricFamily(f"devhook_{name}", text)
                for pairs, value in values[name].items():
                    gauge.add_sample(gauge.name, dict(pairs), value)
                yield gauge
        if self.live:
            counter = CounterMetricFamily(
                "devhook_refusals", "Container starts refused since boot.", labels=["uid"]
            )
            for uid in visible_users():
                counter.add_metric([str(uid)], refusal_total(uid))
            yield counter

    def _samples(self, inventory: Inventory, policy: Policy) -> Iterator[Sample]:
        survey = Survey(inventory, policy, METRICS if self.live else SURVEY)
        for seen in survey.families:
            # What is wrong with the host as a whole, such as a shortfall, is no device's fault.
            errors = (
                each
                for each in survey.of_host(seen)
                if each.level == REFUSE and each.subject not in (HOST, POLICY)
            )
            troubled = {each.device for each in errors}
            for judged in (each for each in survey.of_family(seen) if each.in_service):
                device = judged.device
                is_healthy = judged.status == OK and troubled.isdisjoint(("", device.id))
                yield (
                    "device_healthy",
                    {"kind": device.kind, "device": device.name, "bdf": device.bdf},
                    is_healthy,
                )
        holders = current_holders(lambda: [judged.device for judged in survey.devices]) if self.live else []
        for holder in holders:
            for kind, name, bdf in holder.devices:
                yield (
                    "container_device",
                    {"kind": kind, "device": name, "bdf": bdf, **holder.metric_labels()},
                    1,
                )
        meter = Meter(holders, partial(owner_of, holders), self.idle_watts, lowest_idle)
        for seen in survey.families:
            yield from family_named(seen.grant.family).reports().samples(seen, meter)
