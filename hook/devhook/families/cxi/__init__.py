"""HPE Slingshot's Cassini NICs, which libfabric drives through libcxi. They are not verbs devices."""

from functools import cache
from typing import TYPE_CHECKING

from devhook.errors import IMAGE
from devhook.families.interface import Family, Setting, Steps
from devhook.model.checks import Check
from devhook.model.grant import NIC

if TYPE_CHECKING:
    from devhook.families.reports import Reports

VARIABLE, KIND, NODE_STEM = "CXI_VISIBLE_DEVICES", "cxi", "/dev/cxi"
GRES = "nic"

CXI_LIBRARY = Check("cxi-library", IMAGE)


@cache
def _steps() -> Steps:
    from devhook.families.cxi import checks, choice, links, scan

    return Steps(
        read=scan.read,
        choose=choice.choose,
        read_details=links.read_links,
        read_image=checks.read_image,
        checks=checks.CHECKS,
        stands_aside=scan.stands_aside,
    )


def _reports() -> "Reports":
    from devhook.families.cxi.reports import REPORTS

    return REPORTS


CXI = Family(
    name="cxi",
    noun="Slingshot NIC",
    variables=(VARIABLE,),
    kinds={KIND: "Slingshot"},
    node_prefixes=(NODE_STEM,),
    numbered_nodes={NODE_STEM: "/sys/class/cxi_user"},
    steps=_steps,
    reports=_reports,
    role=NIC,
    settings={"mode": Setting("auto", ("auto", "inject", "verify"))},
    expect=("cxi", "cxi_links", "cxi_gbps"),
    checks=(CXI_LIBRARY,),
    takes_auto=True,
    lenient=True,
    cdi_variable=VARIABLE,
    gres=GRES,
)
