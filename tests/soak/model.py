"""What a start must come to, by the docs. It imports nothing of devhook's."""

from .devices import with_instances
from .families import FAMILIES
from .faults import Unreadable
from .shares import Share
from .standing import INJECTS, VERIFIES
from .weighing import cannot_read, weigh


class Expectation:
    def __init__(self, case, departed, warnings=""):
        self.case, self.shares, gpus = case, [], []
        # The GPUs come first, since `auto` follows them.
        for family in sorted(FAMILIES, key=lambda family: not family.is_gpu):
            share = Share(case, family, gpus)
            for fault in case.faults:
                if departed or fault is not case.departure:
                    weigh(share, fault)
            # A pod that cannot be checked starts, and is told so.
            unread = (cannot_read(fault) for fault in case.faults if isinstance(fault, Unreadable))
            if any(cause.is_named_in(warnings) for cause in unread):
                share.must_as_pod, share.may_as_pod = [], share.may_as_pod + share.must_as_pod
                if share.standing == VERIFIES:
                    share.must, share.may = [], share.may + share.must
            if family.is_gpu:
                gpus = None if gpus is None or share.gpus() is None else gpus + share.gpus()
            self.shares.append(share)
        asked = [share for share in self.shares if share.is_asked_for]
        # With `enforce = false`, these are what it must or may say that it would have refused for.
        self.must_refuse = [cause for share in asked for cause in share.must]
        self.must_refuse += [cause for share in self.shares for cause in share.must_as_pod]
        # A read error refuses only where devhook was to give the device.
        self.may_refuse = [
            c for s in asked for c in s.may if not (s.standing == VERIFIES and c.is_read_error)
        ]
        self.may_refuse += [cause for share in self.shares for cause in share.may_as_pod]
        self.granted = [device for share in self.shares for device in share.granted]

    def dues(self, warnings):
        return [Due(share, warnings) for share in self.shares]

    def is_planned_for_one_task(self):
        step = self.case.step
        served = (share.family.resource for share in self.shares if share.granted)
        return bool(step) and any(name in step.resources and not step.is_known(name) for name in served)


class Due:
    """What a container that started with these warnings has of one family."""

    def __init__(self, share, warnings):
        self.share, self.case, self.family = share, share.case, share.family
        said = [cause for cause in share.may if cause.silent or cause.is_named_in(warnings)]
        passing = [c for c in said if c.silent or (c.is_read_error and share.standing == VERIFIES)]
        causes = passing if share.refuses else share.must + said
        self.is_blind = any(cause.blinds for cause in causes)
        lost = [device for cause in causes for device in cause.lost_devices]
        self.devices = [] if self.is_blind else [device for device in share.granted if device not in lost]
        self.nodes = set(share.needs.required)
        if share.standing == VERIFIES:
            self.nodes &= share.given
        elif causes:
            self.nodes = share.needs_if_given(self.devices).required - {cause.lost_node for cause in causes}
        self.possible = [*share.granted, *share.undecided]
        if self.is_blind:
            # Indices may then count other devices. A limit still holds.
            self.possible += filter(share.is_on_offer, with_instances(self.case.host.of(self.family)))
        needs = share.needs_if_given(self.possible)
        self.tolerated = share.given.copy()
        if share.standing == INJECTS:
            self.tolerated |= share.needs.required | share.needs.optional | needs.required | needs.optional
            self.tolerated.update(self.family.shared_nodes if causes else ())

    def whole_if_there(self):
        """For each sound device that it may or may not have: its first node, and all that it then needs."""
        share = self.share
        if share.standing == INJECTS and not (share.must or self.is_blind or self.case.shares_dev):
            spoiled = {cause.lost_node for cause in share.may}
            faulty = [getattr(fault, "device", None) for fault in self.case.faults]
            for device in share.undecided:
                if device not in (*faulty, *share.held):
                    yield device.nodes[0], share.needs_if_given([device]).required - spoiled

    def takes_from_shared_dev(self):
        """The nodes of the host's /dev that it must not have."""
        if self.share.standing != INJECTS or self.is_blind:
            return set()
        staying = {node for device in self.share.bystanders() for node in self.family.hides(device)}
        every = {node for device in self.case.host.of(self.family) for node in self.family.hides(device)}
        return every - staying - self.tolerated
