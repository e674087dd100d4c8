"""VFIO devices in `list`, `check` and `snapshot`."""

from collections.abc import Iterator, Sequence

from devhook.families.reports import Reports, Table, numbered_nodes
from devhook.families.vfio import NODES, PASSTHROUGH
from devhook.families.vfio.scan import MDEVS, VgpuType
from devhook.formats.schema import COUNT, TEXT, nullable
from devhook.model import Json
from devhook.model.device import Device


def _describe(device: Device, kind: VgpuType | None) -> Json:
    group = {"group": int(device.facts.group) if device.facts.group.isdecimal() else None}
    if device.kind == PASSTHROUGH:
        return group
    kind = kind or VgpuType("", "", None, False)
    resource = variable = None
    # KubeVirt falls back to an mdev's type id. A full GPU's functions do not tell their type's name.
    if kind.is_nvidia and (name := kind.name or (kind.id if device.kind == "mdev" else "")):
        resource = "nvidia.com/" + "_".join(name.split())
        prefix = "MDEV_PCI_RESOURCE_" if device.kind == "mdev" else "PCI_RESOURCE_"
        variable = prefix + resource.upper().replace("/", "_").replace(".", "_")
    described = {"type_id": kind.id, "type_name": kind.name, "parent": device.facts.parent, "free": kind.free}
    return {**described, **group, "kubevirt_resource": resource, "kubevirt_variable": variable}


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


REPORTS = Reports(
    describe=_describe,
    fields={
        **dict.fromkeys(("parent", "type_id", "type_name"), TEXT),
        **dict.fromkeys(("kubevirt_resource", "kubevirt_variable"), nullable(TEXT)),
        **dict.fromkeys(("group", "free"), nullable(COUNT)),
    },
    tables=(
        Table(
            ("mdev", "vgpu"),
            {
                "VGPU": "name",
                "TYPE": "type_id",
                "TYPE NAME": "type_name",
                "PARENT": "parent",
                "GROUP": "group",
                "FREE": _free,
            },
        ),
        Table((PASSTHROUGH,), {"VFIO": "name", "GROUP": "group"}),
    ),
    in_tree=lambda row: [row.get("type_name", "")],
    postscript=_kubevirt,
    read_shown=lambda host: numbered_nodes(host, f"{NODES}/", f"{NODES}/vfio"),
    plain_uuids=lambda host: host.entries(MDEVS),
)
