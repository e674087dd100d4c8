"""Random pods, and what a device plugin gives them."""

from dataclasses import dataclass, field

from .devices import with_instances
from .families import FAMILIES

ALLOW_NAMESPACES = ["training", "team-*"]
# Whether that list has each.
NAMESPACES = {"training": True, "team-a": True, "default": False, "training-2": False}


@dataclass
class Pod:
    namespace: str
    policy_has_list: bool
    privileged: bool
    hides_sysfs: bool
    # What the plugin means to give, and the nodes that it does give.
    allocated: list = field(default_factory=list)
    nodes: set = field(default_factory=set)

    @property
    def may_take_devices(self):
        return self.privileged or (self.policy_has_list and NAMESPACES[self.namespace])


def random_pod(rng):
    namespace = rng.choice(list(NAMESPACES))
    return Pod(namespace, rng.random() < 0.7, privileged=rng.random() < 0.1, hides_sysfs=rng.random() < 0.3)


def allocate(rng, case):
    """Mostly what the pod names, and at times with a node too few. The plugin knows nothing of faults."""
    pod, named = case.pod, [device for selection in case.selections for device in selection.named]
    if pod.privileged:
        return
    for family in FAMILIES:
        serves = rng.random() < (0.4 if pod.may_take_devices and family.given_in_pods else 0.9)
        own = with_instances(case.host.of(family)) if serves else []
        devices = [device for device in own if rng.random() < (0.95 if device in named else 0.2)]
        if devices:
            pod.allocated += devices
            pod.nodes |= family.needs(devices, case).required
    if pod.nodes and rng.random() < 0.25:
        pod.nodes.remove(rng.choice(sorted(pod.nodes)))
