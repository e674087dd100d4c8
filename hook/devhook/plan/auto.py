"""`auto`: for each of the container's GPUs, the nearest card on the fabric that jobs use."""

import errno
from collections.abc import Callable, Sequence

from devhook.errors import shorten
from devhook.host import pci
from devhook.model.checks import AFFINITY, BAD_REQUEST, TRY_AGAIN, UNREADABLE, Finding
from devhook.model.device import Device
from devhook.model.grant import Choice, Scan, Terms
from devhook.model.network import PREFERRED_LAYER, Link, Network
from devhook.plan.selection import on_offer

# How many bridges two devices share, and whether they share a NUMA node. Greater is nearer.
Closeness = tuple[int, bool]


def with_nearest(choice: Choice, subject: str, scan: Scan, terms: Terms, gpus: Sequence[Device]) -> Choice:
    # A broken function is chosen like any other, and refuses: a further one would be slow in silence.
    pool = [d for d in on_offer(choice.scope, choice.excluded, terms) if d.nodes or d.faults]
    chosen: list[Device] = []
    if not gpus:
        text, remedy = "the container has no GPU to be near", "request GPUs too, or name the adapters"
        findings = [BAD_REQUEST.finding(subject, text, remedy)]
    elif not pool:
        is_anothers = any(device.nodes and device.unavailable for device in choice.scope)
        remedy = terms.caller.advice.allocate if is_anothers else "devhook list"
        findings = [BAD_REQUEST.finding(subject, "there is no adapter to choose from", remedy)]
    elif chosen := [device for device in pool if device.id in scan.placed]:
        findings = []  # The scheduler has chosen for each task, which could open no other.
    else:
        assert scan.network
        chosen, findings = _Placement(scan.network).nearest(subject, pool, terms, gpus)
        findings += _across_sockets(subject, chosen, choice.scope, terms, gpus)
    return choice._replace(implied=tuple(chosen), findings=(*choice.findings, *findings))


def _across_sockets(
    subject: str, chosen: Sequence[Device], scope: Sequence[Device], terms: Terms, gpus: Sequence[Device]
) -> list[Finding]:
    """A scheduler may allocate adapters with no regard to the GPUs, and keep back the near ones."""
    sockets = {device.numa for device in chosen}
    kept_back = {
        d.numa for d in scope if d.nodes and d.nodes[0].denial == errno.EPERM and not terms.denies(d)
    }
    far = [gpu for gpu in gpus if gpu.numa is not None and gpu.numa in kept_back - sockets]
    if not (far and chosen) or None in sockets:
        return []
    text = f"it pairs {_names(far)} with {_names(chosen)}, on another NUMA node, as the job has no nearer one"
    return [AFFINITY.finding(subject, text, terms.caller.advice.nearer)]


