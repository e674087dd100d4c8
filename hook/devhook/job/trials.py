"""What the test is to do with each of a job's devices, and through which of the image's libraries."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from devhook.host import pci
from devhook.job import ADAPTERS, AMD_GPUS, BY_LIBFABRIC, Unit, middleware
from devhook.job.context import GIVEN, Job
from devhook.job.needs import uses_nccl
from devhook.job.needs.network import direct_adapters
from devhook.job.sources import GID_VARIABLES, NCCL
from devhook.linux.loader import LIB_NAMES
from devhook.model.checks import PORT_DOWN
from devhook.model.device import Device
from devhook.probe import CUDA, FABRIC, HIP, PLUGIN, VERBS, Trial

_HIP = ("libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so")
# Where Python's packages keep the GPUs' libraries.
_IN_PACKAGES = ("torch/lib", "_rocm_sdk_core/lib", "nvidia/cuda_runtime/lib", "nvidia/cu13/lib")
_BY_NCCL = {"pkey": "NCCL_IB_PKEY", "family": "NCCL_IB_ADDR_FAMILY", "roce": "NCCL_IB_ROCE_VERSION_NUM"}
_PLUGIN = Device("plugin", "NCCL's network plugin")


class Item(NamedTuple):
    """A device, with its trial or else the reason that it has none."""

    device: Device
    trial: Trial | None = None
    reason: str = ""
    remedy: str = ""
    # Whether the job may depend on it.
    matters: bool = True


def items_of(job: Job, held: Sequence[Device]) -> list[Item]:
    """`held` has the container's devices of every family."""
    items = [*_gpus(job), *(_spared(job, unit) or _adapter(job, unit) for unit in job.used_adapters)]
    used, known = {item.device for item in items}, [unit.device for unit in (*job.gpus, *job.adapters)]
    left_out = (device for device in known if device not in used)
    items += [Item(device, None, "the job's settings leave it out", matters=False) for device in left_out]
    hardware = {device.key for device in known}
    others = (device for device in held if device.key not in hardware)
    items += [Item(device, None, "there is no test for its kind", matters=False) for device in others]
    return [*items, *_plugin(job)]


def any_gpu() -> Item:
    """For a process in which no GPU shows. CUDA knows best why."""
    return Item(Device("gpu", "CUDA"), Trial(CUDA, ["libcuda.so.1"], "0"))


def _of_another_task(unit: Unit) -> Item | None:
    """Returns an item only for a device that the hook's own cgroup denies."""
    if unit.is_another_tasks:
        return Item(unit.device, None, "it is another task's", "run `devhook test` in each task")
    return None


def _spared(job: Job, adapter: Unit) -> Item | None:
    """Libraries pass over a port that has no cable, and so does the test, unless `port-down` has spoken."""
    is_idle = not (adapter.is_up or job.has_said(PORT_DOWN, adapter.device.id))
    if is_idle and any(other.is_up for other in job.used_adapters):
        return Item(adapter.device, None, "it has no active port, and the job has others", matters=False)
    return _of_another_task(adapter)


def _gpus(job: Job) -> Iterator[Item]:
    from_amd, counts = {unit.device for unit in job.units(AMD_GPUS, GIVEN)}, {CUDA: 0, HIP: 0}
    for gpu in job.used_gpus:
        if not job.computes:
            yield Item(gpu.device, None, "the container only watches its GPUs", matters=False)
        elif item := _of_another_task(gpu):
            yield item
        else:
            way = HIP if gpu.device in from_amd else CUDA
            trial = Trial(way, (), str(counts[way]), peer=_nearest(job, gpu))
            yield (_by_hip if way == HIP else _by_cuda)(job, gpu, trial)
            counts[way] += 1


