"""The links above libibverbs and libcxi: NCCL and its network plugin, libfabric, and UCX."""

from collections.abc import Iterator

from devhook.errors import shorten
from devhook.job import ADAPTERS, AMD_GPUS, BY_LIBFABRIC, TRANSPORT, Unit
from devhook.job.context import GIVEN, Job
from devhook.job.software import UCX_PACKAGES, Lack, Software, lack_in, numbers
from devhook.job.sources import LIBFABRIC, NCCL, UCX
from devhook.linux.image import shown
from devhook.linux.loader import LIB_NAMES, Library, Loaded
from devhook.model.checks import Finding

# A link that may be missing, and what would follow from that.
Link = tuple[Lack | None, str]

FABRIC, _SLOW = "libfabric.so.1", "NCCL will fall back to TCP"
# Where installers and build guides put the plugin.
_PLUGIN_PREFIXES = (
    *("/opt/amazon/ofi-nccl", "/opt/amazon/aws-ofi-nccl", "/opt/aws-ofi-nccl", "/opt/aws-ofi-nccl/install"),
    *("/opt/aws-ofi-rccl", "/usr/local"),
)
# These come with the GPU, or are in the process before NCCL looks for a plugin.
_WITH_THE_GPU = ("libcuda.so.1", "libnvidia-ml.so.1", "libhsa-runtime64.so.1")
# What libfabric links if it has a provider built in.
_PROVIDER_NEEDS = {**BY_LIBFABRIC, "verbs": "librdmacm.so.1"}


def upper_links(job: Job, software: Software, adapter: Unit) -> Iterator[Link]:
    """Yields them from the job downwards. The reader stops at the first that is missing."""
    provider, fabric = adapter.model if adapter.model in BY_LIBFABRIC else "verbs", None
    is_for_nccl = any(unit.name == adapter.name for unit in job.used_by(NCCL, ADAPTERS))
    if job.used_gpus and is_for_nccl and software.collectives:
        if not job.units(AMD_GPUS, GIVEN) and (nccl := _nccl(software)):
            yield lack_in(software.loader.load(nccl, given=in_process(software))), "NCCL will not load"
        if needs_plugin(job, adapter):
            plugin = _plugin(job, software)
            outcome = "NCCL will fail" if _demands_plugin(job) else _SLOW
            if isinstance(plugin, Lack):
                yield plugin, outcome
            elif plugin:
                fabric = plugin.libraries.get(FABRIC)
                yield None if fabric or provider == "verbs" else _of_another_network(plugin), outcome
    # Programs may reach another copy by RPATH, so the loader's counts only where a setting speaks to it.
    if not fabric and provider in job.settings.get("FI_PROVIDER", "").lower().replace(";", ",").split(","):
        fabric = software.in_use(FABRIC) if LIBFABRIC.carries(adapter, bool(job.gpus)) else None
    if fabric:
        yield lack_in(software.loader.load(fabric, given=in_process(software))), "libfabric will not load"
        yield _provider_lack(job, software, fabric, provider), "libfabric will not find it"
    if provider == "verbs" and job.used_by(UCX, ADAPTERS) and _is_for_ucx(job, software):
        yield _ucx_module_lack(job, software, "ib"), "UCX will not find it"


def _is_for_ucx(job: Job, software: Software) -> bool:
    """Says whether a UCX in the image is there to carry the job's traffic. Beside NCCL it seldom is."""
    return bool(job.steps(UCX, ADAPTERS)) or any(map(software.packages, UCX_PACKAGES))


def _nccl(software: Software) -> Library | None:
    return software.imported(software.collectives) if ".so" in software.collectives[-8:] else None


def _demands_plugin(job: Job) -> bool:
    return job.settings.get("NCCL_NET", "ib").lower() not in ("ib", "socket")


def needs_plugin(job: Job, adapter: Unit) -> bool:
    """A script of the image's may choose one that is not known here."""
    is_needed = _demands_plugin(job) or (adapter.model in BY_LIBFABRIC and job.node_count != 1)
    return is_needed and not (job.software and job.software.may_set("NCCL_NET_PLUGIN"))


def in_process(software: Software | None) -> list[str]:
    if not software:
        return list(_WITH_THE_GPU)
    cuda = [numbers(torch.cuda)[:1] for torch in software.torches]
    runtimes = [f"libcudart.so.{major}{'.0' * (major == 11)}" for each in cuda for major in each]
    hip = [f"libamdhip64.so.{major}" for torch in software.torches for major in numbers(torch.hip)[:1]]
    return [*_WITH_THE_GPU, *runtimes, *hip]


def _plugin_stem(job: Job) -> str:
    return "librccl-net" if job.units(AMD_GPUS, GIVEN) else "libnccl-net"


def plugin_names(job: Job) -> list[str] | None:
    """Each NCCL tries one of these. None if the plugin is in the process already."""
    written, stem = job.settings.get("NCCL_NET_PLUGIN"), _plugin_stem(job)
    if written == "STATIC_PLUGIN" or stem in job.settings.get("LD_PRELOAD", ""):
        return None
    if written is None:
        return list(dict.fromkeys([f"{stem}.so", "libnccl-net.so"]))
    return [name for entry in written.split(",")[:16] if entry for name in (entry, f"{stem}-{entry}.so")]


