"""What each fault of the host means for one family's share."""

import re

from .causes import Cause, about_node
from .devices import with_instances
from .families import FAMILIES
from .faults import BadNode, DanglingLink, Departure, NoDriver, Unreadable
from .standing import INJECTS, STANDS_ASIDE, VERIFIES, VOUCHES


def weigh(share, fault):
    if share.case.pod and share.given:
        weigh_allocation(share, fault)
    if share.standing != STANDS_ASIDE:
        WEIGHERS[type(fault)](share, fault)
    elif isinstance(fault, Unreadable) and reads_all_the_same(share, fault):
        share.may.append(cannot_read(fault))


def weigh_allocation(share, fault):
    """The pod's nodes are its own, so only a fault in a device counts."""
    allocated = [device for device in share.case.pod.allocated if device.family is share.family]
    if isinstance(fault, NoDriver | DanglingLink | Departure) and parts_of(fault.device, allocated):
        is_judged = share.family.sign in (None, *share.given) and parts_of(fault.device, share.held)
        is_certain = isinstance(fault, NoDriver) and is_judged
        (share.must_as_pod if is_certain else share.may_as_pod).append(Cause(f"{fault.device} is broken"))


def reads_all_the_same(share, fault):
    """Whether devhook needs the file, though no one asked for the family."""
    return share.hides_in_sysfs and may_depend_on(share, fault)


def cannot_read(fault):
    why = f"{fault.path} cannot be read"
    return Cause(why, fault.words, blinds=True, is_read_error=True, subject=fault.device and fault.device.bdf)


def parts_of(device, devices):
    return [each for each in devices if each.card is device]


def lose(share, device, why, certain=True):
    lost = parts_of(device, share.granted)
    if lost or parts_of(device, share.undecided):
        (share.must if lost and certain else share.may).append(Cause(why, lost_devices=lost))


def is_unallocated(share, device):
    """A broken device cannot show the hook that the job's cgroup denies it."""
    is_meant = any(each.everything or each.auto or device in each.named for each in share.selections)
    return is_meant and device.family is share.family and device.card in share.case.outside


def is_known_to_be_anothers(share, device):
    """Slurm's ids tell, where all else is sound and no GPU is divided."""
    step, resource = share.case.step, device.family.resource
    if not step or resource not in step.resources or len(share.case.faults) > 1:
        return False
    is_told = step.controller_answers or (resource == "gpu" and step.lists_every_gpu)
    is_divided = any(each.instances for each in step.resources[resource])
    return is_told and not is_divided and device not in step.allocated(resource)


def weigh_bad_node(share, fault):
    if share.standing == VERIFIES:
        return  # The pod's nodes are its own.
    cause, needs = about_node(f"{fault.path} is {fault.how}", fault.path), share.needs
    if share.standing == VOUCHES and share.case.has_fresh_specs:
        # `devhook cdi` leaves out the whole device.
        cause.lost_devices = [d for d in share.granted if fault.path in (*d.nodes, *d.family.shared_nodes)]
    open_needs = share.needs_if_given(share.undecided)
    if fault.path in needs.required:
        share.must.append(cause)
    elif fault.path in needs.optional | needs.closed | open_needs.required | open_needs.closed:
        share.may.append(cause)
    for device in with_instances(share.case.outside):
        is_meant = is_unallocated(share, device)
        if is_meant and fault.path in device.telling_nodes and not is_known_to_be_anothers(share, device):
            share.may.append(cause)
            share.undecided += with_instances([device.card])
    if is_counted_past(share, fault.path):
        share.may.append(Cause(f"{cause.why}, and may be this task's", cause.words, blinds=True))


def is_counted_past(share, path):
    """Whether an index depends on which task has the GPU with this node."""
    step = share.case.step
    if not step or share.family.resource != "gpu" or "gpu" not in step.resources or step.is_known("gpu"):
        return False
    broken = (gpu for gpu in step.resources["gpu"] if path in gpu.telling_nodes)
    return any(
        each.bdf > gpu.bdf
        for gpu in broken
        for selection in share.selections
        if any(re.fullmatch(r"\^?\d+([-:]\d+)?", word) for word in selection.words)
        for each in (named.card for named in (*selection.named, *selection.excluded))
    )


