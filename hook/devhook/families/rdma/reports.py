"""Adapters in `list`, `doctor`, `check`, `metrics`, `agent` and `snapshot`."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from devhook.families.rdma import NODES, RDMA, RDMA_SET_UP, vitals
from devhook.families.rdma.adapter import (
    CLASS,
    VERBS,
    adapter_of,
    host_of,
)
from devhook.families.rdma.choice import needs
from devhook.families.rdma.scan import NVLINK_MARK
from devhook.families.rdma.sysfs import parent_of
from devhook.families.reports import Columns, Meter, Reports, Sample, Shown, Table, numbered_nodes
from devhook.formats.schema import COUNT, FLAG, TEXT, array, nullable, whole
from devhook.host import Host, pci
from devhook.host.nodes import read_node
from devhook.model import Json
from devhook.model.checks import Finding
from devhook.model.device import Device
from devhook.model.grant import Observation, Peers
from devhook.model.network import Link


def _describe(host: Host, device: Device, link: object) -> Json:
    if not isinstance(link, Link):
        return {}
    adapter, firmware = adapter_of(device), ""
    with suppress(OSError):
        firmware = host.read(f"{adapter.entries[0]}/fw_ver")
    ports = [
        {"port": int(p.number), "state": p.state, "link_layer": p.link_layer, "gbps": p.gbps or None}
        for p in link.ports
    ]
    return {
        "mellanox_index": adapter.mellanox_index,
        "driver": adapter.driver,
        "netdevs": list(adapter.netdevs),
        "ports": ports,
        "firmware": firmware or None,
        "manages_nvlink": device.by_name_only,
    }


def _states(row: Json) -> str:
    states = " ".join(port["state"].lower() for port in row.get("ports", ()))
    return f"{states} (NVLink)" if row.get("manages_nvlink") else states


def _rates(row: Json) -> str:
    return " ".join(f"{port['gbps']:g}" if port["gbps"] else "-" for port in row.get("ports", ()))


def _examine(host: Host, seen: Observation, peers: Peers) -> Iterator[Finding]:
    scan, terms = seen.scan, seen.terms
    shared = [(RDMA.every_device, node) for node in scan.shared if seen.held]
    for subject, node in (*needs(seen.held, scan, terms).nodes, *shared):
        if not (node.fault or node.optional or node.mode & 0o066):
            text = f"{node.path} has mode {node.mode:04o}, so only its owner's containers can start"
            yield RDMA_SET_UP.finding(subject, text, "install rdma-core's udev rules")
    infiniband = any(port.link_layer == "InfiniBand" for _, link in seen.links for port in link.ports)
    if infiniband and not host_of(scan).mad_entries and terms.settings["umad"] != "never":
        text = "the module is not loaded, so there are no umad nodes"
        yield RDMA_SET_UP.finding("ib_umad", text, "modprobe ib_umad")
    idle = {adapter_of(each).driver for each in scan.idle} - {
        adapter_of(each).driver for each in scan.devices
    }
    for module in sorted(f"{driver[:4]}_ib" for driver in idle if driver.startswith("mlx")):
        if not host.stat(f"/sys/module/{module}"):
            yield RDMA_SET_UP.finding(
                module, "the module is not loaded, so RDMA is off", f"modprobe {module}"
            )
    if file := str(terms.settings["topology_file"]):
        from devhook.host.topology import read_topology

        read_topology(host, file)


def _read_shown(host: Host) -> Iterator[Shown]:
    places = dict.fromkeys(host.entries(CLASS), CLASS)
    listed, entries = set(places), [f"{VERBS}/{entry}" for entry in host.entries(VERBS)]
    # Tools such as lshca go by way of each PCI function, and so see past a cover on the class.
    for function in (f"{pci.DEVICES}/{bdf}" for bdf in host.entries(pci.DEVICES)):
        for name in host.entries(f"{function}/infiniband"):
            places.setdefault(name, function)
        entries += [f"{function}/infiniband_verbs/{e}" for e in host.entries(f"{function}/infiniband_verbs")]
    verbs = {
        host.read(f"{entry}/ibdev"): read_node(
            host, f"{NODES}/{os.path.basename(entry)}", host.read(f"{entry}/dev")
        )
        for entry in entries
    }
    for name, place in places.items():
        parent = parent_of(host.follow(f"{CLASS}/{name}"))
        if name not in verbs and pci.owner(parent)[0] and host.entries(f"{parent}/infiniband_verbs"):
            continue  # An SMI device, which is a part of the adapter beside it.
        yield Shown(name, verbs.get(name), place)
    accounted = {node.path for name, node in verbs.items() if name in listed}
    for shown in numbered_nodes(host, f"{NODES}/uverbs"):
        if shown.name not in accounted:
            yield shown._replace(missing_from=CLASS)


def _samples(seen: Observation, meter: Meter) -> Iterator[Sample]:
    for device, link in seen._replace(held=seen.scan.devices).links:
        for port in link.ports:
            yield (
                "rdma_port_active",
                {"device": device.name, "bdf": device.bdf, "port": port.number},
                port.active,
            )


def _scrub(host: Host, path: str, text: str) -> str:
    name = path.rpartition("/")[2]
    if name == "vpd":
        return NVLINK_MARK if NVLINK_MARK in text else ""
    if name == "node_guid":
        return "0000:0000:0000:0001" if text.strip("0:") else text
    if path.rpartition("/")[0].endswith("/gids"):
        return _like_gid(text)
    if name == "node_desc" and text not in ("rxe", "Software iWARP stack"):
        return ""
    if text.lstrip("\ufeff").startswith("<"):
        return re.sub(r"""(?s)<!--.*?-->|\s(?!busid|numaid|version)\w+=("[^"]*"|'[^']*')""", "", text)
    return text


def _like_gid(gid: str) -> str:
    """Returns a GID of the same kind, with no address in it. A link-local one has the subnet's prefix."""
    if not gid[19:].strip("0:"):
        return gid
    head = gid[:19] if gid.startswith(("fe80", "0000:0000:0000:0000")) else "2001:0db8:0000:0000"
    return f"{head}:0000:{'ffff' if gid.startswith('0000:' * 5 + 'ffff') else '0000'}:0000:0001"


def _tuning(held: Sequence[Device]) -> dict[str, str]:
    """Without the leading =, mlx5_1 would stand for mlx5_10 too."""
    names = [device.name for device in held if not adapter_of(device).elsewhere]
    return {"NCCL_IB_HCA": f"={','.join(names)}"} if names else {}


_COLUMNS: Columns = {
    "MELLANOX": "mellanox_index",
    "RDMA": "index",
    "NAME": "name",
    "BDF": "bdf",
    "NETDEVS": "netdevs",
    "PORTS": _states,
    "GB/S": _rates,
    "FIRMWARE": "firmware",
}

REPORTS = Reports(
    tables=(Table(("rdma",), _COLUMNS, _states),),
    read_shown=_read_shown,
    describe=_describe,
    fields={
        "mellanox_index": nullable(COUNT),
        "driver": TEXT,
        "netdevs": array(TEXT),
        "ports": array(whole(port=COUNT, state=TEXT, link_layer=TEXT, gbps=nullable({"type": "number"}))),
        "firmware": nullable(TEXT),
        "manages_nvlink": FLAG,
    },
    examine=_examine,
    read_vitals=vitals.read_vitals,
    facts=vitals.facts,
    gauges={"rdma_port_active": "1 if the port is active."},
    samples=_samples,
    tuning=_tuning,
    scrub=_scrub,
)
