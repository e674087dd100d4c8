"""What can be wrong with a host. Each fault edits a case's tree, and leaves the model a record of itself."""

import errno
import os
from dataclasses import dataclass

from devhook.samples.builder import SimulatedHost

from .devices import Device, Place, nodes_of
from .hosts import File, Link, Node, links_into, remove, tree_of

UNUSED_MAJOR = 499
# Last on the bus, since the docs do not say whether a GPU that never had a driver takes an index.
LAST_BDF = "0000:fe:00.0"


@dataclass
class BadNode:
    path: str
    how: str


@dataclass
class NoDriver:
    device: Device


@dataclass
class DanglingLink:
    device: Device
    target: str


@dataclass
class Unreadable:
    path: str
    # None for what a whole family shares.
    device: Device | None
    error: int = errno.EIO
    listing: bool = False

    @property
    def words(self):
        """What a message about it has."""
        return "/".join(self.path.split("/")[-2:]), os.strerror(self.error)


@dataclass
class Departure:
    device: Device
    how: str
    moment: str

    def applied_to(self, tree):
        tree, function = dict(tree), self.device.function
        for top in (*self.device.entries, *([function] if function and self.how == "unplugged" else [])):
            for path in (*links_into(tree, top), top):
                remove(tree, path)
        if function:
            unlink_driver(tree, self.device)
        return tree


def unlink_driver(tree, device):
    for path in links_into(tree, device.function):
        if path.startswith("/sys/bus/pci/drivers/"):
            del tree[path]
    tree.pop(f"{device.function}/driver", None)


def spoil_node(rng, case, device):
    own = sorted(nodes_of([device, *device.instances]))
    path = rng.choice([*own * 2, rng.choice(device.family.shared_nodes or own)])
    sound, how = case.host.tree[path], rng.choice(("missing", "stale", "stale", "a file"))
    if how == "missing":
        case.tree.pop(path, None)
    elif how == "a file":
        case.tree[path] = File("")
    elif path in own and rng.random() < 0.5:
        case.tree[path] = Node(sound.major, sound.minor ^ 1, sound.mode)
    else:
        case.tree[path] = Node(UNUSED_MAJOR, sound.minor, sound.mode)
    return BadNode(path, how)


def add_driverless_function(rng, case, device):
    family = device.family
    if not family.driverless_id or any(other.driverless for other in case.devices):
        return None
    bdf, spare = case.host.free_bdfs[0] if family.class_directory else LAST_BDF, SimulatedHost()
    function = spare.function(bdf, *family.driverless_id, "")
    case.tree |= tree_of(spare)
    case.devices.append(
        Device(family, "driverless", bdf, bdf, function, driverless=True, place=Place(numa=0))
    )
    return NoDriver(case.devices[-1])


def lose_driver_link(rng, case, device):
    if not device.function:
        return None
    unlink_driver(case.tree, device)
    return NoDriver(device)


def leave_link_dangling(rng, case, device):
    linked = [
        e
        for e in device.entries
        if any(link.endswith(f"/{os.path.basename(e)}") for link in links_into(case.tree, e))
    ]
    if not linked:
        return None
    target = rng.choice(linked)
    remove(case.tree, target)
    return DanglingLink(device, target)


def fail_read(rng, case, device):
    of_function = [
        f"{device.function}/{name}" for name in ("vendor", "class", "numa_node") if device.function
    ]
    shared = [None] if device.family.shared_files else device.files
    path = rng.choice(rng.choice([device.files] * 5 + [of_function or device.files] * 3 + [shared]))
    if path is None:
        path, device = rng.choice(device.family.shared_files), None
    # Nothing is mapped at address 0, so the file opens and its first read gives EIO.
    case.tree[path] = Link("/proc/self/mem")
    return Unreadable(path, device)


def fail_listing(rng, case, device):
    path = rng.choice([*device.family.listings, *device.listings])
    if case.failing_listing or not any(os.path.dirname(other) == path for other in case.tree):
        return None
    error = rng.choice((errno.EIO, errno.ENFILE, errno.ENOMEM))
    case.failing_listing = Unreadable(path, device if path in device.listings else None, error, listing=True)
    return case.failing_listing


def depart(rng, case, device):
    if case.departure:
        return None
    handover = case.route == "wrapper" and rng.random() < 0.5
    case.departure = Departure(device, rng.choice(("unbound", "unplugged")), "exec" if handover else "mount")
    return case.departure


WEIGHTS = {
    spoil_node: 5,
    add_driverless_function: 1,
    lose_driver_link: 2,
    leave_link_dangling: 2,
    fail_read: 5,
    fail_listing: 2,
    depart: 3,
}


def add_random_faults(rng, case):
    """At most one on a device, so that each fault's record stays true."""
    count = min(rng.choices((0, 1, 2, 3), (2, 9, 6, 3))[0], len(case.host.devices))
    for device in rng.sample(case.host.devices, count):
        (cause,) = rng.choices(list(WEIGHTS), WEIGHTS.values())
        if fault := cause(rng, case, device):
            case.faults.append(fault)
