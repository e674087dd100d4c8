"""A whole device family in one file, for hardware that does not exist.

Each toy is /sys/class/toy/toyN, with the node /dev/toyN, and all of them need /dev/toyctl.
"""

from devhook.errors import NODE
from devhook.families import register
from devhook.families.interface import Family, Setting, Steps
from devhook.host import pci
from devhook.host.nodes import misc_node, sysfs_node, udev_remedy
from devhook.model.checks import Check
from devhook.model.device import Device
from devhook.model.grant import Scan

CLASS = "/sys/class/toy"
TOO_HOT = Check("toy-too-hot", NODE)


def read(host, terms):
    toys = []
    for index, name in enumerate(host.entries(CLASS)):
        bdf, function = pci.owner(host.follow(f"{CLASS}/{name}"))
        node = sysfs_node(host, f"/dev/{name}", f"{CLASS}/{name}", udev_remedy("toy"))
        toys.append(Device("toy", name, bdf, function, keys=(name, bdf), nodes=(node,), index=index))
    return Scan(tuple(toys), shared=(misc_node(host, "/dev/toyctl", "toy"),))


def read_temperatures(host, grant):
    return {toy.name: int(host.read(f"{CLASS}/{toy.name}/celsius") or 0) for toy in grant.held}


def too_hot(grant):
    for toy in grant.held:
        if (celsius := grant.details[toy.name]) > grant.terms.settings["max_celsius"]:
            yield TOO_HOT.finding(toy.label, f"it is at {celsius} degrees", "check its fan")


register(
    Family(
        name="toy",
        noun="toy",
        variables=("TOY_DEVICES",),
        kinds={"toy": "Toy"},
        node_prefixes=("/dev/toy",),
        steps=lambda: Steps(read=read, read_details=read_temperatures, checks=(too_hot,)),
        settings={"max_celsius": Setting(80)},
        checks=(TOO_HOT,),
        cdi_variable="TOY_DEVICES",
    )
)
