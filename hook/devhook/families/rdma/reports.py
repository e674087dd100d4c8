"""Adapters in `list`, `doctor`, `check`, `metrics`, `agent` and `snapshot`."""

import os
import re
from collections.abc import Iterator

from devhook.errors import Finding
from devhook.families.rdma import NODES, RDMA, RDMA_SET_UP, RDMA_VARIABLE
from devhook.families.rdma.adapter import (
    CLASS,
    SELF_ADDRESSING_DRIVERS,
    VERBS,
    Adapter,
    adapter_of,
)
from devhook.families.rdma.checks import too_few_ports
from devhook.families.rdma.choice import missing_adapters, needs
from devhook.families.rdma.links import Link
from devhook.families.rdma.scan import NVLINK_MARK, connection_manager
from devhook.families.rdma.sysfs import parent_of
from devhook.families.reports import Meter, Reports, Sample, Shown, Table, narrow_link, numbered_nodes
from devhook.formats.schema import COUNT, FLAG, TEXT, array, nullable, whole
from devhook.host import Host, pci
from devhook.host.nodes import read_node
from devhook.host.topology import read_topology
from devhook.model import Json
from devhook.model.device import Device
from devhook.model.grant import Grant, Peers, Terms


def _describe(device: Device, link: Link | None) -> Json:
    if link is None:
        return {}
    adapter: Adapter = device.facts
    ports = [
        {"port": int(p.number), "state": p.state, "link_layer": p.link_layer, "gbps": p.gbps or None}
        for p in link.ports
    ]
    return {
        "mellanox_index": adapter.mellanox_index,
        "driver": adapter.driver,
        "netdevs": list(adapter.netdevs),
        "ports": ports,
        "firmware": link.firmware or None,
        "manages_nvlink": adapter.manages_nvlink,
    }


def _states(row: Json) -> str:
    states = " ".join(port["state"].lower() for port in row.get("ports", ()))
    return f"{states} (NVLink)" if row.get("manages_nvlink") else states


def _rates(row: Json) -> str:
    return " ".join(f"{port['gbps']:g}" if port["gbps"] else "-" for port in row.get("ports", ()))


def _expectations(grant: Grant, peers: Peers) -> Iterator[Finding]:
    for variable in RDMA.variables:
        yield from missing_adapters(grant.scan, grant.terms, variable)
    yield from too_few_ports(grant.scan, grant.terms)


def _set_up(grant: Grant, peers: Peers) -> Iterator[Finding]:
    scan, terms = grant.scan, grant.terms
    needed = [pair for device in grant.held for pair in needs(device, scan, terms).nodes]
    for subject, node in (*needed, *((RDMA.every_device, node) for node in scan.shared if grant.details)):
        if not (node.fault or node.optional or node.mode & 0o066):
            text = f"{node.path} has mode {node.mode:04o}, so only its owner's containers can start"
            yield RDMA_SET_UP.finding(subject, text, "install rdma-core's udev rules")
    infiniband = any(
        port.link_layer == "InfiniBand" for link in grant.details.values() for port in link.ports
    )
    if infiniband and not scan.facts.mad_entries and terms.settings["umad"] != "never":
        yield RDMA_SET_UP.finding(
            "ib_umad", "the module is not loaded, so there are no umad nodes", "modprobe ib_umad"
        )
    for module in scan.facts.unloaded_modules:
        yield RDMA_SET_UP.finding(module, "the module is not loaded, so RDMA is off", f"modprobe {module}")


def _narrow_links(grant: Grant, peers: Peers) -> Iterator[Finding]:
    for device in grant.held:
        if (link := grant.details.get(device.name)) and not adapter_of(device).manages_nvlink:
            yield from narrow_link(device, link.lanes)


def _check_settings(host: Host, terms: Terms) -> None:
    if terms.settings["topology_file"]:
        read_topology(host, terms.settings["topology_file"])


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
    manager = connection_manager(host)
    for name, place in places.items():
        parent = parent_of(host.follow(f"{CLASS}/{name}"))
        if name not in verbs and pci.owner(parent)[0] and host.entries(f"{parent}/infiniband_verbs"):
            continue  # An SMI device, which is a part of the adapter beside it.
        self_addressing = bool(parent) and host.link_name(f"{parent}/driver") in SELF_ADDRESSING_DRIVERS
        yield Shown(name, verbs.get(name), () if self_addressing else (manager,), place)
    accounted = {node.path for name, node in verbs.items() if name in listed}
    for shown in numbered_nodes(host, f"{NODES}/uverbs"):
        if shown.name not in accounted:
            yield shown._replace(missing_from=CLASS)


def _samples(grant: Grant, meter: Meter) -> Iterator[Sample]:
    for device in grant.scan.devices:
        for port in grant.details.get(device.name, Link()).ports:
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
    if name == "node_desc" and text not in ("rxe", "Software iWARP stack"):
        return ""
    if text.lstrip("\ufeff").startswith("<"):
        return re.sub(r"""(?s)<!--.*?-->|\s(?!busid|numaid|version)\w+=("[^"]*"|'[^']*')""", "", text)
    return text


def _tuning(grant: Grant) -> dict[str, str]:
    """Without the leading =, mlx5_1 would stand for mlx5_10 too."""
    names = [device.name for device in grant.held if not adapter_of(device).elsewhere]
    return {"NCCL_IB_HCA": f"={','.join(names)}"} if names else {}


def _has_expected_rate(link: Link | None, terms: Terms) -> bool:
    return link is not None and any(port.gbps >= terms.expect["link_gbps"] for port in link.ports)


REPORTS = Reports(
    has_expected_rate=_has_expected_rate,
    describe=_describe,
    fields={
        "mellanox_index": nullable(COUNT),
        "driver": TEXT,
        "netdevs": array(TEXT),
        "ports": array(whole(port=COUNT, state=TEXT, link_layer=TEXT, gbps=nullable({"type": "number"}))),
        "firmware": nullable(TEXT),
        "manages_nvlink": FLAG,
    },
    tables=(
        Table(
            ("rdma",),
            {
                "MELLANOX": "mellanox_index",
                "RDMA": "index",
                "NAME": "name",
                "BDF": "bdf",
                "NETDEVS": "netdevs",
                "PORTS": _states,
                "GB/S": _rates,
                "FIRMWARE": "firmware",
            },
        ),
    ),
    in_tree=lambda row: [_states(row)],
    host_checks=(_expectations, _set_up, _narrow_links),
    check_settings=_check_settings,
    read_shown=_read_shown,
    gauges={"rdma_port_active": "1 if the port is active."},
    samples=_samples,
    tuning=_tuning,
    snapshot_env=lambda host: {RDMA_VARIABLE: "auto"},
    scrub=_scrub,
)
