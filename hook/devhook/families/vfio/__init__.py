"""VFIO: mediated devices, vGPUs on virtual functions, and whole functions bound to a VFIO driver."""

from functools import cache
from typing import TYPE_CHECKING

from devhook.families.interface import Family, Setting, Steps
from devhook.model.grant import GUEST_DEVICE

if TYPE_CHECKING:
    from devhook.families.reports import Reports

VARIABLE = "VFIO_VISIBLE_DEVICES"
NODES = "/dev/vfio"
# A whole function. The other kinds are parts of one.
PASSTHROUGH = "vfio"


@cache
def _steps() -> Steps:
    from devhook.families.vfio import choice, scan

    return Steps(
        scan.read, choice.needs, refine=choice.refine, withholds=choice.withholds, covers=choice.covers
    )


def _reports() -> "Reports":
    from devhook.families.vfio.reports import REPORTS

    return REPORTS


VFIO = Family(
    name="vfio",
    noun="VFIO device",
    variables=(VARIABLE,),
    kinds={"mdev": "vGPU", "vgpu": "vGPU", PASSTHROUGH: "VFIO"},
    node_prefixes=(NODES,),
    steps=_steps,
    reports=_reports,
    role=GUEST_DEVICE,
    settings={"mdev": Setting(True), "passthrough": Setting(False)},
    node_directory=NODES,
)
