"""What a job needs to reach other nodes, from its GPUs or at all."""

import re

from devhook.errors import REQUEST, shorten
from devhook.host import Host
from devhook.host.peers import TURN_ACS_OFF, first_redirecting
from devhook.job import (
    ADAPTERS,
    BY_LIBFABRIC,
    CXI_SERVICE,
    GPUDIRECT,
    INTERFACES,
    NVIDIA_GPUS,
    SLINGSHOT,
    Unit,
)
from devhook.job.context import GIVEN, ON_HOST, USABLE, Job
from devhook.job.needs import Need, is_set, none_of, uses_nccl, was_said
from devhook.job.sources import NCCL
from devhook.model.checks import (
    APP_SELECTION,
    CONTAINER,
    HOST,
    NOTHING_GRANTED,
    PCIE_ACS,
    REMARK,
    UNLIKE_SIBLINGS,
)

_PEER_MEMORY = (
    *(f"/sys/module/{module}" for module in ("nvidia_peermem", "nv_peer_mem", "efa_nv_peermem")),
    "/sys/kernel/mm/memory_peers/nv_mem",
)
_SERVICE = ("SLINGSHOT_VNIS", "SLINGSHOT_SVC_IDS", "SLINGSHOT_DEVICES")
_FIRST_WITH_DMA_BUF = [5, 12]
NO_PEER_MEMORY = (
    "it has neither nvidia_peermem nor dma-buf, so adapters reach GPUs only through the CPU",
    "modprobe nvidia_peermem",
)
# Interfaces that lead to containers or to a tunnel, and that NCCL takes like any other.
_LEADING_NOWHERE = ("veth", "br-", "cni", "cali", "flannel", "lxc", "tailscale", "podman", "kube-")


def _spans_nodes(job: Job) -> bool:
    return job.node_count > 1


def direct_adapters(job: Job) -> list[Unit]:
    """Returns the adapters that are to reach GPU memory."""
    is_off = job.node_count == 1 or is_set("NCCL_NET_GDR_LEVEL", "0", "LOC")(job)
    if is_off or not job.computes or not any(gpu.has_gpudirect for gpu in job.used_gpus):
        return []
    libraries = {row.library for row in job.rows if "rdma" in row.among.families}
    adapters = job.used_by(NCCL, ADAPTERS) if libraries == {NCCL} else job.used_adapters
    return [adapter for adapter in adapters if adapter.device.bdf]


def has_peer_memory(host: Host) -> bool:
    return any(map(host.stat, _PEER_MEMORY)) or _has_dma_buf(host)


def _has_dma_buf(host: Host) -> bool:
    kernel = [int(part) for part in re.findall(r"\d+", host.read("/proc/sys/kernel/osrelease"))[:2]]
    is_open = "Open Kernel Module" in host.read("/proc/driver/nvidia/version")
    return is_open and (kernel or _FIRST_WITH_DMA_BUF) >= _FIRST_WITH_DMA_BUF


def _lacks_peer_memory(job: Job) -> bool:
    """The drivers of EFA and Slingshot reach GPU memory by themselves."""
    needs_it = any(adapter.model not in BY_LIBFABRIC for adapter in direct_adapters(job))
    return needs_it and bool(job.units(NVIDIA_GPUS, GIVEN)) and not any(map(job.host.stat, _PEER_MEMORY))


def _redirecting(job: Job) -> str:
    """Where a monitor runs, it has told already."""
    adapters = [each.device for each in direct_adapters(job)] if job.container.redirecting is None else []
    return first_redirecting(job.host, adapters, [gpu.device for gpu in job.used_gpus], None)


def _lacks_imex_channel(job: Job) -> bool:
    is_wanted = job.node_count > 1 or is_set("NCCL_MNNVL_ENABLE", "1")(job)
    if not (is_wanted and any(gpu.has_fabric for gpu in job.used_gpus)):
        return False
    given, directory = job.spec.given, "/dev/nvidia-caps-imex-channels"
    if given.whole_dev or job.caller.is_unprivileged:
        return not job.host.entries(directory)
    return "NVIDIA_IMEX_CHANNELS" not in job.settings and not any(
        p.startswith(directory) for p in given.paths
    )


def _lacks_service(job: Job) -> str:
    """Returns the first variable that it lacks."""
    modules = (f"/sys/module/{name}/parameters/disable_default_svc" for name in ("cxi_ss1", "cxi_core"))
    is_off = job.units(SLINGSHOT, GIVEN) and any(job.host.read(path) in ("Y", "1") for path in modules)
    return next((name for name in _SERVICE if is_off and not job.settings.get(name)), "")


def _has_one_node(job: Job) -> bool:
    return job.node_count == 1


