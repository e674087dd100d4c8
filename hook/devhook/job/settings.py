"""What selects or disables devices in each library."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from devhook.job import (
    ADAPTERS,
    AMD_GPUS,
    INTERFACES,
    NVIDIA_GPUS,
    SLINGSHOT,
    VERBS,
    Kind,
    Unit,
    syntax,
)
from devhook.job.sources import CUDA, GLOO, LIBFABRIC, NCCL, NVSHMEM, OPEN_MPI, ROCM, UCX, VLLM, Library
from devhook.job.syntax import Reading, Syntax, Units, mpi_allows


class Selects(NamedTuple):
    library: Library
    variable: str
    among: Kind
    syntax: Syntax
    # Whether other settings leave it without effect.
    unless: Callable[[Mapping[str, str]], object] = lambda settings: False


def _mpi_has_another_way(settings: Mapping[str, str]) -> bool:
    """Beside UCX, Open MPI reaches an adapter by a matching transport, or by a byte transport of ob1."""
    pml, mtl, btl = (settings.get(f"OMPI_MCA_{name}", "") for name in ("pml", "mtl", "btl"))
    by_mtl = mpi_allows(pml, "cm") and mpi_allows(mtl, "ofi")
    return mpi_allows(pml, "ucx") or by_mtl or mpi_allows(btl, "openib", "uct", "ofi")


def _nccl_is_off_verbs(settings: Mapping[str, str]) -> bool:
    """A job may override a site's list so."""
    is_disabled = syntax.nccl_number(settings.get("NCCL_IB_DISABLE", "")) and "NCCL_NET" not in settings
    return bool(is_disabled) or settings.get("NCCL_NET", "").lower() == "socket"


def _is_slurms_list(settings: Mapping[str, str]) -> bool:
    """Slurm gives every job that has adapters the names that they would have as ConnectX-3 cards."""
    has_nics = "SLURM_JOB_NICS" in settings or "SLURM_STEP_NICS" in settings
    return has_nics and settings.get("OMPI_MCA_btl_openib_if_include", "").startswith("mlx4_")


def _has(variable: str) -> Callable[[Mapping[str, str]], bool]:
    return lambda settings: variable in settings


