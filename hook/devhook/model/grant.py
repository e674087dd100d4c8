"""What passes between the flow and a family, with one record for each stage."""

from collections.abc import Mapping
from typing import NamedTuple

from devhook.model.caller import BY_DEFAULT, BY_VARIABLE, BY_VOLUME, METRICS, MONITOR, SURVEY, Caller, Stance
from devhook.model.checks import WITHHELD, Finding
from devhook.model.device import Device, HostFile, Node
from devhook.model.network import Link, Network
from devhook.model.selection import MAX_SELECTORS, MAX_VALUE, Selection, split_list
from devhook.model.spec import Spec

# What families are to each other. A NIC is no verbs device, so what asks for every adapter does not mean it.
ACCELERATOR, ADAPTER, NIC, GUEST_DEVICE = "accelerator", "adapter", "NIC", "guest device"
NETWORK_ROLES = (ADAPTER, NIC)

# Directories to cover, each with the entries that stay.
Covers = dict[str, set[str]]


class Terms(NamedTuple):
    """The request, the policy and the container, as they concern one family."""

    stance: Stance
    # The family's own table in the policy, and the policy's other keys that bear on it.
    settings: Mapping[str, object]
    expect: Mapping[str, int]
    deny: frozenset[str]
    policy_name: str
    purpose: str
    caller: Caller = Caller()
    spec: Spec = Spec()
    env: Mapping[str, str] = {}
    selections: tuple[Selection, ...] = ()
    # The container holds one of the family's nodes, whatever it asks for.
    holding: bool = False
    # sysfs is to show only what the container has, even where devhook gives it nothing.
    hides: bool = False
    # The nodes that another tool gives get their owner after the start, as a KubeVirt guest's do.
    owners_change: bool = False
    # Another family's request, or a pod's allocation, depends on this one's devices.
    needed: bool = False
    # The names of the devices that the host has had. A request may exclude one that has gone.
    remembered: frozenset[str] = frozenset()

    @property
    def surveying(self) -> bool:
        return self.purpose in (SURVEY, METRICS, MONITOR)

    @property
    def takes_any(self) -> bool:
        return any(selection.all or selection.auto for selection in self.selections)

    @property
    def acts_on_all(self) -> bool:
        """Says whether `all` gives every device. In a pod it is the image's, and means its allocation."""
        is_served = self.stance.beside_tool and not (self.caller.in_pod or self.spec.has_every_device)
        return self.stance.gives or is_served

    def asking(self, selections: tuple[Selection, ...]) -> "Terms":
        """Returns these terms with other selections, which the same giver answers."""
        askers = [BY_DEFAULT if selection.is_default else BY_VARIABLE for selection in selections]
        asker = BY_VARIABLE if BY_VARIABLE in askers else "".join(askers[:1])
        return self._replace(selections=selections, stance=self.stance._replace(asker=asker))

    def origin_of(self, path: str) -> str:
        """Says how the container comes by a node that its spec has."""
        return BY_VOLUME if path in self.spec.given.volumes else self.caller.origin

    def words(self, variable: str) -> list[str]:
        return split_list(self.env.get(variable, "")[:MAX_VALUE])[:MAX_SELECTORS]

    def denies(self, device: Device) -> bool:
        return bool(self.deny) and not self.deny.isdisjoint(device.deny_keys)

    def offers(self, device: Device) -> bool:
        return not device.unavailable and not self.denies(device)

    def withheld(self, device: Device, reason: str, change: str = "change deny") -> Finding:
        remedy = f"select another, or {change} in {self.policy_name}"
        return device.finding(WITHHELD, f"it is withheld: {reason}", remedy)


class Scan(NamedTuple):
    """All that was read of one family before anything is chosen."""

    devices: tuple[Device, ...] = ()
    # PCI functions that could have one of its devices, and have none.
    idle: tuple[Device, ...] = ()
    # Nodes that every one of its devices needs.
    shared: tuple[Node, ...] = ()
    # The family's own record of the host.
    facts: object = None
    network: Network | None = None
    # By variable: its key under [expect], what that counts, and how many the host has, whoever holds them.
    counts: Mapping[str, tuple[str, str, int]] = {}
    # The stems of its numbered nodes, such as "/dev/toy", each with its class in sysfs or "". By these a node
    # that the container was given is found to belong to no device.
    numbered: Mapping[str, str] = {}
    # None unless its libraries pass over a node that the cgroup denies. Then, the nodes that may be those
    # of a device that the cgroup hides.
    spare: tuple[Node, ...] | None = None
    # The roles of other families whose devices the answer depends on.
    depends_on: tuple[str, ...] = ()
    # The selections that count, where a limit of the host's has replaced the container's.
    selections: tuple[Selection, ...] | None = None
    # What a container that asks for the family is to be told.
    findings: tuple[Finding, ...] = ()
    # Why the host has such hardware, and none of it is among the devices.
    unsupported: str = ""
    # The answer will be known only to the hook: once the namespaces exist, or a later runtime has acted.
    provisional: bool = False
    # The container's variables have another tool pass it every device, as a volume would.
    in_bulk: bool = False
    # The ids of the devices that a scheduler has chosen for the container's tasks.
    placed: frozenset[str] = frozenset()
    # The nodes that the container was given, and that lead to no device.
    ownerless: tuple[str, ...] = ()
    # The one reason why the cgroup would deny the nodes that another tool gives.
    denial: Finding | None = None
    # Why nothing could be read.
    failure: Finding | None = None


