"""The last step of a start: the kernel still has what was granted."""

from __future__ import annotations

from devhook.errors import Problem, unreadable
from devhook.host import Host
from devhook.inventory.model import Device, Node, in_flux
from devhook.plan.model import Plan


def confirm(host: Host, plan: Plan, held: list[Device]) -> None:
    nodes = [(plan.subjects[path], node) for path, node in plan.nodes.items()]
    nodes += [(a.device.label, node) for a in plan.audits if a.device in held for node in a.nodes]
    try:
        problems = [
            in_flux(subject, f"the kernel no longer has {node.path}")
            for subject, node in nodes
            if not _is_still_listed(host, node)
        ]
        problems += [
            in_flux(device.label, "it has lost its driver")
            for device in held
            if device.driver_link and not device.faults and not host.readlink(device.driver_link)
        ]
        problems += _late_entries(host, held)
    except OSError as error:
        problems = [unreadable("this host", error)]
    if problems:
        raise plan.refusal(problems)


def _is_still_listed(host: Host, node: Node) -> bool:
    if node.witness is None:
        return True
    file, line = node.witness
    return line.split() in map(str.split, host.read(file).splitlines())


def _late_entries(host: Host, held: list[Device]) -> list[Problem]:
    from devhook.inventory import rdma

    adapters = [device for device in held if isinstance(device, rdma.Adapter)]
    return rdma.late_entries(host, adapters) if adapters else []
