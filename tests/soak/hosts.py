"""Random healthy hosts, and their files as one table that faults can edit."""

import os
from dataclasses import dataclass

from devhook.samples.builder import SimulatedHost

from .families import FAMILIES


@dataclass(frozen=True)
class Directory:
    pass


@dataclass(frozen=True)
class File:
    text: str


@dataclass(frozen=True)
class Link:
    target: str


@dataclass(frozen=True)
class Node:
    major: int
    minor: int
    mode: int


def tree_of(simulated):
    tree = {path: File(text) for path, text in simulated.files.items()}
    tree |= {path: Link(target) for path, target in simulated.links.items()}
    tree |= {path: Node(node["major"], node["minor"], node["mode"]) for path, node in simulated.nodes.items()}
    for path in list(tree):
        while (path := os.path.dirname(path)) != "/":
            tree[path] = Directory()
    return tree


def remove(tree, top):
    for path in [path for path in tree if path == top or path.startswith(f"{top}/")]:
        del tree[path]


def links_into(tree, top):
    """Such as a device's links under /sys/class and /sys/bus."""
    targets = {
        path: os.path.normpath(f"{os.path.dirname(path)}/{entry.target}")
        for path, entry in tree.items()
        if isinstance(entry, Link)
    }
    return [path for path, target in targets.items() if f"{target}/".startswith(f"{top}/")]


class RandomHost:
    def __init__(self, rng):
        self.simulated = SimulatedHost()
        # Unsorted, so that names, node numbers and PCI order all disagree.
        self.free_bdfs = [f"0000:{bus:02x}:00.0" for bus in rng.sample(range(2, 0xF0), 8 * len(FAMILIES))]
        self.simulated.function(self.free_bdfs.pop(), "8086:1521", "0x020000", "igb")
        self.devices = []
        while not self.devices:
            for family in FAMILIES:
                self.devices += family.add_devices(rng, self.simulated, self.free_bdfs)
        if rng.random() < 0.6:
            for node in self.simulated.nodes.values():
                node["mode"] = 0o666
        self.tree = tree_of(self.simulated)

    def of(self, family):
        return [device for device in self.devices if device.family is family]
