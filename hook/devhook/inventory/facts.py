"""Read all that a plan will depend on, before anything is chosen."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from devhook.errors import BadInput
from devhook.families import FAMILIES
from devhook.families.interface import Family, Undecided
from devhook.host import Host, pci
from devhook.model.checks import HOST, SET_UP, unreadable
from devhook.model.device import Device
from devhook.model.grant import ACCELERATOR, ADAPTER, START, Scan, Terms
from devhook.model.target import Target
from devhook.policy import Policy
from devhook.request import Request

# By family. Accelerators come first: their variables can ask for other devices too, and `auto` follows them.
Facts = dict[str, tuple[Terms, Scan]]


def terms_for(
    family: Family,
    request: Request,
    policy: Policy,
    target: Target,
    purpose: str,
    overrides: Mapping[str, object],
) -> Terms:
    # Each device from one of our CDI specs is checked by a hook of its own.
    by_others = not target.by_cdi and family.name not in target.cdi_families
    may_inject = not target.in_pod or target.by_cdi or target.privileged or policy.allows(target.namespace)
    selections = tuple(request.selections[name] for name in family.variables if name in request.selections)
    # An empty value counts as set, and so does one for the family's other variable.
    if purpose == START and may_inject and by_others and request.env.keys().isdisjoint(family.variables):
        defaults = (policy.defaults[name] for name in family.variables if name in policy.defaults)
        # `none` only hides, and so is nothing to a family that has no directory to hide devices in.
        selections = tuple(each for each in defaults if family.node_directory or not each.none)
    return Terms(
        purpose,
        request.env,
        selections,
        {**policy.tables[family.name], **overrides},
        policy.expect,
        policy.deny,
        policy.name,
        target,
        may_inject,
        holding=by_others and target.holds_under(family.node_prefixes),
        hides=family.role == ADAPTER and hides_adapters(policy, target),
    )


def hides_adapters(policy: Policy, target: Target) -> bool:
    """A privileged container has them all, and may be the device plugin."""
    return policy.hides_in_pods and target.in_pod and not (target.has_every_device or target.by_cdi)


def read_facts(host: Host, terms: Mapping[str, Terms]) -> Facts:
    families = sorted(FAMILIES, key=lambda family: family.role != ACCELERATOR)
    placing = any(selection.auto for each in terms.values() for selection in each.selections)
    facts: Facts = {}
    needed: set[str] = set()
    # Twice, since a family can need one that comes before it.
    for family in families * 2:
        own = terms[family.name]
        own = own._replace(needed=True) if family.role in needed else own
        is_wanted = own.selections or own.holding or own.hides or own.purpose != START
        if family.name not in facts and (is_wanted or (own.needed and _may_have_driver(host, family))):
            own = with_standing(host, family, own) if family.lenient and own.selections else own
            facts[family.name] = own, _read(host, family, own, placing)
            needed.update(
                facts[family.name][1].needs if own.selections or own.needed or own.surveying else ()
            )
    return {family.name: facts[family.name] for family in families if family.name in facts}


def with_standing(host: Host, family: Family, terms: Terms) -> Terms:
    """With whether a lenient family's variable is only advisory."""
    try:
        return terms._replace(advisory=family.steps().stands_aside(host, terms))
    except Undecided as doubt:
        return terms._replace(undecided=doubt.cause)


def _may_have_driver(host: Host, family: Family) -> bool:
    try:
        return not family.driver_sign or bool(host.stat(family.driver_sign))
    except OSError:
        return True


def _read(host: Host, family: Family, terms: Terms, placing: bool) -> Scan:
    try:
        scan = family.steps().read(host, terms)
        if terms.holding or (terms.target.by_cdi and terms.selections and not terms.target.has_every_device):
            scan = scan._replace(ownerless=tuple(_ownerless(host, family, terms, scan)))
        if placing or terms.surveying:
            devices, idle = (tuple(_placed(host, d) for d in group) for group in (scan.devices, scan.idle))
            return scan._replace(devices=devices, idle=idle)
    except OSError as error:
        return Scan(failure=unreadable(HOST, error))
    except BadInput as error:
        if not terms.by_default:
            raise
        return Scan(failure=SET_UP.finding(HOST, str(error), "correct that file"))
    return scan


def _ownerless(host: Host, family: Family, terms: Terms, scan: Scan) -> Iterator[str]:
    owned = {node.path for device in scan.devices for node in device.nodes}
    for path in sorted(terms.target.given.paths - owned):
        stem = path.rstrip("0123456789")
        if stem == path or (listing := family.numbered_nodes.get(stem)) is None:
            continue
        with suppress(OSError):
            if listing and host.stat(f"{listing}/{path.rpartition('/')[2]}"):
                continue
            # With no list to go by, it takes a card on the bus: a Jetson's GPU has such a node too.
            if listing or scan.devices or scan.idle:
                yield path


def _placed(host: Host, device: Device) -> Device:
    try:
        return device._replace(numa=pci.numa_node(host, device.bdf))
    except OSError as error:
        return device._replace(unplaced=unreadable(device.label, error))


def every_device(facts: Facts) -> dict[str, list[Device]]:
    """By family, in the registry's order. One family's device is not another's idle function."""
    taken = {device.name for _, scan in facts.values() for device in scan.devices}
    scans = ((family.name, facts[family.name][1]) for family in FAMILIES if family.name in facts)
    return {name: [*scan.devices, *(d for d in scan.idle if d.bdf not in taken)] for name, scan in scans}
