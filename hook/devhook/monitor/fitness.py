"""What takes a node out of service: faults seen in a device, which no user and no policy file can cause."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from devhook.checks.links import has_expected_rate
from devhook.errors import REFUSE, Problem
from devhook.families import family_named
from devhook.model.checks import EXPECT, HOST, LINK_DEGRADED, UNREADABLE
from devhook.model.device import Device
from devhook.model.grant import Observation
from devhook.survey import Survey


class Health(NamedTuple):
    faults: list[Problem]
    # What could not be read, which is no reason to drain and none to resume.
    doubts: list[Problem]
    # The subjects that no doubt bears on, since all of them are about other families.
    beyond_doubt: set[str]


def examine(
    survey: Survey,
    with_expect: bool,
    allocated: Callable[[Observation], Collection[Device]] = lambda seen: (),
) -> Health:
    """For one job, looks only at the devices that it is known to have of each family."""
    faults, beyond_doubt = list[Problem](), set[str]()
    doubts, is_all_in_doubt = list(survey.failures), bool(survey.failures)
    for seen in survey.families:
        own = survey.of_family(seen)
        ids = {"", *(device.id for device in allocated(seen) or seen.held)}
        of_host = [problem for problem in survey.of_host(seen) if problem.device in ids]
        of_devices = [p for each in own if each.in_service and each.device.id in ids for p in each.problems]
        # Where a sibling has the expected rate, a slow link is no mistake of the policy's.
        is_proven = not seen.scan.network or has_expected_rate(seen)
        found = [problem for problem in (*of_host, *of_devices) if problem.level == REFUSE]
        for problem in found:
            # A shortfall may be the policy's mistake, which one push would bring to every node.
            if problem.check == LINK_DEGRADED.id:
                drains = with_expect or (is_proven and problem in of_devices)
            elif problem.subject == HOST:
                drains = with_expect and (problem.drains or problem.check == EXPECT.id)
            else:
                drains = problem.drains
            faults += [problem] * drains
        unread = [problem for problem in found if problem.check == UNREADABLE.id]
        doubts += unread
        is_all_in_doubt |= any(problem.subject == HOST for problem in unread)
        if not unread:
            labels = (device.label for device in seen.scan.devices)
            beyond_doubt.update(labels, [family_named(seen.grant.family).every_device])
    return Health(
        list(dict.fromkeys(faults)), list(dict.fromkeys(doubts)), set() if is_all_in_doubt else beyond_doubt
    )
