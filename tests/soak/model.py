"""What a start must come to, by the docs. It imports nothing of devhook's."""

import os
from dataclasses import dataclass

from .families import FAMILIES
from .faults import BadNode, DanglingLink, Departure, NoDriver, Unreadable


@dataclass
class Cause:
    """A reason to refuse, and what a refusal for that reason has in it."""

    why: str
    words: tuple = ()


def naming_node(why, path):
    return Cause(why, (os.path.basename(path),))


class Expectation:
    def __init__(self, case, departed):
        self.case = case
        self.selections = [selection for selection in case.selections if not selection.void]
        self.families = [f for f in FAMILIES if any(selection.family is f for selection in self.selections)]
        self.must_refuse, self.may_refuse = [], []
        self.granted, self.nodes, self.optional_nodes, self.closed_nodes = [], set(), set(), set()
        for selection in self.selections:
            self.select(selection)
        for family in self.families:
            self.add_nodes(family)
        weighers = {
            BadNode: self.weigh_bad_node,
            NoDriver: self.weigh_no_driver,
            DanglingLink: self.weigh_dangling_link,
            Unreadable: self.weigh_unreadable,
            Departure: self.weigh_departure,
        }
        for fault in case.faults:
            if departed or fault is not case.departure:
                weighers[type(fault)](fault)

    def denied(self, device):
        return any(word in self.case.deny for word in device.selectors)

    def is_beside_the_point(self, family):
        has_hardware = any(device.family is family for device in self.case.devices)
        return family.lenient and not (has_hardware or self.case.policy["expect"].get(family.name))

    def only_warns(self, selection):
        family = selection.family
        has_one = self.case.shares_dev and self.case.host.of(family)
        return selection.unknown and family.yields_to_shared_dev and bool(has_one)

    def select(self, selection):
        if self.is_beside_the_point(selection.family):
            return
        if self.only_warns(selection):
            if self.case.faults:
                self.may_refuse.append(Cause("a selector is unknown, and a fault may leave it no device"))
            return
        if selection.unknown:
            self.must_refuse.append(Cause("a selector is unknown"))
        self.must_refuse += [
            Cause(f"{device} is denied") for device in selection.named if self.denied(device)
        ]
        wanted = selection.counted if selection.everything else selection.named
        self.granted += [d for d in wanted if not self.denied(d) and d not in selection.excluded]
        if not selection.everything:
            return
        family = selection.family
        for variable, key in family.variables:
            present = self.case.host.of(family)
            expected = self.case.policy["expect"].get(key, 0)
            half_gone = [f.device for f in self.case.faults if isinstance(f, NoDriver | DanglingLink)]
            cause = Cause(f"expect.{key} is not met")
            if family.found(variable, present) < expected and variable == selection.variable:
                self.must_refuse.append(cause)
            elif family.found(variable, [device for device in present if device not in half_gone]) < expected:
                self.may_refuse.append(cause)

    def add_nodes(self, family):
        needs = family.needs([device for device in self.granted if device.family is family], self.case)
        self.nodes |= needs.required
        self.optional_nodes |= needs.optional
        self.closed_nodes |= needs.closed
        self.may_refuse += map(Cause, needs.doubts)
        for node in sorted(needs.required):
            if not self.case.can_open(node):
                self.must_refuse.append(naming_node(f"{node} is closed to the user", node))

    def weigh_bad_node(self, fault):
        cause = naming_node(f"{fault.path} is {fault.how}", fault.path)
        if fault.path in self.nodes:
            self.must_refuse.append(cause)
        elif fault.path in self.optional_nodes | self.closed_nodes:
            self.may_refuse.append(cause)

    def weigh_no_driver(self, fault):
        if fault.device in self.granted:
            self.must_refuse.append(Cause(f"{fault.device} has no driver"))

    def weigh_dangling_link(self, fault):
        if fault.device in self.granted:
            node = fault.device.entries[fault.target]
            needed = node is None or node in self.nodes
            (self.must_refuse if needed else self.may_refuse).append(Cause(f"{fault.target} has gone"))

    def weigh_departure(self, fault):
        if fault.device in self.granted:
            self.must_refuse.append(Cause(f"{fault.device} left during the start"))

    def weigh_unreadable(self, fault):
        """Never a must: the probe shows whether devhook found the whole set some other way."""
        if self.may_depend_on(fault):
            words = ("/".join(fault.path.split("/")[-2:]), os.strerror(fault.error))
            self.may_refuse.append(Cause(f"{fault.path} cannot be read", words))

    def may_depend_on(self, fault):
        device = fault.device
        if device is None:
            return any(fault.path in (*family.listings, *family.shared_files) for family in self.families)
        if device in self.granted:
            return True
        if fault.path.endswith(("/vendor", "/class")) and any(s.everything for s in self.selections):
            return True
        # Without the file, there is no telling that this is the device that was named, excluded or denied.
        hidden = {alias for alias, source in device.aliases.items() if source == fault.path}
        for selection in self.selections:
            if selection.family is not device.family:
                continue
            wanted = selection.counted if selection.everything else selection.named
            if hidden & {word.removeprefix("^") for word in selection.words}:
                return True
            if device in wanted and (hidden & set(self.case.deny) or device in selection.named):
                return True
            if hidden and selection.unknown:
                return True
            if hidden and device.family.counts_by_reading and self.counts_past(device, selection):
                return True
        return False

    def counts_past(self, device, selection):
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

    def bystanders(self):
        """Devices that stay in a /dev shared with the host, since no variable of the request counts them."""
        if not self.case.shares_dev:
            return []
        counted = [device for each in self.selections if not self.only_warns(each) for device in each.counted]
        return [device for device in self.case.devices if device not in counted]

    def tolerates(self, node):
        """Whether the container may have a node that it was not granted."""
        if node in self.optional_nodes:
            return True
        if not self.case.shares_dev:
            return False
        owners = [d for f in self.families for d in self.case.host.of(f) if node in f.hides(d)]
        return not owners or any(device in self.bystanders() for device in owners)