# Of one library's rows, each chooses among what those above it have left.
SETTINGS = (
    Selects(CUDA, "CUDA_VISIBLE_DEVICES", NVIDIA_GPUS, syntax.cuda_ordinals, _has("CUDA_MPS_PIPE_DIRECTORY")),
    Selects(ROCM, "ROCR_VISIBLE_DEVICES", AMD_GPUS, syntax.rocr_ordinals),
    Selects(ROCM, "HIP_VISIBLE_DEVICES", AMD_GPUS, syntax.hip_ordinals),
    Selects(ROCM, "CUDA_VISIBLE_DEVICES", AMD_GPUS, syntax.hip_ordinals, _has("HIP_VISIBLE_DEVICES")),
    Selects(ROCM, "HSA_OVERRIDE_GFX_VERSION", AMD_GPUS, syntax.wants_any),
    Selects(NCCL, "NCCL_NET", ADAPTERS, syntax.nccl_network),
    Selects(
        NCCL,
        "NCCL_IB_DISABLE",
        ADAPTERS,
        syntax.nccl_switch,
        lambda settings: settings.get("NCCL_NET", "IB").upper() != "IB",
    ),
    Selects(NCCL, "NCCL_IB_HCA", ADAPTERS, syntax.nccl_adapters, _nccl_is_off_verbs),
    Selects(NCCL, "NCCL_SOCKET_IFNAME", INTERFACES, syntax.nccl_interfaces),
    Selects(NVSHMEM, "NVSHMEM_REMOTE_TRANSPORT", ADAPTERS, syntax.nvshmem_transport),
    Selects(NVSHMEM, "NVSHMEM_IB_ENABLE_IBGDA", ADAPTERS, syntax.nvshmem_ibgda),
    Selects(NVSHMEM, "NVSHMEM_HCA_LIST", ADAPTERS, syntax.verbs_names),
    Selects(NVSHMEM, "NVSHMEM_HCA_PE_MAPPING", ADAPTERS, syntax.verbs_names, _has("NVSHMEM_HCA_LIST")),
    Selects(NVSHMEM, "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", INTERFACES, syntax.nccl_interfaces),
    Selects(UCX, "UCX_TLS", ADAPTERS, syntax.ucx_transports),
    Selects(UCX, "UCX_NET_DEVICES", ADAPTERS, syntax.ucx_devices),
    Selects(UCX, "UCX_NET_DEVICES", INTERFACES, syntax.ucx_interfaces),
    Selects(LIBFABRIC, "FI_PROVIDER", ADAPTERS, syntax.fabric_providers),
    Selects(LIBFABRIC, "FI_VERBS_DEVICE_NAME", VERBS, syntax.prefixes),
    Selects(LIBFABRIC, "FI_EFA_IFACE", VERBS, syntax.of_provider("efa", syntax.names)),
    Selects(LIBFABRIC, "FI_CXI_DEVICE_NAME", SLINGSHOT, syntax.names),
    # The NICs on which the scheduler has made the job a service.
    Selects(LIBFABRIC, "SLINGSHOT_DEVICES", SLINGSHOT, syntax.names),
    Selects(LIBFABRIC, "FI_VERBS_IFACE", INTERFACES, syntax.nccl_interfaces),
    Selects(LIBFABRIC, "FI_TCP_IFACE", INTERFACES, syntax.nccl_interfaces),
    Selects(LIBFABRIC, "FI_SOCKETS_IFACE", INTERFACES, syntax.nccl_interfaces),
    Selects(OPEN_MPI, "OMPI_MCA_pml", ADAPTERS, lambda value, units: Reading([]), _mpi_has_another_way),
    Selects(OPEN_MPI, "OMPI_MCA_mtl_ofi_provider_include", ADAPTERS, syntax.fabric_providers),
    Selects(OPEN_MPI, "OMPI_MCA_btl_openib_if_include", VERBS, syntax.verbs_names, _is_slurms_list),
    Selects(OPEN_MPI, "OMPI_MCA_btl_tcp_if_include", INTERFACES, syntax.every_name),
    Selects(OPEN_MPI, "OMPI_MCA_oob_tcp_if_include", INTERFACES, syntax.every_name),
    Selects(GLOO, "GLOO_SOCKET_IFNAME", INTERFACES, syntax.every_name),
    Selects(VLLM, "VLLM_HOST_IP", INTERFACES, syntax.address),
)


class Step(NamedTuple):
    """What one setting does."""

    row: Selects
    before: Units
    reading: Reading
    # What is left, with those over which it has no say.
    after: Units


def in_force(settings: Mapping[str, str]) -> list[Selects]:
    return [row for row in SETTINGS if row.variable in settings and not row.unless(settings)]


def steps(rows: Collection[Selects], settings: Mapping[str, str], units: Units) -> Iterator[Step]:
    """Applies these rows in turn."""
    for row in rows:
        # A setting for one family of adapters passes over the other.
        is_for_cxi = {SLINGSHOT: True, VERBS: False}.get(row.among)
        others = [unit for unit in units if is_for_cxi not in (None, unit.model == "cxi")]
        own = [unit for unit in units if unit not in others]
        reading = row.syntax(settings[row.variable], own)
        yield Step(row, own, reading, units := [*reading.kept, *others])


def kept_names(settings: Mapping[str, str], variable: str, names: Collection[str]) -> set[str]:
    """Returns those of the adapters that one variable leaves, going by their names alone."""
    rows = [row for row in in_force(settings) if row.variable == variable and row.among != INTERFACES]
    units = [Unit(name, model="cxi" * (row.among == SLINGSHOT)) for row in rows[:1] for name in names]
    return {unit.name for step in steps(rows, settings, units) for unit in step.after} if rows else set(names)
