"""Whether a job can use the Slingshot NICs that its container has."""

import os
from collections.abc import Iterator

from devhook.errors import REFUSE, WARN, Finding, shorten
from devhook.families.cxi import CXI, CXI_LIBRARY
from devhook.families.cxi.choice import FILTER_VARIABLE, missing_nics
from devhook.families.cxi.links import Link
from devhook.linux.image import Image, TooMuchWork
from devhook.model.checks import APP_SELECTION, HOST, LINK_DEGRADED, NOTHING_GRANTED, PORT_DOWN
from devhook.model.device import Device
from devhook.model.grant import Grant, Scan, Terms

_LIBRARY = "libcxi.so.1"
_CABLING = "cxi_stat; check the cable and the fabric manager"


def _links(grant: Grant) -> list[tuple[Device, Link]]:
    return [(nic, grant.details[nic.name]) for nic in grant.held if nic.name in grant.details]


def _takes_any(grant: Grant) -> bool:
    return any(selection.all or selection.auto for selection in grant.terms.selections)


def port_down(grant: Grant) -> Iterator[Finding]:
    """Each counts, named or not: a Cassini has one port, and MPI gives ranks to every NIC that opens."""
    for nic, link in _links(grant):
        if not link.may_be_up:
            yield PORT_DOWN.finding(nic.label, link.error or "its link is down", _CABLING)
    if grant.held and _takes_any(grant):
        yield from too_few_links(grant.scan, grant.terms)


def too_few_links(scan: Scan, terms: Terms) -> Iterator[Finding]:
    expected, found = terms.expect["cxi_links"], sum(link.may_be_up for link in scan.facts.links.values())
    if found < expected:
        yield PORT_DOWN.finding(HOST, f"it has {found} of the {expected} expected Slingshot links", _CABLING)


def link_degraded(grant: Grant) -> Iterator[Finding]:
    expected = grant.terms.expect["cxi_gbps"]
    for nic, link in _links(grant):
        if 0 < link.gbps < expected:
            text = f"its link runs at {link.gbps:g} of the {expected} expected Gb/s"
            yield LINK_DEGRADED.finding(nic.label, text, "cxi_stat; reseat or change the cable")


def read_image(image: Image, grant: Grant) -> str | None:
    """What the image lacks, or "". None where that cannot be told yet."""
    target = grant.terms.target
    # A site's own hook brings the host's libfabric and libcxi, and may come after this one.
    if not target.image_is_complete or (target.later_hooks and grant.terms.holding):
        return None
    try:
        if any(image.libraries(_LIBRARY)):
            return ""
    except TooMuchWork:
        return "the image takes too much work to inspect"
    for path, number in image.unreadable.items():
        return f"the image's {shorten(ascii(path)[1:-1])} could not be read ({os.strerror(number)})"
    for path, damage in image.damage.items():
        return f"the image has no usable {_LIBRARY} ({shorten(ascii(path)[1:-1])} {damage})"
    return f"the image has no {_LIBRARY}"


def cxi_library(grant: Grant) -> Iterator[Finding]:
    if grant.image and grant.held:
        remedy = "add libcxi and a libfabric that was built with it to the image, or mount the host's"
        text = f"{grant.image}, so libfabric will not find it"
        yield CXI_LIBRARY.finding(grant.held[0].label, text, remedy, cause=grant.image)


def app_selection(grant: Grant) -> Iterator[Finding]:
    terms, given = grant.terms, grant.terms.target.given
    usable = {nic.name for nic in grant.held}
    usable |= {nic.name for nic in grant.scan.devices if nic.nodes and given.reaches(nic.nodes[0])}
    if grant.held and (missing := [name for name in terms.words(FILTER_VARIABLE) if name not in usable]):
        text = f"it names {shorten(', '.join(missing))}, which the container does not get"
        yield APP_SELECTION.finding(FILTER_VARIABLE, text, "request that NIC too, or correct the variable")


def nothing_granted(grant: Grant) -> Iterator[Finding]:
    terms, nics = grant.terms, grant.scan.devices
    if grant.held or not (nics and _takes_any(grant)) or terms.by_default:
        return
    # What another tool gave is known only after a look inside.
    if (terms.advisory and not grant.sights) or any(finding.level == REFUSE for finding in grant.findings):
        return
    if not terms.may_inject:
        why = "in a pod, a variable grants them only in the policy's allow_namespaces"
        remedy = "request the device plugin's resource, or have the admin add the namespace"
    elif terms.advisory:
        why, remedy = "devhook leaves them to another tool", f"see cxi.mode in {terms.policy_name}"
    elif any(nic.foreign for nic in nics):
        why, remedy = "they are outside this job's cgroup", "ask the scheduler for them (--gres)"
    elif any(map(terms.denies, nics)):
        why, remedy = "policy denies them", "devhook list"
    else:
        why, remedy = "the request excludes them", "write `none` to ask for no NIC"
    text = f"the container gets none of the host's {len(nics)} {CXI.noun}s: {why}"
    yield NOTHING_GRANTED.finding(str(terms.selections[0]), text, remedy)


def expected_nics(grant: Grant) -> Iterator[Finding]:
    if grant.terms.advisory and grant.held and _takes_any(grant):
        yield from missing_nics(grant.scan, grant.terms, WARN)


CHECKS = (port_down, link_degraded, cxi_library, app_selection, nothing_granted, expected_nics)
