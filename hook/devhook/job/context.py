"""All that is known of one job. Each thing is read when a check first asks for it."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from devhook.errors import NOTE, Problem, shorten
from devhook.host import Host
from devhook.job import ADAPTERS, AMD_GPUS, GPUS, INTERFACES, Kind, Unit, sources
from devhook.job.software import Software, numbers
from devhook.job.sources import CUDA, NCCL, ROCM, Library
from devhook.linux.image import Image, TooMuchWork
from devhook.linux.loader import Loader
from devhook.model.caller import Caller
from devhook.model.checks import Check
from devhook.model.spec import Spec

if TYPE_CHECKING:
    from devhook.job.settings import Selects, Step

# Which of a family's devices: those given on purpose, all that open in the container, or all on the host.
GIVEN, USABLE, ON_HOST = "given", "usable", "on the host"
# How launchers and operators say how many nodes a job has.
_NODE_COUNTS = ("NNODES", "PET_NNODES", "NUM_NODES", "LWS_GROUP_SIZE")
_MONITORS = ("nvidia-smi", "rocm-smi", "amd-smi", "dcgm-exporter", "nvidia-device-plugin", "nvtop")


class Container(NamedTuple):
    """What the flow tells of a job's container."""

    env: dict[str, str]
    spec: Spec
    caller: Caller
    open_image: Callable[[], Image | None]
    # Takes a family's name and one of GIVEN, USABLE and ON_HOST.
    units: Callable[[str, str], Sequence[Unit]]
    # The families that are asked for, so that where none of their devices has come, another check says why.
    asked: frozenset[str]
    # Returns the remedy for a container that lacks a family's devices.
    how_to_ask: Callable[[str], str]
    # The PCIe ports on which ACS redirects, or None if no monitor has told.
    redirecting: set[str] | None
    # What has been found already.
    said: Sequence[Problem]


