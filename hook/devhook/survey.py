"""Every device of a host, each judged by the flow as a start that named it would be."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from devhook.checks.links import too_few_ports
from devhook.checks.shared import shortfall
from devhook.checks.verdict import verdict
from devhook.container.base import Container
from devhook.errors import REFUSE, WARN, BadInput, Problem
from devhook.families import FAMILIES, family_named
from devhook.flow import run
from devhook.health.condition import about_every_device
from devhook.health.look import Look
from devhook.inventory import Inventory
from devhook.model import narrowed
from devhook.model.caller import SERVING, SURVEY, Caller
from devhook.model.checks import EXPECT, HOST, POLICY, PORT_DOWN, SET_UP, WITHHELD, Finding, unreadable
from devhook.model.device import Device
from devhook.model.grant import Choice, Edits, Grant, Observation
from devhook.model.spec import Spec
from devhook.plan.planner import peers_of
from devhook.plan.target import Target
from devhook.policy import Policy
from devhook.request import Request

OK, FAULTY, TAKEN, DENIED = "ok", "broken", "unavailable", "denied"


class Judged(NamedTuple):
    seen: Observation
    problems: list[Problem]

    @property
    def device(self) -> Device:
        return self.seen.grant.choice.named[0]

    @property
    def status(self) -> str:
        if any(finding.check == WITHHELD for finding in self.seen.grant.edits.findings):
            return DENIED
        if self.device.unavailable:
            return TAKEN
        return FAULTY if any(problem.level == REFUSE for problem in self.problems) else OK

    @property
    def in_service(self) -> bool:
        return self.status in (OK, FAULTY)


class Survey:
    def __init__(
        self,
        inventory: Inventory,
        policy: Policy,
        purpose: str = SURVEY,
        families: tuple[str, ...] = (),
        makes_nodes: bool = False,
    ) -> None:
        """`families` are those to judge, if not all."""
        self.host, self.policy, self.caller = inventory.host, policy, Caller(purpose, families)
        # Whom a node's mode lets in is a matter between it and one container.
        target = Target(Spec(any_user=True), self.caller)
        plan = run(inventory, Request({}), policy, target, Container(waits=makes_nodes))
        self.scans, pairs = plan.scans, zip(plan.observations, plan.verdicts, strict=True)
        self.look = narrowed(plan.condition, Look)
        order = [family.name for family in FAMILIES]
        devices = (
            Judged(seen, found) for seen, found in pairs if seen.terms.surveying and seen.grant.choice.named
        )
        self.devices = sorted(devices, key=lambda judged: order.index(judged.seen.grant.family))
        # Why a family could not be read.
        self.failures = self.judge(scan.failure for _, scan in self.scans.values() if scan.failure)

    def judge(self, findings: Iterable[Finding]) -> list[Problem]:
        return verdict(findings, SERVING, self.policy, self.caller)

    @cached_property
    def families(self) -> list[Observation]:
        """Has an observation for each family that could be read, which holds every device in service."""
        found = []
        for family in (family for family in FAMILIES if family.name in self.scans):
            terms, scan = self.scans[family.name]
            own = [each for each in self.devices if each.seen.grant.family == family.name]
            details = {name: detail for each in own for name, detail in each.seen.details.items()}
            if terms.surveying and not scan.failure:
                held = tuple(each.device for each in own if each.in_service)
                found.append(Observation(Grant(family.name, terms, scan, Choice(), Edits()), held, details))
        return found

    def of_family(self, seen: Observation) -> list[Judged]:
        return [each for each in self.devices if each.seen.grant.family == seen.grant.family]

    def of_host(self, seen: Observation) -> list[Problem]:
        """Returns what is wrong with one family that no start would see in a single device."""
        findings = [each for variable in seen.scan.counts for each in shortfall(seen, variable, EXPECT)]
        findings += too_few_ports(seen) if seen.scan.network else ()
        try:
            for finding in (
                family_named(seen.grant.family).reports().examine(self.host, seen, peers_of(self.scans))
            ):
                findings.append(finding)
        except OSError as error:
            findings.append(unreadable(HOST, error))
        except BadInput as error:
            findings.append(bad_policy(error))
        family = seen.grant.family
        findings += about_every_device(family, self.look.notes(family))
        findings += (finding for _, finding in self.look.missing(family, seen.terms, seen.scan))
        return self.judge(findings)

    def troubles(self, judged: Judged) -> list[Problem]:
        """Returns a device's problems, less the warning that only a job which names a spare port needs."""
        found = self.look.found.get(judged.seen.grant.family)
        is_spare = found and judged.device.key in found.spare
        return [p for p in judged.problems if not (is_spare and (p.check, p.level) == (PORT_DOWN.id, WARN))]

    def problems(self) -> list[Problem]:
        """Returns what is wrong with the host as a whole, and then with each device that is in service."""
        of_host = (problem for seen in self.families for problem in self.of_host(seen))
        # The devices on one function share its condition.
        of_devices: dict[object, Problem] = {}
        for each in (each for each in self.devices if each.in_service):
            shared = {finding.text for finding in each.seen.condition}
            for problem in self.troubles(each):
                of_devices.setdefault(
                    (each.device.key, problem.text) if problem.text in shared else problem, problem
                )
        return list(dict.fromkeys((*self.failures, *of_host, *of_devices.values())))


def bad_policy(error: Exception) -> Finding:
    return SET_UP.finding(POLICY, str(error), "correct it; until then requests for devices fail")
