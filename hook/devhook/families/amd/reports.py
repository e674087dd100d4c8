"""AMD GPUs in `list`, `doctor`, `check` and `snapshot`."""

import errno
import re
from collections.abc import Iterator
from contextlib import suppress

from devhook.errors import Finding
from devhook.families.amd import AMD, KFD, KFD_ENTRY, KIND, VARIABLE
from devhook.families.amd.choice import missing_gpus
from devhook.families.amd.gpus import is_for_compute, read_gpus
from devhook.families.amd.scan import Board
from devhook.families.amd.topology import TOPOLOGY, agent_of, properties, read_topology
from devhook.families.reports import Reports, Shown, Table, narrow_link
from devhook.formats.schema import TEXT, nullable
from devhook.host import Host, pci
from devhook.host.nodes import existing_node
from devhook.model import Json
from devhook.model.device import Device
from devhook.model.grant import Grant, Peers

_KEPT_PROPERTIES = ("drm_render_minor", "domain", "location_id", "gfx_target_version")


def _uuid(device: Device) -> str | None:
    return next((key for key in device.keys if key.startswith("0x")), None)


def _describe(device: Device, board: Board | None) -> Json:
    board = board or Board("", "", "", (0, 0))
    is_divided = board.compute_partition not in ("", "SPX")
    return {
        "uuid": _uuid(device),
        "model": board.model,
        "architecture": (device.facts and device.facts.architecture) or None,
        "compute_partition": board.compute_partition or None,
        "memory_partition": board.memory_partition or None,
        **({"parent": device.bdf} if is_divided else {}),
    }


def _mode(row: Json) -> str:
    return "/".join(filter(None, (row["compute_partition"], row["memory_partition"])))


def _expectations(grant: Grant, peers: Peers) -> Iterator[Finding]:
    yield from missing_gpus(grant.scan, grant.terms)


def _narrow_links(grant: Grant, peers: Peers) -> Iterator[Finding]:
    for device in {device.bdf: device for device in reversed(grant.held)}.values():
        if board := grant.details.get(device.name):
            yield from narrow_link(device, board.lanes)


def _read_shown(host: Host) -> Iterator[Shown]:
    kfd = existing_node(host, KFD)
    for gpu in read_gpus(host, read_topology(host)):
        if not gpu.nodes or (node := gpu.nodes[0]).absent:
            continue
        # Without kfd, a card that also draws is taken to be there for graphics or video.
        if not kfd.absent or is_for_compute(host, gpu.path):
            yield Shown(node.path, node, (kfd,), KFD_ENTRY if node.denial == errno.EACCES else "")


def _stand_in(card: str) -> int:
    """For a GPU's serial number: made from its address, so that its partitions still share one."""
    return int("a" + card.replace(":", "").rjust(15, "0"), 16)


def _scrub(host: Host, path: str, text: str) -> str:
    if path.startswith(f"{TOPOLOGY}/"):
        said = properties(text)
        kept = {name: said[name] for name in _KEPT_PROPERTIES if name in said}
        if said.get("unique_id"):
            kept["unique_id"] = _stand_in(agent_of(said).card)
        return "\n".join(f"{name} {value}" for name, value in kept.items())
    if path.endswith("/unique_id") and text:
        return f"{_stand_in(pci.card(pci.owner(path)[0])):x}"
    return text


def _scrub_policy(host: Host, text: str) -> str:
    cards: dict[str | None, str] = {}
    with suppress(OSError):  # The snapshot has the error.
        cards = {_uuid(gpu): pci.card(gpu.bdf) for gpu in read_gpus(host, read_topology(host))}

    def replaced(word: re.Match[str]) -> str:
        card = cards.get(AMD.spell(word[0]))
        return hex(_stand_in(card)) if card else word[0]

    return re.sub(r"[\w-]+", replaced, text)


REPORTS = Reports(
    describe=_describe,
    fields={
        **dict.fromkeys(("model", "parent"), TEXT),
        **dict.fromkeys(("uuid", "architecture", "compute_partition", "memory_partition"), nullable(TEXT)),
    },
    tables=(
        Table(
            (KIND,),
            {
                "AMD": "index",
                "NAME": "name",
                "BDF": "bdf",
                "ARCH": "architecture",
                "MODE": _mode,
                "UUID": "uuid",
            },
        ),
    ),
    in_tree=lambda row: [row["model"] or row["architecture"]],
    host_checks=(_expectations, _narrow_links),
    read_shown=_read_shown,
    snapshot_env=lambda host: {VARIABLE: "all"},
    scrub=_scrub,
    scrub_policy=_scrub_policy,
)