def _mixed_layers(job: Job) -> str:
    """Returns the adapters of the link layer that has most."""
    by_layer: dict[str, list[str]] = {}
    for adapter in job.used_by(NCCL, ADAPTERS) if job.node_count != 1 else ():
        for port in (port for port in adapter.link().active_ports if adapter.port in ("", port.number)):
            by_layer.setdefault(port.link_layer, []).append(adapter.name)
    if not {"InfiniBand", "Ethernet"} <= by_layer.keys():
        return ""
    most = max(("InfiniBand", "Ethernet"), key=lambda layer: len(by_layer[layer]))
    return shorten(",".join(dict.fromkeys(by_layer[most])), 200)


def _has_no_adapter(job: Job) -> bool:
    return not job.units(ADAPTERS, USABLE)


def _unasked_adapters(job: Job) -> str:
    """Returns how to ask for them. Many an Ethernet card could do RoCE, on a network not set up for it."""
    for family in (name for name in ADAPTERS.families if name not in job.container.asked):
        ports = (port for each in job.container.units(family, ON_HOST) for port in each.link().active_ports)
        if any(port.link_layer != "Ethernet" for port in ports):
            return job.container.how_to_ask(family)
    return ""


def _dead_end(job: Job) -> str:
    """Left to itself, NCCL takes every ib interface, or with none of those nearly every other."""
    written = job.settings.get("NCCL_SOCKET_IFNAME", "^")
    up = [each for each in job.used_by(NCCL, INTERFACES) if each.keys] if written.startswith("^") else []
    dead = (
        each for each in up if each.name.startswith(_LEADING_NOWHERE) or each.keys[0].startswith("169.254.")
    )
    has_ib = written == "^" and any(each.name.startswith("ib") for each in up)
    return "" if has_ib else next((each.name for each in dead), "")


NEEDS = (
    Need(GPUDIRECT, HOST, (_lacks_peer_memory, lambda job: not _has_dma_buf(job.host)), *NO_PEER_MEMORY),
    Need(
        APP_SELECTION,
        "NCCL_DMABUF_ENABLE",
        (is_set("NCCL_DMABUF_ENABLE", "0"), _lacks_peer_memory, lambda job: _has_dma_buf(job.host)),
        "it turns off the host's only way from an adapter to GPU memory",
        "{unset}",
    ),
    Need(
        PCIE_ACS._replace(drains=False),
        HOST,
        (_redirecting, none_of(was_said(PCIE_ACS))),
        "ACS on {} sends traffic between a GPU and an adapter through the CPU",
        TURN_ACS_OFF,
    ),
    Need(
        GPUDIRECT.blaming(REQUEST),
        CONTAINER,
        (_lacks_imex_channel, none_of(is_set("NCCL_MNNVL_ENABLE", "0")), uses_nccl),
        "it has no IMEX channel, without which NCCL fails on GPUs that NVLink joins across nodes",
        "ask for one, with NVIDIA_IMEX_CHANNELS or a ComputeDomain",
    ),
    Need(
        CXI_SERVICE,
        CONTAINER,
        (none_of(_has_one_node), _lacks_service),
        "the NICs' default service is off, and it has no {} to name a service of its own",
        "pass it the SLINGSHOT_* variables of a job step, as srun sets them",
    ),
    Need(
        CXI_SERVICE,
        CONTAINER,
        (_has_one_node, is_set("FI_PROVIDER", "CXI"), _lacks_service),
        "the NICs' default service is off, and a job of one node gets no {}",
        "srun --network=single_node_vni",
    ),
    Need(
        APP_SELECTION.meaning(REMARK),
        CONTAINER,
        (lambda job: job.units(SLINGSHOT, GIVEN), uses_nccl, none_of(is_set("FI_MR_CACHE_MONITOR"))),
        "libfabric's default watch on memory can hang NCCL over Slingshot",
        "set FI_MR_CACHE_MONITOR=userfaultfd",
    ),
    Need(
        APP_SELECTION,
        CONTAINER,
        (uses_nccl, none_of(was_said(UNLIKE_SIBLINGS)), _mixed_layers),
        "it has both InfiniBand and RoCE ports, which NCCL will use side by side and cannot connect",
        "set NCCL_IB_HCA=={}",
    ),
    Need(
        NOTHING_GRANTED,
        CONTAINER,
        (
            _spans_nodes,
            _has_no_adapter,
            lambda job: not job.steps(NCCL, ADAPTERS),
            uses_nccl,
            _unasked_adapters,
        ),
        "its job spans nodes and it has none of the host's adapters, so NCCL will fall back to TCP",
        "{}",
    ),
    Need(
        APP_SELECTION,
        CONTAINER,
        (_spans_nodes, _has_no_adapter, uses_nccl, _dead_end),
        "NCCL will try to reach the other nodes through {}, among others",
        "set NCCL_SOCKET_IFNAME to the interface that leads to them",
    ),
)