def _by_cuda(job: Job, gpu: Unit, trial: Trial) -> Item:
    trial = trial._replace(libraries=["libcuda.so.1"])
    if gpu.device.part_of and len(job.gpus) > 1:
        if not gpu.keys:
            remedy = "select the instances by UUID in NVIDIA_VISIBLE_DEVICES"
            return Item(gpu.device, None, "CUDA tells MIG instances apart only by their UUIDs", remedy)
        uuid = gpu.keys[0].lower().replace("mig", "MIG").replace("gpu", "GPU")
        trial = trial._replace(name="0", options={"alone": uuid})
    elif not (gpu.device.part_of or "CUDA_VISIBLE_DEVICES" in job.settings):
        # With that variable, only CUDA is certain which GPUs its numbers stand for.
        trial = trial._replace(name=gpu.device.bdf or trial.name)
    return Item(gpu.device, trial)


def _by_hip(job: Job, gpu: Unit, trial: Trial) -> Item:
    names = [*_in_packages(job, _HIP), *_HIP, f"/opt/rocm/lib/{_HIP[-1]}"]
    if job.software and not any(map(job.software.loader.find, names)):
        # A program may have it linked in, or use the GPU by Vulkan.
        return Item(gpu.device, None, "the image has no HIP library", "add ROCm's HIP runtime to the image")
    return Item(gpu.device, trial._replace(libraries=names))


def _in_packages(job: Job, names: Sequence[str]) -> list[str]:
    paths = (f"{directory}/{name}" for name in names for directory in _IN_PACKAGES)
    return [found for path in paths for found in job.software.packages(path)] if job.software else []


def _nearest(job: Job, gpu: Unit) -> Trial | None:
    def shared_bridges(adapter: Unit) -> int:
        return len({*pci.branch(adapter.device.path)} & {*pci.branch(gpu.device.path)})

    adapters = [unit for unit in direct_adapters(job) if gpu.has_gpudirect and not _spared(job, unit)]
    return _adapter(job, max(adapters, key=shared_bridges)).trial if adapters else None


def _adapter(job: Job, unit: Unit) -> Item:
    if unit.model not in BY_LIBFABRIC:
        return Item(
            unit.device, Trial(VERBS, _library(job, "libibverbs.so.1"), unit.name, _address(job, unit))
        )
    beside_plugin = middleware.fabric_of_plugin(job, job.software) if job.software and job.gpus else []
    by_rpath = (f"/opt/amazon/efa/{lib}/{middleware.FABRIC}" for lib in LIB_NAMES)
    libraries = [*beside_plugin, *_library(job, middleware.FABRIC), *by_rpath]
    return Item(unit.device, Trial(FABRIC, libraries, unit.name, {"provider": unit.model}))


def _library(job: Job, soname: str) -> list[str]:
    """A conda environment's programs find its own copy first."""
    in_conda = job.software.condas_copies(soname) if job.software else ()
    return [copy.path for copy in in_conda][:1] or [soname]


def _address(job: Job, unit: Unit) -> dict[str, str]:
    """Returns the options by which the trial connects as the job will."""
    users = {
        each for each in GID_VARIABLES.values() if unit.name in (u.name for u in job.used_by(each, ADAPTERS))
    }
    named = (
        job.settings.get(variable, "").strip() for variable, user in GID_VARIABLES.items() if user in users
    )
    options = {"port": unit.port, "gids": " ".join(dict.fromkeys(each for each in named if _is_index(each)))}
    if NCCL in users:
        options |= {key: job.settings.get(variable, "").strip() for key, variable in _BY_NCCL.items()}
    return {key: value for key, value in options.items() if value and (key != "pkey" or _is_index(value))}


def _is_index(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) < 6


def _plugin(job: Job) -> Iterator[Item]:
    if not (uses_nccl(job) and (names := middleware.plugin_names(job))):
        return
    software = job.software
    found = [each.path for each in middleware.plugin_files(job, software)] if software else []
    is_named = job.settings.get("NCCL_NET_PLUGIN", "none").lower() not in ("", "none")
    is_needed = is_named or any(middleware.needs_plugin(job, unit) for unit in job.used_by(NCCL, ADAPTERS))
    if found or is_needed or not software:
        loaded = middleware.in_process(software)
        options = {
            "before": "\n".join([*_in_packages(job, loaded), *loaded]),
            "spare": "yes" * (not is_needed),
        }
        yield Item(_PLUGIN, Trial(PLUGIN, found or names, options=options), matters=bool(found or is_needed))
