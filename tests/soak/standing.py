"""What devhook is to do about one family in one container, by docs/rule.md."""

from .devices import nodes_of
from .requests import CDI

# It adds the nodes; it vouches for those of its own CDI spec; it checks a device plugin's; no one asked.
INJECTS, VOUCHES, VERIFIES, STANDS_ASIDE = "injects", "vouches", "verifies", "stands aside"


def selections_in_force(case, family):
    own = [selection for selection in case.selections if selection.family is family]
    if not own and (not case.pod or case.pod.may_take_devices):
        own = [default for default in case.defaults if default.family is family]
    return [selection for selection in own if not selection.void]


def given_by_others(case, family):
    """The family's nodes that the runtime makes."""
    if case.pod:
        allocated = [device for device in case.pod.allocated if device.family is family]
        return case.pod.nodes & family.needs(allocated, case).required if allocated else set()
    by_cdi = [each for each in case.selections if each.source == CDI and each.family is family]
    devices = [device for each in by_cdi for device in (each.counted if each.everything else each.named)]
    if case.has_fresh_specs:
        devices = [device for device in devices if not case.denies(device)]
    nodes = nodes_of(devices).union(*((*device.extras, *family.shared_nodes) for device in devices))
    return nodes - family.needs(devices, case).barred if devices and case.has_fresh_specs else nodes


def standing_of(case, family, selections):
    if not selections:
        return STANDS_ASIDE
    if selections[0].source == CDI:
        return VOUCHES
    is_kept_from_pod = case.pod and not (case.pod.may_take_devices and family.given_in_pods)
    given = given_by_others(case, family)
    has_marks = family.marks and all(any(node.startswith(mark) for node in given) for mark in family.marks)
    return VERIFIES if is_kept_from_pod or has_marks else INJECTS
