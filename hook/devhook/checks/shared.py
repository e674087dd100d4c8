"""The checks that hold for every family."""

from collections.abc import Iterator

from devhook.errors import shorten
from devhook.families import family_named
from devhook.families.covers import given_against_policy
from devhook.model.caller import BY_VARIABLE, BY_VOLUME, LATER, NOBODY, UNSET_IN_POD
from devhook.model.checks import (
    BROKEN,
    CONTAINER,
    DEGRADED,
    DEVICE_NODE,
    EXPECT,
    GRANTED_BY_OTHERS,
    HOST,
    MEMLOCK,
    NOTHING_GRANTED,
    OVER_ALLOCATION,
    REMARK,
    STALE_NODE,
    TRY_AGAIN,
    UNREADABLE,
    Check,
    Finding,
)
from devhook.model.grant import ACCELERATOR, ADAPTER, GUEST_DEVICE, Observation, Terms
from devhook.model.selection import device_key

# MPI and NCCL register far more than the usual 64 KiB or 8 MiB, and a guest pins all of its memory.
LOW_MEMLOCK = 1 << 30
# How the SR-IOV device plugin and KubeVirt say what they allocated.
_PLUGIN_VARIABLES = ("PCIDEVICE_", "PCI_RESOURCE_", "MDEV_PCI_RESOURCE_")


def gets_nothing(seen: Observation) -> bool:
    """Says whether a variable's `all` or `auto` gives no device, and no other finding says why."""
    terms, findings = seen.terms, (*seen.grant.edits.findings, *seen.findings)
    if seen.held or not terms.takes_any or terms.stance.asker != BY_VARIABLE:
        return False
    return all(finding.check.effect in (DEGRADED, REMARK) for finding in findings)


def unsupported_hardware(seen: Observation) -> Iterator[Finding]:
    """Images set `all`, so a host with no such hardware draws nothing. Unusable hardware warns."""
    family, scan = family_named(seen.grant.family), seen.scan
    if family.role != ACCELERATOR or scan.devices or not (seen.terms.stance.gives and gets_nothing(seen)):
        return
    reasons = [(f"{d.label}: {d.unavailable.text}", d.unavailable.remedy) for d in scan.idle if d.unavailable]
    for why, remedy in (
        [(scan.unsupported, "install its vendor's container tool")] if scan.unsupported else reasons[:1]
    ):
        text = f"it gives no {family.noun}, though the host has one: {why}"
        yield NOTHING_GRANTED.finding(" ".join(map(str, seen.terms.selections)), text, remedy)


def expected_devices(seen: Observation) -> Iterator[Finding]:
    """A card that has left the bus is absent from `all`. It may or may not have been wanted otherwise."""
    terms, stance = seen.terms, seen.terms.stance
    for selection in terms.selections:
        if selection.all and terms.acts_on_all:
            yield from shortfall(seen, selection.variable, EXPECT)
        elif (
            (selection.all or selection.auto)
            and seen.held
            and (stance.gives or not terms.spec.has_every_device)
        ):
            yield from shortfall(seen, selection.variable, EXPECT.meaning(DEGRADED))


def shortfall(seen: Observation, variable: str, check: Check) -> Iterator[Finding]:
    terms, counts = seen.terms, seen.scan.counts
    # Another family's variable asks for what this family's widest one counts.
    for key, things, found in [counts[variable]] if variable in counts else list(counts.values())[-1:]:
        if found < terms.expect[key]:
            text = f"has {found} of the {terms.expect[key]} expected {things}"
            remedy = f"compare `devhook list` with lspci, or change expect.{key} in {terms.policy_name}"
            yield check.finding(HOST, f"it {text}", remedy, cause=f"the host {text}")


def memlock(seen: Observation) -> Iterator[Finding]:
    role, caller, limit = family_named(seen.grant.family).role, seen.terms.caller, seen.terms.spec.memlock
    # KubeVirt raises a guest's limit after its pod has started.
    pins_memory = role == ADAPTER or (role == GUEST_DEVICE and not caller.in_pod)
    if pins_memory and seen.held and limit is not None and limit < LOW_MEMLOCK:
        text = f"the memlock limit is {limit >> 10} KiB, so registering memory with a device will fail"
        yield MEMLOCK.blaming(caller.advice.fault).finding(CONTAINER, text, caller.advice.memlock)


