"""What a family gives devhook. docs/adding-a-family.md walks through one.

Steps that take a host or an image read it. The others are pure.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from devhook.errors import Finding
from devhook.families import defaults
from devhook.host import Host
from devhook.model.checks import Check
from devhook.model.device import Device, HostFile
from devhook.model.grant import Choice, Covers, Edits, Grant, Peers, Scan, Terms

if TYPE_CHECKING:
    from devhook.families.reports import Reports


class Setting(NamedTuple):
    """A key in the policy file. Its type is its default's."""

    default: Any
    choices: tuple[str, ...] = ()
    is_path: bool = False
    # The id of a check whose level it sets, unless [checks] does.
    level_of: str = ""


class Undecided(Exception):
    def __init__(self, cause: Finding) -> None:
        super().__init__(cause.text)
        self.cause = cause


class Steps(NamedTuple):
    """What a start asks of a family, in this order."""

    read: Callable[[Host, Terms], Scan]
    choose: Callable[[Scan, Terms, Peers], Choice] = defaults.choose
    # Why policy keeps a device back.
    withholds: Callable[[Device, Terms, Peers], Finding | None] = defaults.withholds
    # What makes one device whole, and what the chosen devices need between them.
    needs: Callable[[Device, Scan, Terms], Edits] = defaults.needs
    shared_needs: Callable[[Sequence[Device], Scan, Terms], Edits] | None = None
    # What hides the other devices, and their names.
    covers: Callable[[Grant], tuple[Covers, tuple[str, ...]]] | None = None
    # What is costly to read of each device, and so is read only of those that the container has.
    read_details: Callable[[Host, Grant], Mapping[str, Any]] | None = None
    read_image: Callable[[Any, Grant], Any] | None = None
    # The grant's files, in the light of what was read of the image.
    files_for_image: Callable[[Grant], tuple[HostFile, ...]] | None = None
    checks: tuple[Callable[[Grant], Iterable[Finding]], ...] = ()
    # Changes since `read`, beyond a node or a driver that has gone.
    read_changes: Callable[[Host, Grant], Iterable[Finding]] | None = None
    # Asked of a lenient family before all else: whether its variable is only advisory in this start.
    # It raises Undecided if that depends on what cannot be read.
    stands_aside: Callable[[Host, Terms], bool] = lambda host, terms: False


class Family(NamedTuple):
    """What is known of a family without loading its code."""

    # Its table in the policy file, and its class in CDI.
    name: str
    # One of its devices, in a message.
    noun: str
    variables: tuple[str, ...]
    # Its kinds of device, and what `list --tree` calls each.
    kinds: Mapping[str, str]
    # How the paths of its nodes start.
    node_prefixes: tuple[str, ...]
    # Functions, so that a start loads only the families that it needs, and none of their reports.
    steps: Callable[[], Steps]
    reports: Callable[[], "Reports"] | None = None
    role: str = ""
    settings: Mapping[str, Setting] = {}
    # Its keys under [expect].
    expect: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()
    takes_all: bool = True
    takes_auto: bool = False
    # Containers set its variable for other tools too, and on hosts with no such device. See lenient.py.
    lenient: bool = False
    # Turns a selector into the spelling that its devices' keys have.
    spell: Callable[[str], str] = str
    # Whether its programs lock memory, and so need a high memlock limit.
    pins_memory: bool = False
    # The directory that has all its nodes, where a stray one misleads programs.
    node_directory: str = ""
    # How the paths start that end in one device's number, each with where the kernel lists those, if it does.
    numbered_nodes: Mapping[str, str] = {}
    # Whether its libraries pass over a node that the cgroup denies, so that such a one is no stray.
    skips_denied: bool = False
    # A path that every host with its driver has. Without it, another family's need does not load this one.
    driver_sign: str = ""
    # The variable that its CDI devices stand for. Without one, `devhook cdi` leaves it to its vendor.
    cdi_variable: str = ""
    # The variable that tells a Slurm prolog which of its devices the job has.
    job_variable: str = ""
    # Its name in Slurm's gres.conf. Without one, the prolog of a job that has any looks at them all.
    gres: str = ""
    # Programs that give its devices as OCI hooks, with rules that must outlast devhook's own.
    oci_hooks: tuple[str, ...] = ()
    # Hooks of enroot's own that give the same devices, and those of them that `devhook install` turns off.
    enroot_hooks: tuple[str, ...] = ()
    replaces_hooks: tuple[str, ...] = ()

    @property
    def every_device(self) -> str:
        return f"every {self.noun}"
