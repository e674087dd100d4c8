"""The metrics."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from devhook.errors import REFUSE, WARN, printable
from devhook.families import FAMILIES, all_checks, family_named
from devhook.families.interface import Family
from devhook.families.reports import Meter, Sample
from devhook.health.facts import facts_of
from devhook.health.likeness import Likeness
from devhook.health.record import WATCHED, read_record
from devhook.host import Host
from devhook.inventory import Inventory
from devhook.model.caller import METRICS, SURVEY
from devhook.model.checks import DEVICE_LOST, HOST, POLICY, UNREADABLE
from devhook.model.device import Device
from devhook.model.grant import Observation
from devhook.model.health import RATE
from devhook.policy import Policy
from devhook.records.history import lowest_idle, tally_of
from devhook.records.holders import current_holders, owner_of
from devhook.records.reading import visible_users
from devhook.survey import Survey


def gauges() -> dict[str, str]:
    """Each one's help, by its name."""
    return {
        "device_healthy": "1 unless `devhook doctor` finds an error in the device or what it needs.",
        "device_state": "1 for each device, with its state: ok, degraded, broken, lost or unknown.",
        "device_info": "1 for each PCI function, with its model and its versions.",
        "port_rate_gbps": "An active port's rate.",
        "pcie_link_lanes": "The lanes that a function's PCIe link has.",
        "pcie_link_max_lanes": "The lanes that both ends of that link can have.",
        "pcie_link_gigatransfers": "That link's speed in GT/s, which an idle GPU lowers.",
        "monitor_running": "1 while `devhook monitor` keeps its record current.",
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
            yield from _counters()

    def _samples(self, inventory: Inventory, policy: Policy) -> Iterator[Sample]:
        survey = Survey(inventory, policy, METRICS if self.live else SURVEY)
        for seen in survey.families:
            yield from _states(survey, seen)
        for family, found in survey.look.found.items():
            for device in found.likeness.functions.values():
                yield from _links_and_versions(survey.host, family_named(family), found.likeness, device)
        if self.live:
            yield "monitor_running", {}, read_record(survey.host).get("standing") == WATCHED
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


def _states(survey: Survey, seen: Observation) -> Iterator[Sample]:
    # What is wrong with the host as a whole, such as a shortfall, is no device's fault.
    of_host = [
        p for p in survey.of_host(seen) if p.subject not in (HOST, POLICY) and p.check != DEVICE_LOST.id
    ]
    record = read_record(survey.host)
    if record.get("standing") == WATCHED:
        # A scrape cannot wait as long for a driver as the monitor does.
        hidden = record["families"].get(seen.grant.family, {}).get("hidden", ())
        has_doubt = any(note["check"] == UNREADABLE.id for note in hidden)
        of_host = [problem for problem in of_host if has_doubt or problem.check != UNREADABLE.id]
    for judged in (each for each in survey.of_family(seen) if each.in_service):
        device = judged.device
        problems = [*survey.troubles(judged), *(p for p in of_host if p.device in ("", device.id))]
        errors = {problem.check for problem in problems if problem.level == REFUSE}
        state = "broken" if errors - {UNREADABLE.id} else "unknown" if errors else "ok"
        state = "degraded" if state == "ok" and any(p.level == WARN and p.device for p in problems) else state
        labels = {"kind": device.kind, "device": device.name, "bdf": device.bdf}
        yield "device_healthy", labels, not errors
        yield "device_state", {**labels, "state": state}, 1
    listed = {judged.device.bdf for judged in survey.of_family(seen)}
    for was, _ in survey.look.missing(seen.grant.family, seen.terms, seen.scan):
        if (bdf := was["keys"][0]) not in listed:
            labels = {"kind": was["kind"], "device": was["name"], "bdf": bdf}
            yield "device_healthy", labels, 0
            yield "device_state", {**labels, "state": "lost"}, 1


def _links_and_versions(host: Host, family: Family, likeness: Likeness, device: Device) -> Iterator[Sample]:
    labels = {"kind": device.kind, "device": device.name, "bdf": device.bdf}
    facts = facts_of(host, family, likeness, device)
    yield "device_info", labels | {name: facts.get(name, "") for name in ("model", "firmware", "driver")}, 1
    for (trait, port), value in likeness.traits(device).items():
        if trait == RATE and isinstance(value, int | float):
            yield "port_rate_gbps", {**labels, "port": port}, value
    for hop in (hop for hop in likeness.links.above(device.path) if hop.bdf == device.bdf):
        yield "pcie_link_lanes", labels, hop.lanes
        yield "pcie_link_max_lanes", labels, hop.best_lanes
        yield "pcie_link_gigatransfers", labels, hop.speed


def _counters() -> Iterator[Metric]:
    refusals = CounterMetricFamily("devhook_refusals", "Container starts refused since boot.", labels=["uid"])
    text = "Findings since boot: of starts that were refused or warned, and those that the monitor has seen."
    findings, totals = (
        CounterMetricFamily("devhook_findings", text, labels=["check", "outcome"]),
        Counter[str](),
    )
    for uid in visible_users():
        total, by_check = tally_of(uid)
        refusals.add_metric([str(uid)], total)
        totals += by_check
    # A user can write any name in their own tally.
    for check, outcome in product(all_checks(), ("refused", "warned", "seen")):
        findings.add_metric([check.id, outcome], totals[f"{check.id} {outcome}"])
    yield from (refusals, findings)
