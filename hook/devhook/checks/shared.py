"""The checks that hold for every family."""

from collections.abc import Iterator

from devhook.errors import REQUEST, WARN, Finding, shorten
from devhook.families import family_named
from devhook.model.checks import (
    CONTAINER,
    DEVICE_NODE,
    GRANTED_BY_OTHERS,
    MEMLOCK,
    OVER_ALLOCATION,
    UNREADABLE,
    WITHHELD,
)
from devhook.model.grant import ADAPTER, DEFER, GUEST_DEVICE, INJECT, Grant
from devhook.model.selection import device_key

# MPI and NCCL register far more than the usual 64 KiB or 8 MiB, and a guest pins all of its memory.
LOW_MEMLOCK = 1 << 30
_RENEW = "run `devhook cdi` again"
# How the SR-IOV device plugin and KubeVirt say what they allocated.
_PLUGIN_VARIABLES = ("PCIDEVICE_", "PCI_RESOURCE_", "MDEV_PCI_RESOURCE_")


def memlock(grant: Grant) -> Iterator[Finding]:
    family, target = family_named(grant.family), grant.terms.target
    # KubeVirt raises a guest's limit after its pod has started.
    raised_later = target.in_pod and family.role == GUEST_DEVICE
    if not (family.pins_memory and grant.held) or raised_later or target.memlock is None:
        return
    if target.memlock < LOW_MEMLOCK:
        text = (
            f"the memlock limit is {target.memlock >> 10} KiB, so registering memory with a device will fail"
        )
        if target.in_pod:
            remedy = (
                "add the IPC_LOCK capability, or have the admin set LimitMEMLOCK=infinity for the runtime"
            )
            yield MEMLOCK.finding(CONTAINER, text, remedy)._replace(fault=REQUEST)
        elif target.under_slurm:
            remedy = (
                "PropagateResourceLimitsExcept=MEMLOCK in slurm.conf, and LimitMEMLOCK=infinity for slurmd"
            )
            yield MEMLOCK.finding(CONTAINER, text, remedy)
        else:
            remedy = "ulimit -l unlimited" if target.under_enroot else "--ulimit memlock=-1"
            yield MEMLOCK.finding(CONTAINER, text, remedy)._replace(fault=REQUEST)


def plugins_allocation(grant: Grant) -> Iterator[Finding]:
    """After a rebind or a reboot, a plugin's remembered node can be another device's."""
    terms = grant.terms
    # What came with a directory is more than was allocated, on purpose.
    given = [audit.device for audit in grant.audits if audit.device in grant.held and not audit.incidental]
    variables = [name for name in terms.env if name.startswith(_PLUGIN_VARIABLES)] if given else []
    allocated = {device_key(word): name for name in variables for word in terms.words(name)}
    if not (others := [device.label for device in given if allocated.keys().isdisjoint(device.keys)]):
        return
    held = {key for device in grant.held for key in device.keys}
    for device in grant.scan.devices:
        for key in [key for key in device.keys if key in allocated and key not in held][:1]:
            text = (
                f"{shorten(allocated[key], 80)} names it, but the container has {shorten(', '.join(others))}"
            )
            yield GRANTED_BY_OTHERS.finding(device.label, text, "restart the device plugin, and then the pod")


def ownerless_nodes(grant: Grant) -> Iterator[Finding]:
    """Its device has lost its driver or left, or a plugin or CDI spec remembers an older number."""
    doubt = next((device.doubt for device in grant.scan.devices if device.doubt and not device.nodes), "")
    for path in grant.scan.ownerless if grant.choice.mode != DEFER else ():
        text = f"the container was given it, but no {family_named(grant.family).noun} of this host has it"
        if doubt:  # That device may be the owner.
            yield UNREADABLE.finding(path, f"it is not verified: {doubt}", "start it again; dmesg", WARN)
        elif _has_all_by_cdi(grant):
            yield DEVICE_NODE.finding(path, text, f"devhook doctor; then {_RENEW}")
        else:
            yield GRANTED_BY_OTHERS.finding(path, text, "devhook doctor; then renew what grants it")


def denied_since(grant: Grant) -> Iterator[Finding]:
    """A CDI spec that is older than the policy goes on giving what the policy has taken back."""
    terms = grant.terms
    if _has_all_by_cdi(grant) and not terms.target.has_every_device:
        for device in filter(terms.denies, grant.scan.devices):
            for node in (node for node in device.nodes if node.path in terms.target.given.paths):
                text = f"policy does not hand out {node.path}, which the container was given"
                yield WITHHELD.finding(device.label, text, _RENEW)


def _has_all_by_cdi(grant: Grant) -> bool:
    return grant.terms.target.by_cdi and any(selection.all for selection in grant.choice.selections)


def over_allocation(grant: Grant) -> Iterator[Finding]:
    """A pod with no allocation draws none: there, the variable is how its admin chose to give adapters."""
    target, choice = grant.terms.target, grant.choice
    if (
        not target.in_pod
        or target.by_cdi
        or choice.mode != INJECT
        or family_named(grant.family).role != ADAPTER
    ):
        return
    allocated = {d for d in grant.scan.devices if d.nodes and target.given.holds(d.nodes[0])}
    if allocated and (more := [d.name for d in choice.devices if d in grant.held and d not in allocated]):
        text = (
            f"it takes {shorten(', '.join(more))} beyond the {len(allocated)} that the pod was allocated,"
            " and the device plugin may give those to other pods"
        )
        remedy = "request more of the device plugin's resource, or set the variable to void"
        yield OVER_ALLOCATION.finding(" ".join(map(str, choice.selections)), text, remedy)


SHARED = (memlock, plugins_allocation, ownerless_nodes, denied_since, over_allocation)
