"""Devices drawn in the PCI tree."""

from devhook.cli.printing import paint
from devhook.errors import printable
from devhook.families import FAMILIES
from devhook.model import Json


class Branch:
    def __init__(self, text: str = "") -> None:
        self.text = text
        self.children: dict[str, Branch] = {}


def print_tree(devices: list[Json]) -> None:
    top = Branch()
    for device in devices:
        branch = top
        for name in device["pci_path"] or ["virtual"]:
            branch = branch.children.setdefault(name, Branch())
        # A function's own device is drawn on its line, and a part of one below.
        if branch.text or not device["bdf"] or device.get("parent") == device["bdf"]:
            branch.children[device["name"]] = Branch(_summary(device, is_function=False))
        else:
            branch.text = _summary(device, is_function=True)
    for name, branch in sorted(top.children.items()):
        _draw(name, branch, "", "")


def _summary(device: Json, is_function: bool) -> str:
    family = next(family for family in FAMILIES if device["kind"] in family.kinds)
    numa = f"numa {device['numa']}" if is_function and device["numa"] is not None else ""
    (table,) = (table for table in family.reports().tables if device["kind"] in table.kinds)
    facts = ", ".join(filter(None, (table.summary(device), numa)))
    name = device["name"] if is_function and device["name"] != device["bdf"] else ""
    text = printable(" ".join(filter(None, (family.kinds[device["kind"]], name, facts and f"({facts})"))))
    if device["status"] == "ok":
        return paint(text, "ok")
    reasons = printable("; ".join(fault["problem"] for fault in device["faults"]))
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
