"""Slingshot NICs in `list`, `doctor`, `check`, `metrics` and `snapshot`."""

from collections.abc import Iterator

from devhook.errors import Finding
from devhook.families.cxi import KIND, NODE_STEM, VARIABLE
from devhook.families.cxi.checks import too_few_links
from devhook.families.cxi.choice import missing_nics
from devhook.families.cxi.links import Link
from devhook.families.cxi.scan import USER_CLASS
from devhook.families.reports import Meter, Reports, Sample, Shown, Table, narrow_link, numbered_nodes
from devhook.formats.schema import FLAG, TEXT, array, nullable
from devhook.host import Host
from devhook.host.nodes import read_node
from devhook.model import Json
from devhook.model.device import Device
from devhook.model.grant import Grant, Peers


def _describe(device: Device, link: Link | None) -> Json:
    link = link or Link()
    netdevs = list(device.facts.netdevs) if device.facts else []
    return {"netdevs": netdevs, "link_up": link.is_up, "gbps": link.gbps or None}


def _state(row: Json) -> str:
    return {True: "up", False: "down"}.get(row["link_up"], "")


def _expectations(grant: Grant, peers: Peers) -> Iterator[Finding]:
    yield from missing_nics(grant.scan, grant.terms)
    yield from too_few_links(grant.scan, grant.terms)


def _narrow_links(grant: Grant, peers: Peers) -> Iterator[Finding]:
    for nic in grant.held:
        yield from narrow_link(nic, grant.details.get(nic.name, Link()).lanes)


def _read_shown(host: Host) -> Iterator[Shown]:
    """libcxi takes each entry of the class whose node opens, and passes over the others."""
    for shown in numbered_nodes(host, NODE_STEM):
        numbers = host.read(f"{USER_CLASS}/{shown.name.removeprefix('/dev/')}/dev")
        if numbers:
            yield shown._replace(node=read_node(host, shown.name, numbers))
        else:
            yield shown._replace(missing_from=USER_CLASS)


def _samples(grant: Grant, meter: Meter) -> Iterator[Sample]:
    for nic in grant.scan.devices:
        if (is_up := grant.details.get(nic.name, Link()).is_up) is not None:
            yield "cxi_link_up", {"device": nic.name, "bdf": nic.bdf}, is_up


REPORTS = Reports(
    has_expected_rate=lambda link, terms: link is not None and link.gbps >= terms.expect["cxi_gbps"],
    describe=_describe,
    fields={"netdevs": array(TEXT), "link_up": nullable(FLAG), "gbps": nullable({"type": "number"})},
    tables=(
        Table(
            (KIND,),
            {
                "CXI": "index",
                "NAME": "name",
                "BDF": "bdf",
                "NETDEVS": "netdevs",
                "LINK": _state,
                "GB/S": lambda row: row["gbps"] and f"{row['gbps']:g}",
            },
        ),
    ),
    in_tree=lambda row: [_state(row)],
    host_checks=(_expectations, _narrow_links),
    read_shown=_read_shown,
    gauges={"cxi_link_up": "1 if the Slingshot NIC's link is up."},
    samples=_samples,
    snapshot_env=lambda host: {VARIABLE: "auto"},
)
