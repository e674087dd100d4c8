"""VFIO devices in `list`, `check` and `snapshot`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from devhook.families.reports import Columns, Reports, Table, numbered_nodes
from devhook.families.vfio import NODES, PASSTHROUGH
from devhook.families.vfio.scan import MDEVS, NVIDIA_VENDOR, member_of
from devhook.formats.schema import COUNT, TEXT, nullable
from devhook.host import Host, pci
from devhook.model import Json
from devhook.model.device import Device


def _describe(host: Host, device: Device, details: object) -> Json:
    member = member_of(device)
    group = {"group": int(member.group) if member.group.isdecimal() else None}
    if device.kind == PASSTHROUGH:
        return group
    type_id, type_name, vendor = "", "", ""
    free = resource = variable = None
    with suppress(OSError):
        type_id, type_name, free = (
            _mdev_type(host, device) if device.kind == "mdev" else _vgpu_type(host, device)
        )
        vendor = host.read(f"{member.function}/vendor") if device.bdf else ""
    # KubeVirt falls back to an mdev's type id. A full GPU's functions do not tell their type's name.
    if vendor == NVIDIA_VENDOR and (name := type_name or (type_id if device.kind == "mdev" else "")):
        resource = "nvidia.com/" + "_".join(name.split())
        prefix = "MDEV_PCI_RESOURCE_" if device.kind == "mdev" else "PCI_RESOURCE_"
        variable = prefix + resource.upper().replace("/", "_").replace(".", "_")
    described = {"type_id": type_id, "type_name": type_name, "parent": member.parent, "free": free}
    return {**described, **group, "kubevirt_resource": resource, "kubevirt_variable": variable}


def _mdev_type(host: Host, device: Device) -> tuple[str, str, int | None]:
    directory = host.follow(f"{device.path}/mdev_type")
    free = host.read(f"{directory}/available_instances")
    return (
        directory.rpartition("/")[2],
        host.read(f"{directory}/name"),
        int(free) if free.isdecimal() else None,
    )


def _vgpu_type(host: Host, device: Device) -> tuple[str, str, int | None]:
    """A function that has a type lists no others, so its name comes from those still free."""
    type_id, names = host.read(f"{device.path}/nvidia/current_vgpu_type"), []
    physical = f"{pci.DEVICES}/{member_of(device).parent}"
    for entry in host.entries(physical):
        if entry.startswith("virtfn"):
            rows = host.read(f"{physical}/{entry}/nvidia/creatable_vgpu_types").splitlines()
            names += [
                row.partition(":")[2].strip() for row in rows if row.partition(":")[0].strip() == type_id
            ]
    return type_id, names[0] if names else "", len(names)


def _free(row: Json) -> object:
    # The GPU's memory may run out before its functions do.
    return f"<={row['free']}" if row["kind"] == "vgpu" and row["free"] else row["free"]


def _kubevirt(rows: list[Json]) -> Iterator[str | list[Sequence[str]]]:
    if vgpus := [row for row in rows if row.get("kubevirt_resource")]:
        names = dict.fromkeys((row["kubevirt_resource"], row["kubevirt_variable"]) for row in vgpus)
        yield [("KUBEVIRT RESOURCE", "VARIABLE"), *names]
        if all(row["status"] == "ok" for row in vgpus):
            yield (
                "These vGPUs are whole on this host. If Kubernetes does not offer the resource,\n"
                "look at the device plugin's registration with the kubelet. Its line that it\n"
                '"could not find NVIDIA device" is only a pci.ids look-up, which fails for every vGPU.'
            )


_COLUMNS: Columns = {
    "VGPU": "name",
    "TYPE": "type_id",
    "TYPE NAME": "type_name",
    "PARENT": "parent",
    "GROUP": "group",
    "FREE": _free,
}

REPORTS = Reports(
    tables=(
        Table(("mdev", "vgpu"), _COLUMNS, lambda row: row["type_name"], _kubevirt),
        Table((PASSTHROUGH,), {"VFIO": "name", "GROUP": "group"}),
    ),
    read_shown=lambda host: numbered_nodes(host, f"{NODES}/"),
    describe=_describe,
    fields={
        **dict.fromkeys(("parent", "type_id", "type_name"), TEXT),
        **dict.fromkeys(("kubevirt_resource", "kubevirt_variable"), nullable(TEXT)),
        **dict.fromkeys(("group", "free"), nullable(COUNT)),
    },
    plain_uuids=lambda host: host.entries(MDEVS),
)
