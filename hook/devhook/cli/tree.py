"""Devices drawn in the PCI tree."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from devhook.cli.common import paint
from devhook.errors import printable

if TYPE_CHECKING:
    from devhook.schemas import Json

_KINDS = {"rdma": "RDMA", "gpu": "GPU", "mig": "MIG", "mdev": "vGPU", "vgpu": "vGPU", "vfio": "VFIO"}


@dataclass
class Branch:
    text: str = ""
    children: dict[str, Branch] = field(default_factory=dict)


def print_tree(devices: list[Json]) -> None:
    top = Branch()
    for device in devices:
        branch = top
        for name in device["pci_path"] or ["virtual"]:
            branch = branch.children.setdefault(name, Branch())
        if branch.text or not device["bdf"] or device["kind"] in ("mig", "mdev"):
            branch.children[device["name"]] = Branch(_summary(device, named=False))
        else:
            branch.text = _summary(device, named=device["name"] != device["bdf"])
    for name, branch in sorted(top.children.items()):
        _draw(name, branch, "", "")


def _summary(device: Json, named: bool) -> str:
    ports = " ".join(port["state"].lower() for port in device.get("ports", ()))
    numa = "" if device["numa"] is None or device["kind"] in ("mig", "mdev") else f"numa {device['numa']}"
    facts = ", ".join(filter(None, (device.get("model") or device.get("type_name"), ports, numa)))
    text = printable(
        " ".join(
            filter(None, (_KINDS[device["kind"]], device["name"] if named else "", facts and f"({facts})"))
        )
    )
    if device["status"] == "ok":
        return paint(text, "ok")
    reasons = printable("; ".join(fault["problem"] for fault in device["faults"]) or "by policy")
    return paint(
        f"{text} {device['status']}: {reasons}", "error" if device["status"] == "broken" else "warning"
    )


def _draw(name: str, branch: Branch, lead: str, indent: str) -> None:
    names = [name]
    # A run of bridges that leads one way only is drawn on one line.
    while not branch.text and len(branch.children) == 1 and not next(iter(branch.children.values())).text:
        ((name, branch),) = branch.children.items()
        names.append(name)
    line = printable(" / ".join(names))
    print(lead + (f"{line}  {branch.text}" if branch.text else paint(line, "faint")))
    for number, (name, child) in enumerate(sorted(branch.children.items()), 1):
        last = number == len(branch.children)
        _draw(name, child, indent + ("`- " if last else "+- "), indent + ("   " if last else "|  "))
