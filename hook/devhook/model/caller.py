"""What a route can do and say, and the stance that follows for each family."""

from typing import NamedTuple

from devhook.errors import REQUEST
from devhook.model.allocation import Allocation
from devhook.model.checks import Finding

# Why a host is read: for a start, to judge a running process, to know every device's names, to judge
# every device, to measure them too, or to judge them with no one waiting for the answer.
START, CHECK, NAMES, SURVEY, METRICS, MONITOR = "start", "check", "names", "survey", "metrics", "monitor"

# Who gives a family's devices: devhook, a tool whose work is done, one that comes after, or nobody.
DEVHOOK, EARLIER, LATER, NOBODY = "devhook", "an earlier tool", "a later tool", "nobody"

# How a container comes by a device. These are the columns of the rule in checks/verdict.py.
BY_VARIABLE, BY_ALLOCATION, BY_OPTION = "a variable", "a pod's allocation", "--device or CDI"
BY_VOLUME, BY_DEFAULT = "a volume", "[defaults]"

# By family, the ids of the devices that were named, and of those that `all` or `auto` stood for.
Pinned = dict[str, list[list[str]]]


FOR_ADMIN = "as the cluster's admin, "
UNSET_IN_POD = "take the variable out of the pod's env, where it replaces the device plugin's"


class Advice(NamedTuple):
    """Remedies, as the route's users would apply them. The defaults suit podman and Docker."""

    regrant: str = "correct the --device option or the CDI spec that gives it"
    request: str = "pass it with --device, or let devhook give it"
    volume: str = "grant devices one by one, not {directory}"
    nodev: str = "mount it with the dev option"
    allocate: str = "ask the scheduler for them (--gres)"
    nearer: str = "ask for more adapters, or for --gres-flags=enforce-binding where gres.conf has Cores="
    group: str = "run as its owner, or with --group-add {gid}"
    memlock: str = "--ulimit memlock=-1"
    network: str = "--network host, or a macvlan on that netdev"
    shared_memory: str = "--shm-size {size}g"
    # Whose fault the container's user and limits are.
    fault: str = REQUEST
    # What goes before the remedy for a node's fault, where the user cannot mend the node.
    for_admin: str = ""


class Caller(NamedTuple):
    """By default, an engine on a single machine, which may give any device."""

    purpose: str = START
    # The families to look at though nothing asks for them. A survey with none looks at all.
    families: tuple[str, ...] = ()
    # A pod's namespace, "" if that is not certain, and None outside Kubernetes.
    namespace: str | None = None
    # Empty where no agent has told it.
    allocation: Allocation = Allocation()
    # How the container comes by a device that its spec lists.
    origin: str = BY_OPTION
    # The names of other tools' OCI hooks: those whose work is done when devhook's starts, and the rest.
    earlier_hooks: frozenset[str] = frozenset()
    later_hooks: frozenset[str] = frozenset()
    # In the wrapper, the names of the runtime that it will call, which may add devices of its own.
    later_runtime: frozenset[str] = frozenset()
    # The families whose variable one of the route's own hooks has already acted on.
    stock_hooks: frozenset[str] = frozenset()
    # One of devhook's CDI specs has made this grant, which is only checked.
    by_cdi: bool = False
    # The families from which the container has a device by those specs.
    cdi_families: frozenset[str] = frozenset()
    # What the wrapper chose, moments ago, for this very start.
    pinned: Pinned | None = None
    # The hook has only the job's own privileges, so it can give nothing that the job lacks on the host.
    is_unprivileged: bool = False
    # Whether devhook may mount in the container, as it must to cover anything.
    can_hide: bool = True
    # The roles of which a scheduler gave the job some devices, and of which each task may have its own.
    allocated: frozenset[str] = frozenset()
    per_task: frozenset[str] = frozenset()
    # How many nodes the scheduler gave the job, or 0 if that is not known.
    node_count: int = 0
    # Of a container's several hooks, one judges its settings and its image.
    judges_job: bool = True
    # Missing nodes have had their chance to appear.
    has_waited: bool = False
    advice: Advice = Advice()
    # What the route itself has to say of this start.
    findings: tuple[Finding, ...] = ()

    @property
    def in_pod(self) -> bool:
        return self.namespace is not None


class Stance(NamedTuple):
    """Who gives one family's devices to one container, who asked for them, and why."""

    giver: str
    # BY_VARIABLE, BY_DEFAULT, or "" if no one did.
    asker: str
    reason: str = ""
    # The vendor's own tool serves this container too, and brings the driver's files.
    beside_tool: bool = False

    @property
    def gives(self) -> bool:
        return self.giver == DEVHOOK and bool(self.asker)

    @property
    def verifies(self) -> bool:
        return self.giver == EARLIER and bool(self.asker)

    @property
    def serves(self) -> bool:
        """Says whether devhook is to give what the container's own variable asks for."""
        return self.giver == DEVHOOK and self.asker == BY_VARIABLE

    def __str__(self) -> str:
        return f"{self.giver} gives what {self.asker or 'no one'} asks for: {self.reason}"


# A host is judged as a start that named each of its devices would judge it.
SERVING = Stance(DEVHOOK, BY_VARIABLE, "each device is judged as if a variable named it")
