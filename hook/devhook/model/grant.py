"""What passes between the planner and a family: its terms, its scan, its choice, and the grant they make."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from devhook.errors import Finding
from devhook.model.checks import WITHHELD
from devhook.model.device import Device, HostFile, Node, Sight
from devhook.model.selection import MAX_SELECTORS, MAX_VALUE, Selection, split_list
from devhook.model.target import Target

# What families are to each other.
ACCELERATOR, ADAPTER, GUEST_DEVICE = "accelerator", "adapter", "guest device"
# A network card that is no verbs device, so that what asks for every adapter does not mean it.
NIC = "NIC"
# Why a host is read: for one request, to know every device's names, to judge them all, or to measure too.
START, NAMES, SURVEY, METRICS = "start", "names", "survey", "metrics"
# Who adds the nodes: devhook; another tool, before it; another tool, after it; or none that was asked to.
INJECT, VERIFY, DEFER, OBSERVE = "inject", "verify", "defer", "observe"

# Directories to cover, each with the entries that stay.
Covers = dict[str, set[str]]


class Terms(NamedTuple):
    """The request, the policy and the container, as they concern one family."""

    purpose: str
    env: Mapping[str, str]
    selections: tuple[Selection, ...]
    # The family's own table in the policy.
    settings: Mapping[str, Any]
    expect: Mapping[str, int]
    deny: frozenset[str]
    policy_name: str
    target: Target
    # A variable is a grant only where its author may have the device anyway.
    may_inject: bool
    # The container holds one of the family's nodes, whatever it asks for.
    holding: bool
    # Another family's request depends on this one's devices.
    needed: bool = False
    # sysfs is to show only what the container has, even where devhook gives it nothing.
    hides: bool = False
    # The variable is not devhook's to act on here, so nothing about it refuses unless [checks] says so.
    advisory: bool = False
    # The read error without which it might have been.
    undecided: Finding | None = None

    @property
    def surveying(self) -> bool:
        return self.purpose in (SURVEY, METRICS)

    @property
    def by_default(self) -> bool:
        return bool(self.selections) and self.selections[0].is_default

    @property
    def only_warns(self) -> bool:
        return self.advisory or self.by_default

    def words(self, variable: str) -> list[str]:
        return split_list(self.env.get(variable, "")[:MAX_VALUE])[:MAX_SELECTORS]

    def denies(self, device: Device) -> bool:
        return bool(self.deny) and not self.deny.isdisjoint(device.deny_keys)

    def offers(self, device: Device) -> bool:
        return not device.foreign and not self.denies(device)

    def withheld(self, device: Device, reason: str, change: str = "change deny") -> Finding:
        remedy = f"select another, or {change} in {self.policy_name}"
        return WITHHELD.finding(device.label, f"it is withheld: {reason}", remedy)


class Scan(NamedTuple):
    """All that was read of one family before anything is chosen."""

    devices: tuple[Device, ...] = ()
    # PCI functions that could have one of its devices, and have none.
    idle: tuple[Device, ...] = ()
    # Nodes that every one of its devices needs.
    shared: tuple[Node, ...] = ()
    # The family's own record of the host.
    facts: Any = None
    # The roles of other families whose devices the answer depends on.
    needs: tuple[str, ...] = ()
    # The answer will be known only to the hook: once the namespaces exist, or a later runtime has acted.
    provisional: bool = False
    # Why nothing could be read.
    failure: Finding | None = None
    # The nodes that the container was given, and that lead to no device.
    ownerless: tuple[str, ...] = ()


class Choice(NamedTuple):
    """The devices that a request means."""

    mode: str
    named: tuple[Device, ...] = ()
    # Those that `all` or `auto` stands for.
    implied: tuple[Device, ...] = ()
    # Those that the request speaks for. When verifying, each that the container has must be whole.
    scope: tuple[Device, ...] = ()
    findings: tuple[Finding, ...] = ()
    # How many selectors name nothing.
    unmatched: int = 0
    selections: tuple[Selection, ...] = ()
    # The container's own, whoever gives them, for other families to be near. None for just those chosen.
    anchors: tuple[Device, ...] | None = None
    # Devices of other families that this one's variable names, and a role of which it asks for all.
    referred: tuple[Device, ...] = ()
    brings: str = ""

    @property
    def devices(self) -> tuple[Device, ...]:
        return tuple(dict.fromkeys(self.implied + self.named))


class Peers(NamedTuple):
    """What a family may know of the others."""

    # Every device that was read, by its family's role.
    devices: Mapping[str, tuple[Device, ...]]
    # The container's accelerators.
    anchors: tuple[Device, ...] = ()
    # What others' variables ask of this family: some devices, or all of them.
    referred: tuple[Device, ...] = ()
    all_brought: bool = False
    # The selections of each role's families.
    selections: Mapping[str, tuple[Selection, ...]] = {}


class Edits(NamedTuple):
    """What a device needs, or what all of a family's devices need between them."""

    # Each with the subject that it is for.
    nodes: tuple[tuple[str, Node], ...] = ()
    files: tuple[HostFile, ...] = ()
    findings: tuple[Finding, ...] = ()


class Audit(NamedTuple):
    """A device that something else may have granted. If its first node is there, all must be."""

    device: Device
    nodes: tuple[Node, ...]
    # What is wrong with it, should the container have it.
    findings: tuple[Finding, ...]
    required: bool = False
    # It was not given one by one, but came with a directory, where the cgroup says which are meant.
    incidental: bool = False
    # No variable speaks for it, so nothing about it refuses unless [checks] says so.
    unasked: bool = False


class Grant(NamedTuple):
    """One family's part of a plan, which is what its checks judge."""

    family: str
    terms: Terms
    scan: Scan
    choice: Choice
    # Nodes to add, by path, each with its subject.
    nodes: Mapping[str, tuple[str, Node]]
    files: tuple[HostFile, ...]
    audits: tuple[Audit, ...]
    # From choosing and granting.
    findings: tuple[Finding, ...]
    # Missing nodes, which may yet appear or be made.
    absent: tuple[Node, ...]
    # What the container has: by its spec at first, and then by a look inside.
    held: tuple[Device, ...]
    covers: Covers
    # The names of the devices that the covers hide.
    hidden: tuple[str, ...] = ()
    # What was read of each held device, by its name.
    details: Mapping[str, Any] = {}
    # What the family read of the image, or None.
    image: Any = None
    # What it read for the checks of the host as a whole, or None.
    surroundings: Any = None
    # By path, what a look inside found of the nodes that devhook did not add.
    sights: Mapping[str, Sight] = {}

    @property
    def asked_for(self) -> tuple[Device, ...]:
        """The held devices that a variable speaks for."""
        unasked = {audit.device for audit in self.audits if audit.unasked}
        return tuple(device for device in self.held if device not in unasked) if unasked else self.held
