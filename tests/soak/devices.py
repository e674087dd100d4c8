"""The soak's own record of a simulated device."""

from dataclasses import dataclass, field

# Two switches below one bridge, and one elsewhere. No device is on these buses.
BRANCHES = (
    (),
    ("0000:f1:01.0",),
    ("0000:f1:01.0", "0000:f2:01.0"),
    ("0000:f1:01.0", "0000:f2:02.0"),
    ("0000:f5:01.0", "0000:f6:01.0"),
)


@dataclass(frozen=True)
class Place:
    """Where a function is on the bus."""

    bridges: tuple = ()
    numa: int | None = None


def random_place(rng):
    return Place(rng.choice(BRANCHES), rng.randint(0, 1))


@dataclass(frozen=True)
class Port:
    link_layer: str
    active: bool
    gbps: int


@dataclass(eq=False)
class Device:
    family: object
    kind: str
    name: str
    bdf: str = ""
    # Its PCI function's directory, if the function is its own.
    function: str = ""
    # The first is the one that stands for the device.
    nodes: list = field(default_factory=list)
    # Selectors other than the name and the BDF, each with the file or directory that tells of it.
    aliases: dict = field(default_factory=dict)
    # The directories that its driver makes, each with the node that comes from it, if one does.
    entries: dict = field(default_factory=dict)
    files: list = field(default_factory=list)
    listings: list = field(default_factory=list)
    driverless: bool = False
    # Nodes that come with it, and that it is whole without.
    extras: list = field(default_factory=list)
    place: Place = Place()
    ports: list = field(default_factory=list)
    # A GPU's MIG instances, and an instance's GPU.
    instances: list = field(default_factory=list)
    parent: "Device | None" = None

    def __repr__(self):
        return f"{self.name} ({', '.join(filter(None, (self.kind, self.bdf)))})"

    @property
    def selectors(self):
        return [word for word in (self.name, self.bdf, *self.aliases) if word]

    @property
    def card(self):
        """The device whose faults are this one's too."""
        return self.parent or self

    @property
    def telling_nodes(self):
        """Those by which a cgroup or a device plugin gives it."""
        return self.nodes if self.parent else self.nodes[:1]


def with_instances(devices):
    return [each for device in devices for each in (device, *device.instances)]


def nodes_of(devices):
    return {node for device in devices for node in device.nodes}


@dataclass
class Needs:
    """The nodes that a grant has."""

    required: set = field(default_factory=set)
    # Given or not, as devhook sees fit.
    optional: set = field(default_factory=set)
    # Left out for their mode, which only a sound node can tell.
    closed: set = field(default_factory=set)
    # Left out because policy says so.
    barred: set = field(default_factory=set)
    # The causes for which a refusal is allowed, where the docs leave it open.
    doubts: list = field(default_factory=list)
