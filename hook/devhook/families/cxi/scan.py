"""Read the host's Slingshot NICs."""

from collections.abc import Container, Mapping
from typing import NamedTuple

from devhook.errors import Finding, cannot_read
from devhook.families import lenient
from devhook.families.cxi import CXI, GRES, KIND, NODE_STEM
from devhook.families.cxi.links import VIRTUAL_MODEL, Link, read_link
from devhook.families.defaults import has_unknown_keys
from devhook.host import Host, pci
from devhook.host.nodes import sysfs_node, udev_remedy
from devhook.model.checks import BROKEN_DEVICE, in_flux
from devhook.model.device import Device, device_label, outside_cgroup
from devhook.model.grant import ACCELERATOR, START, Scan, Terms

# The module cxi_ss1 makes the first, and cxi_user the second, which has the nodes.
CLASS, USER_CLASS = "/sys/class/cxi", "/sys/class/cxi_user"
_MODULE = "cxi_ss1"
_MODELS = {"0x17db": ("0x0501",), "0x1590": ("0x0371", VIRTUAL_MODEL)}


class Nic(NamedTuple):
    """A device's `facts`."""

    netdevs: tuple[str, ...] = ()
    # Read only for `auto`.
    virtual: bool = False


class NicHost(NamedTuple):
    """A scan's `facts`."""

    # By name. Empty unless the choice or a count depends on them.
    links: Mapping[str, Link]
    # The names of a step's NICs, where each of its tasks has only some; or why they are not known.
    bound_to_tasks: frozenset[str] = frozenset()
    about_step: tuple[Finding, ...] = ()


def stands_aside(host: Host, terms: Terms) -> bool:
    def has_nics() -> bool:
        return bool(_names(host)) or lenient.any_is_broken(_read_idle(host, ()))

    return lenient.stands_aside(CXI, terms, lenient.was_given(CXI, terms, NODE_STEM), has_nics)


def read(host: Host, terms: Terms) -> Scan:
    selections = () if terms.advisory else terms.selections
    auto = any(selection.auto and not selection.all for selection in selections)
    nics = [_read_nic(host, name, auto) for name in _names(host)]
    is_wide = terms.purpose != START or any(s.all or s.auto or has_unknown_keys(s, nics) for s in selections)
    idle = _read_idle(host, {nic.bdf for nic in nics}) if is_wide else ()
    links = {nic.name: read_link(host, nic) for nic in nics if auto or terms.expect["cxi_links"]}
    scan = Scan(tuple(nics), tuple(idle), facts=NicHost(links), needs=(ACCELERATOR,) * auto)
    in_step = terms.target.under_slurm and any(not selection.none for selection in selections)
    is_parted = any(nic.foreign or (nic.nodes and nic.nodes[0].fault) for nic in nics)
    return _for_whole_step(host, scan, terms) if in_step and is_parted else scan


def _for_whole_step(host: Host, scan: Scan, terms: Terms) -> Scan:
    """With the other tasks' NICs as the container's own."""
    from devhook.families.allocation import (
        as_other_jobs,
        as_the_steps,
        bound_to_tasks,
        broken_elsewhere,
        unknown_step,
    )

    others = broken_elsewhere(host, scan.devices, GRES, terms.env, "")
    scan = scan._replace(devices=as_other_jobs(scan.devices, others))
    present = [nic for nic in scan.devices if nic.nodes and nic not in others]
    if (steps := bound_to_tasks(host, scan.devices, present, GRES, terms.env)) is None:
        return scan._replace(facts=scan.facts._replace(about_step=(unknown_step("NICs"),)))
    facts = scan.facts._replace(bound_to_tasks=frozenset(nic.name for nic in steps))
    return scan._replace(devices=as_the_steps(scan.devices, steps), facts=facts)


def _names(host: Host) -> list[str]:
    names = {*host.entries(CLASS), *host.entries(USER_CLASS)}
    numbered = (name for name in names if name.startswith("cxi") and name[3:].isdecimal() and len(name) < 12)
    return sorted(numbered, key=lambda name: int(name[3:]))


def _read_nic(host: Host, name: str, auto: bool) -> Device:
    """Its index is the number in its name, which is how libfabric and Slurm know it."""
    entry = host.follow(f"{USER_CLASS}/{name}")
    bdf, function = pci.owner(entry or host.follow(f"{CLASS}/{name}"))
    label = device_label(name, bdf)
    nic = Device(
        KIND, name, bdf, function, tuple(filter(None, (name, bdf))), index=int(name[3:]), facts=Nic()
    )
    if not bdf:
        return nic._replace(faults=(in_flux(label, "it has no PCI function"),))
    nic = nic._replace(faults=pci.bound_driver(host, function, label)[1], driver_link=f"{function}/driver")
    if entry:
        node = sysfs_node(host, f"/dev/{name}", entry, udev_remedy("cxi_user"))
        nic = nic._replace(nodes=(node,), foreign=outside_cgroup(label, node))
    else:
        fault = BROKEN_DEVICE.finding(label, "the kernel lists no node for it", "modprobe cxi_user")
        nic = nic._replace(faults=(*nic.faults, fault))
    try:
        facts = Nic(
            tuple(host.entries(f"{function}/net")), auto and bool(host.readlink(f"{function}/physfn"))
        )
    except OSError as error:
        return nic._replace(doubt=cannot_read(error))
    return nic._replace(keys=nic.keys + facts.netdevs, facts=facts)


def _read_idle(host: Host, known: Container[str]) -> list[Device]:
    """Cassini functions that have no NIC."""
    functions, unread = pci.functions(host, ("0x02",), known, KIND)
    idle = [d for d in unread if any(pci.may_be_made_by(host, d.bdf, vendor) for vendor in _MODELS)]
    for function in (each for each in functions if each.model in _MODELS.get(each.vendor, ())):
        device = function.unused(KIND, _MODULE)
        if not function.driver.startswith("cxi"):
            idle.append(device)
        elif host.stat(CLASS):  # The driver makes its class first, so only an older snapshot lacks that.
            fault = in_flux(function.bdf, "its driver does not list it")
            idle.append(device._replace(foreign=None, faults=(fault,)))
    return idle