def weigh_no_driver(share, fault):
    lose(share, fault.device, f"{fault.device} has no driver")


def weigh_dangling_link(share, fault):
    node = fault.device.entries[fault.target]
    lose(share, fault.device, f"{fault.target} has gone", node is None or node in share.needs.required)
    if is_unallocated(share, fault.device):
        share.may.append(Cause(f"{fault.target} has gone, and may have been the job's"))
        share.undecided.append(fault.device)


def weigh_departure(share, fault):
    device, why = fault.device, f"{fault.device} left during the start"
    if device.family is not share.family:
        return
    if fault.moment == "exec" and not (share.refuses and share.standing == INJECTS):
        # The wrapper has promised nothing, so the hook's indices count the devices that remain.
        share.must, share.may = [], [*share.may, *share.must, Cause(why, blinds=True, silent=True)]
        return
    if share.by_default:
        # The docs promise no last look at a default's devices.
        share.may.append(Cause(why, lost_devices=parts_of(device, share.granted), silent=True))
    else:
        lose(share, device, why)
    if share.family.class_directory and share.hides_in_sysfs and device in share.bystanders():
        share.may.append(Cause(f"{why}, and was to stay in sysfs", (device.name,), blinds=True))


def weigh_unreadable(share, fault):
    """Never a must: the probe shows whether devhook found the whole set some other way."""
    if may_depend_on(share, fault) or may_sway_auto(share, fault):
        share.may.append(cannot_read(fault))
    step, gpu = share.case.step, fault.device
    if step and gpu and gpu.family is share.family and gpu.instances and fault.path in gpu.files:
        # With no sign of MIG mode left, devhook may plan for the whole step after all.
        share.undecided += [each for each in step.allocated("gpu") if each in share.case.outside]
        share.must, share.may = [], share.may + share.must


def may_sway_auto(share, fault):
    device = fault.device
    if not share.uses_auto:
        return False
    if device is None:
        return any(fault.path in (*f.listings, *f.shared_files) for f in FAMILIES if f.is_gpu)
    if share.anchors is None:
        return device in share.pool or device.family.is_gpu
    return device in share.pool or bool(parts_of(device, share.anchors))


def may_depend_on(share, fault):
    device, family = fault.device, share.family
    if device is None:
        return fault.path in (*family.listings, *family.shared_files)
    if parts_of(device, [*share.granted, *share.undecided]):
        return True
    takes_any = any(selection.everything or selection.auto for selection in share.selections)
    if fault.path.endswith(("/vendor", "/class")) and takes_any:
        return True
    if device.family is not family:
        return False
    if share.case.step and family.resource in share.case.step.resources and fault.path in device.files:
        return True  # It tells which node is the device's, and so whose the device is.
    # Without the file, there is no telling that this is the device that was named, excluded or denied.
    aliases = (pair for each in with_instances([device]) for pair in each.aliases.items())
    hidden = {alias for alias, source in aliases if source == fault.path}
    for selection in share.selections:
        wanted = selection.counted if selection.everything else selection.named
        if hidden & {word.removeprefix("^") for word in selection.words}:
            return True
        if parts_of(device, selection.named) or (device in wanted and hidden & set(share.case.deny)):
            return True
        if hidden and selection.unknown:
            return True
        if hidden and family.counts_by_reading and counts_past(device, selection):
            return True
    return False


def counts_past(device, selection):
    """Whether it needs to know how many devices that function has."""
    words = [word.removeprefix("^") for word in selection.words]
    by_index = any(word.replace("-", "").isdecimal() for word in words)
    meant = (*selection.named, *selection.excluded)
    # Any GPU that is divided may be the one whose partition could not be read.
    divided = [each for each in selection.counted if not each.function]
    in_doubt = [device, *divided]
    first = min(each.bdf for each in in_doubt)
    return (
        (selection.everything and bool(divided))
        or any(each.bdf in {other.bdf for other in in_doubt} for each in selection.named)
        or (by_index and any(each.bdf >= first for each in meant))
    )


WEIGHERS = {
    BadNode: weigh_bad_node,
    NoDriver: weigh_no_driver,
    DanglingLink: weigh_dangling_link,
    Unreadable: weigh_unreadable,
    Departure: weigh_departure,
}
