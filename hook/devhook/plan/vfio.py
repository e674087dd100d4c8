"""VFIO requests: mediated devices, vGPUs and whole functions."""

from __future__ import annotations

from devhook.inventory import vfio
from devhook.plan.planning import Catalog, Planning

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devhook.inventory.model import Device
    from devhook.request import Selection


def plan_vfio(planning: Planning, selection: Selection | None, vgpus: list[Device]) -> None:
    devices = planning.inventory.vfio()
    named = list(vgpus)
    if selection:
        named += planning.select(selection, Catalog(devices, {}, list), planning.may_inject).named
        if selection.all and planning.may_inject:
            remedy = "name each device by UUID or BDF; `devhook list` shows them"
            planning.refuse(str(selection), "`all` never selects VFIO devices", remedy)
    if not planning.may_inject:
        planning.audit(named, devices, vfio.control_nodes(planning.host, []))
        return
    for device in devices:
        if device in named:
            planning.grant(device)
            _check_policy(planning, device)
    if named:
        planning.add_nodes("every VFIO device", vfio.control_nodes(planning.host, named))
    if not planning.target.by_cdi:
        nodes = [node for device in devices for node in device.nodes] + vfio.control_nodes(planning.host, [])
        planning.cover_nodes(vfio.NODES, nodes, [])


def _check_policy(planning: Planning, device: vfio.VfioDevice) -> None:
    policy = planning.policy
    if not policy.hands_out(device.kind):
        key, what = (
            ("passthrough", "whole PCI functions") if device.kind == "vfio" else ("mdev", "mediated devices")
        )
        planning.refuse(
            device.label, f"policy does not hand out {what}", f"set vfio.{key} = true in {policy.name}"
        )
    # A group's node opens every device in the group.
    for sibling in policy.deny.intersection(device.siblings):
        text = f"its IOMMU group also holds {sibling}, which policy denies"
        planning.refuse(device.label, text, f"select another, or change deny in {policy.name}")
    for gpu in planning.inventory.gpus() if policy.deny else ():
        if gpu.bdf in device.keys and policy.denies(gpu) and not policy.denies(device):
            planning.refuse(
                device.label, f"policy denies its parent, {gpu.name}", f"change deny in {policy.name}"
            )