# By family, with accelerators first: their variables can ask for other devices too, and `auto` follows them.
Scans = dict[str, tuple[Terms, Scan]]


class Edits(NamedTuple):
    """What is to be done to a container, and what came up in working that out."""

    # Each with the subject that it is for. A node brings its cgroup rule with it.
    nodes: tuple[tuple[str, Node], ...] = ()
    files: tuple[HostFile, ...] = ()
    covers: Mapping[str, set[str]] = {}
    # The names of the devices that the covers hide.
    hidden: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()

    def __add__(self, other: "Edits") -> "Edits":  # type: ignore[override]
        return Edits(
            self.nodes + other.nodes,
            self.files + other.files,
            {**self.covers, **other.covers},
            self.hidden + other.hidden,
            self.findings + other.findings,
        )

    @property
    def paths(self) -> set[str]:
        return {node.path for _, node in self.nodes}


class Choice(NamedTuple):
    """The devices that a request means."""

    named: tuple[Device, ...] = ()
    # Those that `all` or `auto` stands for.
    implied: tuple[Device, ...] = ()
    excluded: tuple[Device, ...] = ()
    # Those that the request speaks for, whether it takes them or leaves them.
    scope: tuple[Device, ...] = ()
    findings: tuple[Finding, ...] = ()
    # How many selectors name nothing.
    unmatched: int = 0
    # What this family's variables ask of other families, each with their role.
    passed_on: tuple[tuple[str, Selection], ...] = ()
    # The devices of the container's other tasks that were not chosen, and the nodes to add for their sake.
    of_other_tasks: tuple[Device, ...] = ()
    extra: Edits = Edits()

    @property
    def devices(self) -> tuple[Device, ...]:
        return tuple(dict.fromkeys(self.implied + self.named))


class Peers(NamedTuple):
    """What a family may know of the others."""

    # Every device that was read, and the selections of the container's own variables, by role.
    devices: Mapping[str, tuple[Device, ...]]
    selections: Mapping[str, tuple[Selection, ...]]
    # The container's accelerators, whoever gives them.
    anchors: tuple[Device, ...] = ()


class Audit(NamedTuple):
    """A device that something else may have given. If its first node is there, all must be."""

    device: Device
    origin: str
    nodes: tuple[Node, ...]
    # What is wrong with it, should the container have it.
    findings: tuple[Finding, ...]
    # A variable names it, so it must be there.
    required: bool = False
    # Its node may be there only because its directory is, and the cgroup then says whether it is meant.
    incidental: bool = False


class Grant(NamedTuple):
    """One family's part of a plan."""

    family: str
    terms: Terms
    scan: Scan
    choice: Choice
    edits: Edits
    audits: tuple[Audit, ...] = ()
    # What the container will have, going by its spec.
    held: tuple[Device, ...] = ()
    # Missing nodes, which may yet appear or be made.
    absent: tuple[Node, ...] = ()

    @property
    def chosen(self) -> tuple[Device, ...]:
        """Returns the devices that it must have. Where another tool gives them, `all` promises none."""
        return self.choice.named if self.terms.stance.verifies else self.choice.devices


class Observation(NamedTuple):
    """A grant, and what was then seen of the container. Checks judge this."""

    grant: Grant
    held: tuple[Device, ...]
    # What the family read of each held device, by its name.
    details: Mapping[str, object]
    # What the image means for the grant: the files to give in the light of it, and its faults.
    image: Edits = Edits()
    # What a look at the container's nodes found.
    findings: tuple[Finding, ...] = ()
    # What is wrong with its devices, by the monitor's word or against their like.
    condition: tuple[Finding, ...] = ()

    @property
    def terms(self) -> Terms:
        return self.grant.terms

    @property
    def scan(self) -> Scan:
        return self.grant.scan

    @property
    def links(self) -> list[tuple[Device, Link]]:
        pairs = ((device, self.details.get(device.name)) for device in self.held)
        return [(device, link) for device, link in pairs if isinstance(link, Link)]