def plugins_allocation(seen: Observation) -> Iterator[Finding]:
    """After a rebind or a reboot, a plugin's remembered node can be another device's."""
    terms = seen.terms
    # What came with a directory is more than was allocated, on purpose.
    given = [audit for audit in seen.grant.audits if not audit.incidental and audit.device in seen.held]
    variables = [name for name in terms.env if _stands_for_nodes(name, seen)] if given else []
    allocated = {device_key(word): name for name in variables for word in terms.words(name)}
    if not (others := [audit for audit in given if allocated.keys().isdisjoint(audit.device.keys)]):
        return
    held, labels = {key for device in seen.held for key in device.keys}, (a.device.label for a in others)
    has, check = shorten(", ".join(labels)), GRANTED_BY_OTHERS._replace(effect=BROKEN)
    for device in seen.scan.devices:
        for key in [key for key in device.keys if key in allocated and key not in held][:1]:
            text = f"{shorten(allocated[key], 80)} names it, but the container has {has}"
            yield Finding(check, device.label, text, terms.caller.advice.regrant, origin=others[0].origin)


def _stands_for_nodes(variable: str, seen: Observation) -> bool:
    """The SR-IOV plugin lists a resource's nodes beside it, and gives none for a plain network function."""
    if not variable.startswith(_PLUGIN_VARIABLES):
        return False
    listed = seen.terms.env.get(f"{variable}_INFO")
    return listed is None or any(prefix in listed for prefix in family_named(seen.grant.family).node_prefixes)


def ownerless_nodes(seen: Observation) -> Iterator[Finding]:
    """Its device has lost its driver or left, or a plugin or CDI spec remembers an older number."""
    terms = seen.terms
    for path in seen.scan.ownerless if terms.stance.giver not in (LATER, NOBODY) else ():
        doubt = next((device.doubt for device in seen.scan.devices if device.doubt and not device.nodes), "")
        text = (
            f"the container was given it, but no {family_named(seen.grant.family).noun} of this host has it"
        )
        origin = BY_VARIABLE if _has_all_by_cdi(terms) else terms.origin_of(path)
        if doubt:  # That device may be the owner.
            yield Finding(UNREADABLE, path, f"it is not verified: {doubt}", TRY_AGAIN, origin=BY_VOLUME)
        else:
            yield Finding(STALE_NODE, path, text, terms.caller.advice.regrant, origin=origin)


def parts_without_their_device(seen: Observation) -> Iterator[Finding]:
    """A device is known by its first node, so one that lacks just that one would pass for not given."""
    terms, paths = seen.terms, seen.terms.spec.given.paths
    if not terms.holding or terms.stance.giver in (LATER, NOBODY):
        return
    explained = {node.path for device in seen.held for node in device.nodes}
    explained.update(device.nodes[0].path for device in seen.scan.devices if device.nodes)
    for device in (device for device in seen.scan.devices if device.nodes and device not in seen.held):
        if given := paths.intersection(n.path for n in device.nodes if not n.optional) - explained:
            explained |= given
            text = f"{device.nodes[0].path} is missing in the container, which has {min(given)}"
            finding = device.finding(DEVICE_NODE, text, terms.caller.advice.regrant)
            yield finding._replace(origin=terms.origin_of(min(given)))


def denied_since(seen: Observation) -> Iterator[Finding]:
    """A CDI spec that is older than the policy goes on giving what the policy has taken back."""
    terms = seen.terms
    if _has_all_by_cdi(terms) and not terms.spec.has_every_device:
        for device in filter(terms.denies, seen.scan.devices):
            yield from given_against_policy(device, device.nodes, terms)


def _has_all_by_cdi(terms: Terms) -> bool:
    return terms.caller.by_cdi and any(selection.all for selection in terms.selections)


def over_allocation(seen: Observation) -> Iterator[Finding]:
    """Where devhook gives a pod that was allocated none, the variable is how its admin chose to do it."""
    terms, family = seen.terms, family_named(seen.grant.family)
    allocation, asking = terms.caller.allocation, " ".join(map(str, terms.selections))
    if not terms.caller.in_pod or terms.caller.by_cdi:
        return
    if terms.stance.gives:
        allocated = [d for d in seen.scan.devices if d.nodes and terms.spec.given.holds(d.nodes[0])]
        taken = seen.grant.chosen if allocated and seen.scan.network else ()
        more = [device for device in taken if device in seen.held and device not in allocated]
    else:
        # A vendor's runtime may have replaced the value.
        asking = " ".join(name for name in family.variables if name in allocation.variables)
        allocated = [device for device in seen.held if allocation.is_own(device)]
        more = list(filter(allocation.is_others, seen.held)) if asking and not terms.spec.sys_admin else []
    if more:
        names = shorten(", ".join(device.name for device in more))
        share = f"beyond the {len(allocated)} that the pod was" if allocated else "that the pod was not"
        text = f"it takes {names} {share} allocated, and the cluster may give those to other pods"
        other_way = (
            UNSET_IN_POD if allocation.promised and not terms.stance.gives else "set the variable to void"
        )
        remedy = f"request them in the pod's resources, or {other_way}"
        yield OVER_ALLOCATION.finding(asking, text, remedy)


CHECKS = (
    expected_devices,
    unsupported_hardware,
    memlock,
    plugins_allocation,
    ownerless_nodes,
    parts_without_their_device,
    denied_since,
    over_allocation,
)
