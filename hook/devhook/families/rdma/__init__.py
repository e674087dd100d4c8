"""RDMA adapters: InfiniBand, RoCE, EFA, Omni-Path and the kernel's software devices."""

from functools import cache
from typing import TYPE_CHECKING

from devhook.errors import IGNORE, IMAGE, NODE, REFUSE, WARN
from devhook.families.interface import Family, Setting, Steps
from devhook.model.checks import MEMLOCK, PORT_DOWN, Check
from devhook.model.grant import ADAPTER

if TYPE_CHECKING:
    from devhook.families.reports import Reports

MELLANOX_VARIABLE, RDMA_VARIABLE = "MELLANOX_VISIBLE_DEVICES", "RDMA_VISIBLE_DEVICES"
NODES = "/dev/infiniband"
STOCK_HOOK = "99-mellanox.sh"
GRES = "nic"

ADDRESSING = Check("addressing", NODE, drains=True)
VERBS_PROVIDER = Check("verbs-provider", IMAGE)
RDMA_SET_UP = Check("rdma-set-up", NODE)

_LEVELS, _USES = (WARN, IGNORE, REFUSE), ("auto", "never", "required")


@cache
def _steps() -> Steps:
    from devhook.families.rdma import checks, choice, links, scan

    return Steps(
        read=scan.read,
        choose=choice.choose,
        needs=choice.needs,
        shared_needs=choice.shared_needs,
        covers=choice.covers,
        read_details=links.read_links,
        read_image=checks.read_image,
        checks=checks.CHECKS,
        read_changes=scan.late_entries,
    )


def _reports() -> "Reports":
    from devhook.families.rdma.reports import REPORTS

    return REPORTS


RDMA = Family(
    name="rdma",
    noun="RDMA device",
    variables=(MELLANOX_VARIABLE, RDMA_VARIABLE),
    kinds={"rdma": "RDMA"},
    node_prefixes=(NODES,),
    numbered_nodes={
        f"{NODES}/uverbs": "/sys/class/infiniband_verbs",
        **dict.fromkeys((f"{NODES}/umad", f"{NODES}/issm"), "/sys/class/infiniband_mad"),
    },
    steps=_steps,
    reports=_reports,
    role=ADAPTER,
    settings={
        "umad": Setting("auto", _USES),
        "issm": Setting("auto", _USES),
        "port_down": Setting(WARN, _LEVELS, level_of=PORT_DOWN.id),
        "low_memlock": Setting(WARN, _LEVELS, level_of=MEMLOCK.id),
        "hide_sysfs": Setting(True),
        "topology_file": Setting("", is_path=True),
    },
    expect=("mellanox", "rdma", "active_ports", "link_gbps"),
    checks=(ADDRESSING, VERBS_PROVIDER, RDMA_SET_UP),
    takes_auto=True,
    pins_memory=True,
    node_directory=NODES,
    cdi_variable=RDMA_VARIABLE,
    enroot_hooks=(STOCK_HOOK,),
    replaces_hooks=(STOCK_HOOK,),
)
