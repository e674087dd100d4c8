"""`list`, `snapshot` and `schema`: commands that describe."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from devhook.cli.common import open_inventory, open_leniently, print_json, print_problems, print_table
from devhook.cli.tree import print_tree
from devhook.errors import DONE, Problem
from devhook.inventory import Inventory, pci
from devhook.inventory.model import Device
from devhook.policy import Policy
from devhook.schemas.published import SCHEMAS
from devhook.snapshot.capture import capture

if TYPE_CHECKING:
    from devhook.schemas import Json

# Kinds of device, and their columns: heading, then field.
_TABLES: dict[tuple[str, ...], dict[str, str]] = {
    ("rdma",): {
        "MELLANOX": "mellanox_index",
        "RDMA": "index",
        "NAME": "name",
        "BDF": "bdf",
        "NETDEVS": "netdevs",
        "PORTS": "ports",
    },
    ("gpu", "mig"): {"GPU": "index", "NAME": "name", "BDF": "bdf", "MODEL": "model", "UUID": "uuid"},
    ("mdev", "vgpu"): {
        "VGPU": "name",
        "TYPE": "type_id",
        "TYPE NAME": "type_name",
        "PARENT": "parent",
        "GROUP": "group",
        "FREE": "free",
    },
    ("vfio",): {"VFIO": "name", "GROUP": "group"},
}


def run(options: Namespace) -> int:
    inventory, policy = open_inventory(options)
    if inventory.gpus():
        inventory.identify_gpus()
    devices = [describe(device, inventory, policy) for device in inventory.everything()]
    if options.json:
        print_json({"devices": devices})
    elif not devices:
        print("This host has no RDMA device, NVIDIA GPU or VFIO device.")
    elif options.tree:
        print_tree(devices)
    else:
        _print_tables(devices)
    return DONE


def describe(device: Device, inventory: Inventory, policy: Policy) -> Json:
    faults = device.all_faults()
    denied = policy.denies(device)
    return {
        **identity(device),
        "status": "denied" if denied else "unavailable" if device.foreign else "broken" if faults else "ok",
        "numa": pci.numa_node(inventory.host, device.bdf),
        "pci_path": pci.branch(device.path),
        **device.details(inventory.host),
        "nodes": [node.as_json() for node in device.nodes],
        "faults": [problem.as_json() for problem in ([device.foreign] if device.foreign else faults)],
    }


def identity(device: Device) -> Json:
    return {"kind": device.kind, "name": device.name, "bdf": device.bdf or None, "index": device.index}


def _print_tables(devices: list[Json]) -> None:
    groups = [(columns, [d for d in devices if d["kind"] in kinds]) for kinds, columns in _TABLES.items()]
    for number, (columns, members) in enumerate(group for group in groups if group[1]):
        print(end="\n" if number else "")
        fields = [*columns.values(), "nodes", "status"]
        print_table(
            [*columns, "NODES", "STATUS"], ([_cell(device, field) for field in fields] for device in members)
        )
    _print_kubevirt([device for device in devices if device.get("kubevirt_resource")])
    if faults := [fault for device in devices for fault in device["faults"]]:
        print("\nNot available:")
        print_problems(Problem(fault["subject"], fault["problem"], fault["remedy"]) for fault in faults)


def _cell(device: Json, field: str) -> object:
    value = device.get(field)
    if field == "nodes":
        return " ".join(
            node["path"].removeprefix("/dev/").removeprefix("infiniband/") for node in device["nodes"]
        )
    if field == "free" and device["kind"] == "vgpu" and value:
        return f"<={value}"  # The GPU's memory may run out before its functions do.
    if field == "ports":
        return " ".join(port["state"].lower() for port in value or ())
    return " ".join(value) if isinstance(value, list) else value


def _print_kubevirt(vgpus: list[Json]) -> None:
    if not vgpus:
        return
    print()
    names = dict.fromkeys((device["kubevirt_resource"], device["kubevirt_variable"]) for device in vgpus)
    print_table(["KUBEVIRT RESOURCE", "VARIABLE"], names)
    if all(device["status"] == "ok" for device in vgpus):
        print(
            "\nThese vGPUs are whole on this host. If Kubernetes does not offer the resource, look at\n"
            'the device plugin\'s registration with the kubelet. Its "could not find NVIDIA device" line\n'
            "is only a pci.ids look-up, which fails for every vGPU."
        )


def run_snapshot(options: Namespace) -> int:
    inventory, policy = open_leniently(options)
    print_json(capture(inventory.host, policy or Policy({})))
    return DONE


def run_schema(options: Namespace) -> int:
    print_json(SCHEMAS[options.name])
    return DONE