def plugin_files(job: Job, software: Software) -> list[Library]:
    nccl = _nccl(software)
    return list(filter(None, (software.loader.find(name, nccl) for name in plugin_names(job) or ())))


def fabric_of_plugin(job: Job, software: Software) -> list[str]:
    plugins = [each for each in plugin_files(job, software) if FABRIC in each.links.needed]
    return [found.path for each in plugins[:1] if (found := software.loader.find(FABRIC, each))]


def _plugin(job: Job, software: Software) -> Loaded | Lack | None:
    """Returns the first plugin that loads, or why none does."""
    written, stem, nccl = job.settings.get("NCCL_NET_PLUGIN"), _plugin_stem(job), _nccl(software)
    if (names := plugin_names(job)) is None:
        return None
    tried = [software.loader.load(each, given=in_process(software)) for each in plugin_files(job, software)]
    if tried:
        return next((each for each in tried if not each.lack), None) or _off_path(software, tried[0])
    directories = (f"{prefix}/{lib}" for prefix in _PLUGIN_PREFIXES for lib in LIB_NAMES)
    files = (f"{stem}.so", f"{stem}-ofi.so", f"{stem}-aws-ofi.so")
    beside = [each.path for name in files if (each := software.loader.find(name, nccl))]
    beside += [f"{top}/{name}" for top in directories for name in software.image.present(top, files)]
    asked = f"NCCL_NET_PLUGIN={shorten(written, 60)}" if written is not None else names[0]
    if not beside:
        return Lack(f"NCCL finds no network plugin ({asked})", "add aws-ofi-nccl and libfabric to the image")
    clause = f"NCCL will not find its plugin ({asked}), though the image has {shown(beside[0])}"
    return Lack(clause, f"set NCCL_NET_PLUGIN={shown(beside[0])}")


def _of_another_network(plugin: Loaded) -> Lack | None:
    """One that is built on libfabric may have that linked in."""
    name = next(iter(plugin.libraries))
    if "ofi" in name or name in ("libnccl-net.so", "librccl-net.so"):
        return None
    clause = f"NCCL's plugin is {shown(name)}, which does not use libfabric"
    return Lack(clause, "set NCCL_NET_PLUGIN=ofi, with aws-ofi-nccl in the image")


def _off_path(software: Software, loaded: Loaded) -> Lack | None:
    """Says what a plugin lacks, and where the image has that, if only its loader does not look there."""
    places = (f"/opt/amazon/efa/{lib}" for lib in LIB_NAMES)
    there = next(
        (top for top in places if loaded.missing and software.image.exists(f"{top}/{loaded.missing}")), ""
    )
    lack = lack_in(loaded)
    return lack._replace(remedy=f"add {there} to LD_LIBRARY_PATH") if lack and there else lack


def _provider_lack(job: Job, software: Software, fabric: Library, provider: str) -> Lack | None:
    if _PROVIDER_NEEDS[provider] in fabric.links.needed:
        return None
    file, written = f"lib{provider}-fi.so", job.settings.get("FI_PROVIDER_PATH")
    directories = written.lstrip("@").split(":") if written else [f"{fabric.directory}/libfabric"]
    found = (software.loader.find(path, fabric) for path in (*(f"{top}/{file}" for top in directories), file))
    lacks = [lack_in(software.loader.load(each, given=[FABRIC, *_WITH_THE_GPU])) for each in found if each]
    # Intel MPI names its own providers, and finds them through a script.
    is_vendors = any(name.endswith("-fi.so") for name in software.image.entries(f"{fabric.directory}/prov"))
    if is_vendors or not all(lacks):
        return None
    clause = f"the image's {shown(fabric.path)} has no {provider} provider"
    return (
        lacks[0] if lacks else Lack(clause, f"put a libfabric that has {provider} first in LD_LIBRARY_PATH")
    )


def ucx_on_gpus(job: Job, software: Software) -> Iterator[Finding]:
    if lack := _ucx_module_lack(job, software, "rocm" if job.units(AMD_GPUS, GIVEN) else "cuda"):
        text = f"{lack.clause}, so it will take GPU memory for the host's and crash"
        yield TRANSPORT.finding("the image", text, lack.remedy)


def _ucx_module_lack(job: Job, software: Software, module: str) -> Lack | None:
    """A wheel may bring a UCX of its own, which is not judged."""
    core, bundles = software.in_use("libuct.so.0"), ("libucx", "nixl.libs", "nixl_cu", ".nixl")
    if not core or any(path.rpartition("/")[2].startswith(bundles) for path in software.listing):
        return None
    directories = filter(None, (f"{core.directory}/ucx", job.settings.get("UCX_MODULE_DIR")))
    found = filter(None, (software.loader.find(f"{top}/libuct_{module}.so.0", core) for top in directories))
    beside = software.loader.load(core)
    for each in found:
        return lack_in(software.loader.load(each, beside, in_process(software)))
    clause = f"the image's UCX in {shown(core.directory)} has no {module} module"
    return Lack(clause, f"use a UCX that was built with {'verbs' if module == 'ib' else module}")
