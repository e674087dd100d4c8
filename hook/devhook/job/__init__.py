"""What a job's own settings and image will make of its devices.

This package knows the job's libraries. Of devices it knows only what their families tell it, as `Unit`s.
"""

from collections.abc import Callable
from typing import NamedTuple

from devhook.errors import IMAGE, NODE, REQUEST
from devhook.model.checks import BROKEN, Check
from devhook.model.device import Device
from devhook.model.network import Link

VERBS_PROVIDER = Check("verbs-provider", IMAGE)
CXI_LIBRARY = Check("cxi-library", IMAGE)
TRANSPORT = Check("transport", IMAGE)
GPU_CODE = Check("gpu-code", IMAGE)
SHARED_MEMORY = Check("shared-memory", REQUEST)
GPUDIRECT = Check("gpudirect", NODE)
CXI_SERVICE = Check("cxi-service", REQUEST)
TEST_FAILED = Check("test-failed", IMAGE, BROKEN)
NOT_TESTED = Check("not-tested", REQUEST)
JOB_CHECKS = tuple(value for value in list(globals().values()) if isinstance(value, Check))


class Kind(NamedTuple):
    """What a setting chooses among."""

    noun: str
    families: tuple[str, ...]


NVIDIA_GPUS, AMD_GPUS = Kind("GPU", ("nvidia",)), Kind("GPU", ("amd",))
GPUS = Kind("GPU", ("nvidia", "amd"))
VERBS, SLINGSHOT = Kind("adapter", ("rdma",)), Kind("Slingshot NIC", ("cxi",))
ADAPTERS = Kind("adapter", ("rdma", "cxi"))
INTERFACES = Kind("interface", ())

# A container with one of these is judged even if it has no device.
NAMING_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
    *("HSA_OVERRIDE_GFX_VERSION", "UCX_NET_DEVICES", "FI_PROVIDER"),
)
# The providers that libraries reach only through libfabric, each with the library that it needs there.
BY_LIBFABRIC = {"efa": "libefa.so.1", "cxi": "libcxi.so.1"}


class Unit(NamedTuple):
    """A device or a network interface, as a job's libraries know it."""

    name: str
    device: Device = Device("", "")
    # A GPU's UUID, as its vendor's library spells it, or an interface's addresses.
    keys: tuple[str, ...] = ()
    # An adapter's provider, or a GPU's architecture. Empty where it is not known.
    model: str = ""
    # Of a GPU: whether it exchanges data directly with an adapter, with a GPU, and with that not over PCIe.
    has_gpudirect: bool = True
    has_peer_access: bool = True
    has_own_link: bool = False
    # That link leads to the GPUs of other nodes too.
    has_fabric: bool = False
    # Functions, since a port's state is a question to its firmware. The second is the kernel driver's ABI.
    link: Callable[[], Link] = Link
    abi: Callable[[], int | None] = lambda: None
    # The one port that a setting names.
    port: str = ""

    @property
    def is_another_tasks(self) -> bool:
        return any(node.of_another_task for node in self.device.nodes[:1])

    @property
    def is_up(self) -> bool:
        """A port that cannot be read is taken to be up."""
        ports = [port for port in self.link().ports if self.port in ("", port.number)]
        return not ports or any(port.active for port in ports)