class Job:
    def __init__(self, host: Host, container: Container) -> None:
        self.host, self.container, self.spec, self.caller = host, container, container.spec, container.caller
        self.gpus, self.adapters = self.units(GPUS, GIVEN), self.units(ADAPTERS, GIVEN)
        image = container.open_image() if self.gpus or self.adapters else None
        found = Software(image, self.spec.user.uid if self.spec.user else 0) if image else None
        # None where the image cannot be looked at, or more will be mounted in it.
        self.software = found if self.spec.image_is_complete else None
        self.settings = dict(container.env)
        # By variable, for those that are not from the environment.
        self.files: dict[str, str] = {}
        with suppress(TooMuchWork):  # The checks of the image meet it again.
            for library in self._with_files() if found else ():
                assert found
                for variable, (value, file) in sources.from_files(found, library, self.settings).items():
                    self.settings[variable], self.files[variable] = value, file
            if "NCCL_IB_DISABLE" in self.settings and self._has_verbs_plugin():
                del self.settings["NCCL_IB_DISABLE"]

    def _has_verbs_plugin(self) -> bool:
        """Says whether NCCL will use a plugin such as HPC-X's, which does not read NCCL's own switch."""
        if not self.software or "NCCL_NET_PLUGIN" in self.settings or "NCCL_NET" in self.settings:
            return False
        plugin = self.software.in_use("libnccl-net.so")
        return plugin is not None and "libibverbs.so.1" in plugin.links.needed

    def _with_files(self) -> Iterable[Library]:
        if self.gpus:
            yield sources.RCCL if self.units(AMD_GPUS, GIVEN) else NCCL
        if self.adapters:
            yield from (sources.UCX, sources.LIBFABRIC, sources.OPEN_MPI)
            yield sources.NVSHMEM if self.gpus else NCCL

    def units(self, kind: Kind, which: str) -> list[Unit]:
        if kind == INTERFACES:
            return self.interfaces
        return [unit for family in kind.families for unit in self.container.units(family, which)]

    @cached_property
    def second_loader(self) -> Loader:
        """For the driver's files, whose empty mount points from an earlier start are no damage."""
        image = self.container.open_image()
        assert image
        return Loader(image)

    @cached_property
    def computes(self) -> bool:
        """Says whether it may compute on its GPUs, and does not only watch them."""
        if not self.used_gpus or self.runs(_MONITORS):
            return False
        # Where the hook is the job's own, to have no `compute` is a default and no choice.
        asked = self.settings.get("NVIDIA_DRIVER_CAPABILITIES", "").strip()
        return asked != "utility" or self.caller.is_unprivileged or bool(self.units(AMD_GPUS, GIVEN))

    def runs(self, programs: tuple[str, ...]) -> bool:
        """Says whether its program's name starts like one of these, behind an entry point or not."""
        return any(argument.rpartition("/")[2].startswith(programs) for argument in self.spec.arguments[:2])

    def way_to_unset(self, *variables: str) -> str:
        files = dict.fromkeys(self.files[each] for each in variables if each in self.files)
        them = "them" if len(variables) > 1 else "it"
        return f"take {them} out of {shorten(' and '.join(files))}" if files else f"unset {them}"

    @cached_property
    def interfaces(self) -> list[Unit]:
        """Empty where they are not known."""
        from devhook.job.interfaces import read_interfaces

        return read_interfaces(self.host, self.spec)

    @cached_property
    def has_settings(self) -> bool:
        """Nearly every image for CUDA has NCCL_VERSION."""
        return any(name.startswith(sources.PREFIXES) for name in self.settings.keys() - {"NCCL_VERSION"})

    @cached_property
    def rows(self) -> "list[Selects]":
        """The rows of the table of settings that are in force."""
        if not self.has_settings:
            return []
        from devhook.job.settings import in_force

        return in_force(self.settings)

    def steps(self, library: Library, kind: Kind, which: str = USABLE) -> "list[Step]":
        """Returns what each of a library's settings does to the devices of one kind."""
        rows = [row for row in self.rows if row.library == library and overlaps(row.among, kind)]
        if not rows:
            return []
        from devhook.job.settings import steps

        return list(steps(rows, self.settings, self.units(kind, which)))

    def used_by(self, library: Library, kind: Kind) -> Sequence[Unit]:
        """Returns what its settings leave of the devices that open, or with no settings what was given."""
        steps = self.steps(library, kind)
        is_chosen = any(step.reading.kept != step.before for step in steps)
        return steps[-1].after if is_chosen else self.units(kind, GIVEN)

    @cached_property
    def used_gpus(self) -> list[Unit]:
        if any(gpu.is_another_tasks for gpu in self.gpus):
            return self.gpus  # The settings are those of one task, and each has its own.
        libraries = {"nvidia": CUDA, "amd": ROCM}
        kinds = (
            Kind(GPUS.noun, (family,)) for family in GPUS.families if self.container.units(family, GIVEN)
        )
        return [gpu for kind in kinds for gpu in self.used_by(libraries[kind.families[0]], kind)]

    @cached_property
    def used_adapters(self) -> list[Unit]:
        """Those that some library is told to use, or else all that were given."""
        libraries = [row.library for row in self.rows if overlaps(row.among, ADAPTERS)]
        libraries += [library for name, library in sources.GID_VARIABLES.items() if name in self.settings]
        if not (self.gpus or self.adapters):
            return []
        chosen = {
            unit.name: unit
            for library in dict.fromkeys(libraries)
            for unit in self.used_by(library, ADAPTERS)
        }
        return list(chosen.values()) or self.adapters

    @property
    def unused(self) -> frozenset[str]:
        """The ids of the devices that it was given, and that its settings leave out."""
        if not self.rows:
            return frozenset()
        given, used = (*self.gpus, *self.adapters), (*(self.used_gpus or self.gpus), *self.used_adapters)
        return frozenset({unit.device.id for unit in given} - {unit.device.id for unit in used})

    @cached_property
    def node_count(self) -> int:
        """0 where it is not known."""
        written = [self.settings.get(name, "") for name in _NODE_COUNTS]
        written.append(" ".join(self.spec.arguments).partition("--nnodes")[2][1:])
        # An elastic job has a range, such as 1:4.
        counts = [
            count for each in written for count in numbers(each.partition(" ")[0].rpartition(":")[2])[:1]
        ]
        return self.caller.node_count or max(counts, default=0) or self._nodes_for_its_ranks()

    def _nodes_for_its_ranks(self) -> int:
        """Tells only of a job that has more ranks than one node has GPUs."""
        ranks = numbers(self.settings.get("WORLD_SIZE", ""))[:1]
        per_node = numbers(self.settings.get("LOCAL_WORLD_SIZE", ""))[:1]
        here = max((len(self.units(GPUS, ON_HOST)), *per_node)) if ranks and self.gpus else 0
        return -(-ranks[0] // here) if here and ranks[0] > here else 0

    def has_said(self, check: Check, device: str = "") -> bool:
        said = (each for each in self.container.said if each.level != NOTE)
        return any(each.check == check.id and device in ("", *each.device.split(" ")) for each in said)


def overlaps(first: Kind, second: Kind) -> bool:
    return first == second or not set(first.families).isdisjoint(second.families)
