"""Every schema that `devhook schema` prints, those of the commands' JSON among them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from devhook.schemas import COUNT, FLAG, TEXT, array, mapping, nullable, published, record, whole
from devhook.schemas.oci import CONFIG, STATE
from devhook.schemas.policy import POLICY
from devhook.schemas.stored import GRANT, PROBLEM, REFUSAL, SNAPSHOT

if TYPE_CHECKING:
    from devhook.schemas import Json


def _one_of(*values: str) -> Json:
    return {"type": "string", "enum": list(values)}


_TEXTS, _PROBLEMS = array(TEXT), array(PROBLEM)
_MAYBE_TEXT, _MAYBE_COUNT = nullable(TEXT), nullable(COUNT)
_NODES = array(whole(path=TEXT, major=COUNT, minor=COUNT))
_NAMED = {"kind": _one_of("rdma", "gpu", "mig", "mdev", "vgpu", "vfio"), "name": TEXT, "bdf": _MAYBE_TEXT}
_EVERY_DEVICE = {
    **_NAMED,
    "index": _MAYBE_COUNT,
    "status": _one_of("ok", "broken", "unavailable", "denied"),
    "numa": _MAYBE_COUNT,
    "pci_path": _TEXTS,
    "nodes": _NODES,
    "faults": _PROBLEMS,
}
_SOME_DEVICES = {
    "netdevs": _TEXTS,
    "ports": array(whole(port=COUNT, state=TEXT, link_layer=TEXT)),
    **dict.fromkeys(("driver", "model", "parent", "type_id", "type_name"), TEXT),
    **dict.fromkeys(("uuid", "kubevirt_resource", "kubevirt_variable"), _MAYBE_TEXT),
    **dict.fromkeys(("mellanox_index", "group", "free"), _MAYBE_COUNT),
}
_CONTAINER = whole(
    id=TEXT,
    uid=COUNT,
    pid=COUNT,
    cgroup=TEXT,
    **dict.fromkeys(("namespace", "pod", "container", "slurm_job"), _MAYBE_TEXT),
    devices=array(whole(**_NAMED, shared=FLAG)),
)
_FINDING = whole(level=_one_of("ok", "warning", "error"), subject=TEXT, finding=TEXT, remedy=TEXT)

_OUTPUT = {
    "list": whole(devices=array(record(_EVERY_DEVICE | _SOME_DEVICES, *_EVERY_DEVICE))),
    "plan": whole(
        devices=array(whole(**_NAMED, index=_MAYBE_COUNT)),
        nodes=_NODES,
        files=array(whole(source=TEXT, names=_TEXTS)),
        **dict.fromkeys(("hidden", "covers", "verified", "warnings"), _TEXTS),
        problems=_PROBLEMS,
    ),
    "check": whole(usable=_TEXTS, problems=_PROBLEMS),
    "doctor": whole(healthy=FLAG, findings=array(_FINDING)),
    "why": whole(refusals=array(whole(**REFUSAL["properties"], uid=COUNT))),
    "ps": whole(containers=array(_CONTAINER)),
    "metrics": whole(metrics=array(whole(name=TEXT, labels=mapping(TEXT), value={"type": "number"}))),
    "cdi": whole(specs=mapping(_TEXTS), problems=_PROBLEMS),
    "install": whole(
        dry_run=FLAG, changes=array(whole(action=_one_of("write", "remove"), path=TEXT)), notes=_TEXTS
    ),
}

SCHEMAS = {"state": STATE, "config": CONFIG, "policy": POLICY, "snapshot": SNAPSHOT, "grant": GRANT}
SCHEMAS |= {name: published(f"devhook {name} --json", schema) for name, schema in _OUTPUT.items()}
