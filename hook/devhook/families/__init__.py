"""The registry of device families. All that devhook does for a family follows from its entry here."""

from devhook.families.amd import AMD
from devhook.families.cxi import CXI
from devhook.families.interface import Family
from devhook.families.nvidia import NVIDIA
from devhook.families.rdma import RDMA
from devhook.families.vfio import VFIO
from devhook.job import JOB_CHECKS
from devhook.model.checks import SHARED_CHECKS, Check
from devhook.model.selection import Key, device_key

FAMILIES: list[Family] = [RDMA, NVIDIA, VFIO, AMD, CXI]


def register(family: Family) -> None:
    FAMILIES.append(family)


def family_named(name: str) -> Family:
    return next(family for family in FAMILIES if family.name == name)


def variables() -> list[str]:
    return [variable for family in FAMILIES for variable in family.variables]


def node_prefixes() -> tuple[str, ...]:
    return tuple(prefix for family in FAMILIES for prefix in family.node_prefixes)


def all_checks() -> list[Check]:
    return [*SHARED_CHECKS, *JOB_CHECKS, *(check for family in FAMILIES for check in family.checks)]


def with_cdi_specs() -> list[Family]:
    """Returns the families whose vendors write no CDI specs of their own."""
    return [family for family in FAMILIES if not family.tool.cdi_hooks]


def key_of(word: str) -> Key:
    """Returns the one spelling of a selector whose family is not known."""
    for family in FAMILIES:
        word = family.spell(word)
    return device_key(word)
