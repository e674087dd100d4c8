"""Every device of a host, each judged as a start that named it would judge it."""

from collections.abc import Collection
from typing import Any, NamedTuple

from devhook.checks import judge, with_levels
from devhook.errors import REFUSE, Finding
from devhook.families import family_named
from devhook.families.reports import reports_of
from devhook.inventory import Inventory
from devhook.inventory.details import with_details
from devhook.inventory.facts import every_device
from devhook.model.checks import HOST, unreadable
from devhook.model.device import Device
from devhook.model.grant import INJECT, SURVEY, Choice, Grant, Peers
from devhook.model.target import Target
from devhook.plan.granting import make_grant
from devhook.plan.planner import peers_of
from devhook.policy import Policy
from devhook.request import Request

OK, BROKEN, UNAVAILABLE, WITHHELD = "ok", "broken", "unavailable", "denied"


class Verdict(NamedTuple):
    device: Device
    status: str
    findings: list[Finding]
    # Of this device alone.
    grant: Grant

    @property
    def in_service(self) -> bool:
        return self.status in (OK, BROKEN)

    @property
    def details(self) -> Any:
        return self.grant.details.get(self.device.name)


class Survey(NamedTuple):
    verdicts: list[Verdict]
    # For each family that could be read, one that holds every device in service.
    grants: list[Grant]
    # Why a family could not be.
    failures: list[Finding]
    peers: Peers


def survey_host(
    inventory: Inventory,
    policy: Policy,
    purpose: str = SURVEY,
    only: Collection[str] = (),
    has_waited: bool = False,
) -> Survey:
    """`only` names the families to judge, if not all of them."""
    # Whom a node's mode lets in is a matter between it and one container.
    facts = inventory.read(Request({}), policy, Target(any_user=True, has_waited=has_waited), purpose, only)
    survey = Survey([], [], [scan.failure for _, scan in facts.values() if scan.failure], peers_of(facts))
    for name, devices in every_device(facts).items():
        family, (terms, scan) = family_named(name), facts[name]
        if scan.failure or (only and name not in only):
            continue
        whole = make_grant(family, terms, scan, Choice(INJECT), survey.peers)._replace(held=tuple(devices))
        whole = with_details(inventory.host, whole)
        alone = (
            make_grant(family, terms, scan, Choice(INJECT, named=(device,)), survey.peers)
            for device in devices
        )
        verdicts = [_verdict(grant._replace(details=whole.details), policy, survey.peers) for grant in alone]
        survey.verdicts.extend(verdicts)
        survey.grants.append(whole._replace(held=tuple(each.device for each in verdicts if each.in_service)))
    return survey


def _verdict(grant: Grant, policy: Policy, peers: Peers) -> Verdict:
    (device,) = grant.choice.named
    if withheld := family_named(grant.family).steps().withholds(device, grant.terms, peers):
        return Verdict(device, WITHHELD, [withheld], grant)
    if device.foreign:
        return Verdict(device, UNAVAILABLE, [device.foreign], grant)
    findings = judge(grant, policy)
    return Verdict(device, BROKEN if any(each.level == REFUSE for each in findings) else OK, findings, grant)


def host_findings(inventory: Inventory, survey: Survey, policy: Policy) -> list[Finding]:
    """What is wrong with the host as a whole, and then with each device that is in service."""
    findings = list(survey.failures)
    for grant in survey.grants:
        reports = reports_of(family_named(grant.family))
        try:
            grant = grant._replace(surroundings=reports.read_surroundings(inventory.host, grant))
        except OSError as error:
            findings.append(unreadable(HOST, error))
        findings += [finding for check in reports.host_checks for finding in check(grant, survey.peers)]
    of_devices = (
        finding for verdict in survey.verdicts if verdict.in_service for finding in verdict.findings
    )
    return with_levels([*findings, *of_devices], policy)