class _Placement:
    def __init__(self, network: Network) -> None:
        self.network, self.topology = network, network.topology

    def nearest(
        self, subject: str, pool: list[Device], terms: Terms, gpus: Sequence[Device]
    ) -> tuple[list[Device], list[Finding]]:
        meant = self._meant_for_jobs(pool, terms)
        if unread := [
            d.finding(UNREADABLE, error, TRY_AGAIN) for d in meant if (error := self._link(d).error)
        ]:
            return [], unread
        fabric = self._main_fabric(meant)
        on_fabric = _prefer(
            meant, lambda d: fabric in ({p.link_layer for p in self._link(d).ports} or [fabric])
        )
        any_active = any(map(self._is_up, on_fabric))
        working = [
            device for device in on_fabric if self._is_up(device) or not device.nodes or not any_active
        ]
        chosen: set[Device] = set()
        unplaced = dict.fromkeys(
            g.bdf for g in gpus if self.topology and pci.card(g.bdf) not in self.topology
        )
        guesses = [f"{self.network.topology_file} does not place {', '.join(unplaced)}"] * bool(unplaced)
        for gpu in gpus:
            best = max(self._closeness(gpu, device) for device in working)
            found = self._best_links([device for device in working if self._closeness(gpu, device) == best])
            chosen.update(found)
            if _cards(found) > 1 and not best[0]:
                guesses.append(
                    f"the PCI tree does not show which of {_names(found)} is nearest, so it gets each"
                )
            nearer = [device for device in meant if self._closeness(gpu, device) > best]
            if passed := list(filter(self._is_up, nearer)):
                guesses.append(
                    f"it takes {fabric} for the fabric that jobs use, and so passes over {_names(passed)}"
                )
            # One on another link layer counts too, since a fabric that is down has no bandwidth to win by.
            if down := [device for device in nearer if device not in passed]:
                guesses.append(f"the nearest adapter, {_names(down)}, is down, so it gets {_names(found)}")
        findings = [finding for gpu in gpus for finding in self._deciding_errors(gpu, working)] or [
            AFFINITY.finding(subject, text, self.network.guess_remedy) for text in dict.fromkeys(guesses)
        ]
        return [device for device in working if device in chosen], findings

    def _link(self, device: Device) -> Link:
        return self.network.links.get(device.name) or Link()

    def _is_up(self, device: Device) -> bool:
        return bool(self._link(device).active_ports)

    def _meant_for_jobs(self, pool: list[Device], terms: Terms) -> list[Device]:
        """The admin's topology file and the job's own variables each say which adapters are for jobs."""
        pool = _prefer(pool, lambda device: pci.card(device.bdf) in self.topology)
        for variable in filter(terms.env.get, self.network.guiding):
            from devhook.job.settings import kept_names

            kept = kept_names(terms.env, variable, [device.name for device in pool])
            pool = [device for device in pool if not device.nodes or device.name in kept] or pool
        return pool

    def _main_fabric(self, devices: list[Device]) -> str:
        """NCCL cannot mix link layers. The one with the most bandwidth wins, and InfiniBand wins a tie."""
        totals = {PREFERRED_LAYER: 0.0}
        for port in (port for device in devices for port in self._link(device).active_ports):
            totals[port.link_layer] = totals.get(port.link_layer, 0) + (port.gbps or 1)
        return max(totals, key=totals.__getitem__)

    def _best_links(self, devices: list[Device]) -> list[Device]:
        # A slow card beside a fast one is for storage or management, and would hold every collective back.
        rates = [(max((p.gbps for p in self._link(d).active_ports), default=0), d) for d in devices]
        best = max(rate for rate, _ in rates)
        cards = {pci.card(device.bdf) for rate, device in rates if rate in (0, best)}
        # NCCL would take software devices, and a card's virtual and scalable functions, for further links.
        devices = _prefer([d for d in devices if pci.card(d.bdf) in cards], lambda device: bool(device.bdf))
        return _prefer(devices, lambda device: not self._link(device).is_secondary)

    def _closeness(self, first: Device, second: Device) -> Closeness:
        (ours, our_numa), (theirs, their_numa) = (
            self.topology.get(pci.card(device.bdf)) or (pci.branch(device.path)[:-1], device.numa)
            for device in (first, second)
        )
        shared = 0
        while shared < min(len(ours), len(theirs)) and ours[shared] == theirs[shared]:
            shared += 1
        return shared, our_numa is not None and our_numa == their_numa

    def _deciding_errors(self, gpu: Device, candidates: Sequence[Device]) -> list[Finding]:
        """Returns the read errors that the choice depends on. NUMA nodes only part equally near cards."""
        if not any(device.unplaced for device in (gpu, *candidates)):
            return []
        shared = [self._closeness(gpu, candidate)[0] for candidate in candidates]
        tied = [
            candidate for candidate, count in zip(candidates, shared, strict=True) if count == max(shared)
        ]
        deciding = (gpu, *tied) if _cards(tied) > 1 else ()
        return [d.unplaced for d in deciding if d.unplaced and pci.card(d.bdf) not in self.topology]


def _prefer(devices: list[Device], wanted: Callable[[Device], bool]) -> list[Device]:
    return list(filter(wanted, devices)) or devices


def _cards(devices: Sequence[Device]) -> int:
    return len({pci.card(device.bdf) for device in devices})


def _names(devices: Sequence[Device]) -> str:
    return shorten(", ".join(device.name for device in devices))
