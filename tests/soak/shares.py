"""One family's share of a start: the devices that the request means, and what is wrong with the request."""

from .affinity import possible_choices
from .causes import Cause, about_node
from .devices import Needs, nodes_of, with_instances
from .faults import DanglingLink, NoDriver, Unreadable
from .requests import DEFAULT
from .standing import (
    INJECTS,
    STANDS_ASIDE,
    VERIFIES,
    VOUCHES,
    given_by_others,
    selections_in_force,
    standing_of,
)


class Share:
    def __init__(self, case, family, anchors):
        """`anchors` are the container's GPUs, or None where the docs leave that open."""
        self.case, self.family, self.anchors = case, family, anchors
        self.selections = selections_in_force(case, family)
        self.standing = standing_of(case, family, self.selections)
        self.by_default = any(selection.source == DEFAULT for selection in self.selections)
        self.given = given_by_others(case, family)
        # Either of a MIG instance's two capability nodes shows that it is meant.
        devices = with_instances(case.host.of(family))
        self.held = [d for d in devices if self.given.intersection(d.nodes[: 2 if d.parent else 1])]
        # The devices that it must have whole, and those of which the docs leave that open.
        self.granted, self.undecided = [], []
        # The causes that must stop it, and those that may.
        self.must, self.may = [], []
        # The adapters among which `auto` chooses.
        self.pool = []
        self.needs = Needs()
        # As a default of `none` does, and one of `auto` in a container that has no GPU.
        gives_nothing = any(each.none or (each.auto and anchors == []) for each in self.selections)
        self.only_hides_what_is_closed = self.by_default and gives_nothing
        if self.standing == VERIFIES:
            self.verify()
        elif self.standing != STANDS_ASIDE:
            self.give()
        # The same for what a pod was allocated, which stops it whether or not a variable asks.
        self.must_as_pod, self.may_as_pod = [], []
        if case.pod and self.given and (family.sign in (None, *self.given) or self.standing == VERIFIES):
            self.judge_allocation()

    @property
    def is_asked_for(self):
        return bool(self.selections) and not self.by_default

    @property
    def hides_in_sysfs(self):
        pod = self.case.pod
        return self.standing == INJECTS or bool(pod and pod.hides_sysfs and not pod.privileged)

    @property
    def refuses(self):
        """Whether a cause stops the start. Otherwise it draws a warning."""
        return self.case.enforce and self.is_asked_for

    @property
    def uses_auto(self):
        return self.standing == INJECTS and any(selection.auto for selection in self.selections)

    def is_on_offer(self, device):
        return not self.case.denies(device) and device.card not in self.case.outside

    def take_named(self, selection):
        for device in selection.named:
            if self.case.denies(device):
                self.must.append(Cause(f"{device} is denied"))
            elif device.card in self.case.outside:
                self.must.append(Cause(f"{device} is outside the job's cgroup"))
            else:
                self.granted.append(device)

    def give(self):
        for selection in self.selections:
            if selection.unknown:
                self.must.append(Cause("a selector is unknown"))
            self.take_named(selection)
            if selection.everything:
                self.check_count(selection)
                counted = self.family.counted(selection.variable, self.case.devices_of(self.family))
                self.granted += filter(self.is_on_offer, counted)
            elif selection.auto:
                self.take_nearest(selection)
        excluded = with_instances(device for each in self.selections for device in each.excluded)
        wanted = dict.fromkeys(with_instances(self.granted))
        self.granted = [device for device in wanted if device not in excluded and self.is_on_offer(device)]
        self.needs = self.family.needs(self.granted, self.case)
        self.may += self.needs.doubts + self.needs_if_given(self.undecided).doubts
        for causes, needs in ((self.must, self.needs), (self.may, self.needs_if_given(self.undecided))):
            closed = (node for node in sorted(needs.required) if not self.case.can_open(node))
            causes += [about_node(f"{node} is closed to the user", node) for node in closed]
        if self.standing == VOUCHES and not self.case.has_fresh_specs:
            self.must += [about_node(f"policy has taken {n} back", n) for n in sorted(self.needs.barred)]

    def needs_if_given(self, devices):
        return self.family.needs(devices, self.case) if devices else Needs()

    def check_count(self, selection):
        family, present = self.family, self.case.host.of(self.family)
        half_gone = [fault.device for fault in self.case.faults if isinstance(fault, NoDriver | DanglingLink)]
        for variable, key in family.variables:
            expected, cause = self.case.policy["expect"].get(key, 0), Cause(f"expect.{key} is not met")
            if family.found(variable, present) < expected and variable == selection.variable:
                self.must.append(cause)
            elif family.found(variable, [device for device in present if device not in half_gone]) < expected:
                self.may.append(cause)

    def take_nearest(self, selection):
        gpus = self.anchors
        case, self.pool = self.case, list(filter(self.is_on_offer, selection.counted))
        if gpus is None:
            self.undecided = self.pool
            self.may.append(Cause("it may have no GPU to be near", ("auto",)))
        elif not gpus:
            self.must += [Cause("it has no GPU to be near", ("GPU",))] * (not self.by_default)
        elif not self.pool:
            self.must.append(Cause("there is no adapter to choose from"))
        elif case.step and case.step.binds(self.family):
            # A function with no driver has no node, and so is in no task's allocation.
            self.granted += [device for device in self.pool if device.nodes]
        else:
            shaken = [f.device for f in case.faults if isinstance(f, NoDriver | DanglingLink | Unreadable)]
            preferred = [device for device in case.preferred if device.family is self.family]
            choices = list(possible_choices(self.pool, gpus, preferred, shaken))
            self.granted += [device for device in self.pool if all(device in each for each in choices)]
            possible = [device for device in self.pool if any(device in each for each in choices)]
            self.undecided = [device for device in possible if device not in self.granted]

    def bystanders(self):
        """Devices that stay though they were not granted: the spec has them, or the variable leaves them."""
        case = self.case
        if not case.shares_dev:
            return self.held
        taking = [] if self.only_hides_what_is_closed else self.selections
        counted = [device for selection in taking for device in selection.counted]
        return [d for d in case.host.of(self.family) if d not in counted and d not in case.outside]

    def vital_nodes(self, devices):
        """A plugin need not give the nodes that a device computes without."""
        shared = self.needs_if_given(devices).required.intersection(self.family.shared_nodes)
        return {node for device in devices for node in device.telling_nodes} | shared - {
            "/dev/nvidia-uvm-tools"
        }

    def gaps(self, nodes, present):
        closed = (
            [] if self.family.owner_may_change else [n for n in nodes & present if not self.case.can_open(n)]
        )
        return [
            *(about_node(f"{node} is not in the pod", node) for node in sorted(nodes - present)),
            *(about_node(f"{node} is closed to the pod's user", node) for node in sorted(closed)),
        ]

    def verify(self):
        """A named device must be there, and whole."""
        for selection in self.selections:
            if selection.unknown:
                # `all` passes in a pod, and yet an unknown selector refuses even beside it.
                (self.may if selection.everything else self.must).append(Cause("a selector is unknown"))
            self.take_named(selection)
        self.undecided = [device for device in self.held if device not in self.granted]
        self.needs = Needs(self.vital_nodes([*self.granted, *self.held]))
        self.must += self.gaps(self.vital_nodes(self.granted), self.given)
        every = self.needs_if_given(self.granted)
        self.may += self.gaps(every.required, self.given) + every.doubts

    def judge_allocation(self):
        """Each device that a pod has must be whole, with what devhook adds to it."""
        others = [d for d in self.held if self.by_default or d not in self.granted]
        adding = [*self.granted, *self.undecided] if self.standing == INJECTS else []
        added = self.needs_if_given(adding) if adding or self.standing != INJECTS else self.needs
        self.must_as_pod += self.gaps(self.vital_nodes(others), self.given | added.required | added.optional)
        every = self.needs_if_given(others)
        self.may_as_pod += self.gaps(every.required, self.given) + every.doubts
        if self.family.sign and not self.held and not self.selections:
            self.may_as_pod.append(Cause("it has no render node", ("render node",)))

    def gpus(self):
        """Those that `auto` is to be near, or None where the docs leave that open."""
        case = self.case
        is_unchecked = self.standing == VERIFIES and any(cause.is_read_error for cause in self.may)
        if self.must or is_unchecked or (self.may and not self.refuses):
            return None
        if self.standing in (INJECTS, VOUCHES):
            return self.granted
        if case.shares_dev and case.host.of(self.family) and (case.step or self.selections):
            return None
        if self.given:
            named = [device for selection in self.selections for device in selection.named]
            is_partial = not self.needs_if_given(self.held).required <= self.given
            has_fault = any(getattr(fault, "device", None) in self.held for fault in case.faults)
            has_only_instances = not nodes_of(self.held) <= nodes_of(d for d in self.held if not d.parent)
            if is_partial or has_fault or has_only_instances or (named and set(named) != set(self.held)):
                return None
        return self.held
