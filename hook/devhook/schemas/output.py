"""The JSON that the commands print."""

from devhook.errors import IMAGE, NODE, REQUEST
from devhook.families import FAMILIES
from devhook.formats.schema import COUNT, FLAG, TEXT, array, mapping, nullable, one_of, record, whole
from devhook.model import Json
from devhook.model.caller import DEVHOOK, EARLIER, LATER, NOBODY
from devhook.probe import FAILED, PASSED, UNTRIED
from devhook.records.schemas import MESSAGE
from devhook.survey import DENIED, FAULTY, OK, TAKEN

_TEXTS, _MAYBE_TEXT, _MAYBE_COUNT = array(TEXT), nullable(TEXT), nullable(COUNT)
_FINDINGS = array(
    whole(subject=TEXT, problem=TEXT, remedy=TEXT, check=TEXT, fault=one_of(NODE, IMAGE, REQUEST))
)
_NODES = array(whole(path=TEXT, major=COUNT, minor=COUNT))
_OUTCOME = one_of(PASSED, FAILED, UNTRIED)
_DIFFERENCE = whole(family=TEXT, device=TEXT, fact=TEXT, value=TEXT, usual=TEXT)
_MESSAGES = array(whole(**MESSAGE["properties"], uid=COUNT))


def output_schemas() -> dict[str, Json]:
    named = {
        "kind": one_of(*(kind for family in FAMILIES for kind in family.kinds)),
        "name": TEXT,
        "bdf": _MAYBE_TEXT,
    }
    every_device = {
        **named,
        "index": _MAYBE_COUNT,
        "status": one_of(OK, FAULTY, TAKEN, DENIED),
        "numa": _MAYBE_COUNT,
        "pci_path": _TEXTS,
        "nodes": _NODES,
        "faults": _FINDINGS,
        "warnings": _FINDINGS,
    }
    some_devices = {field: schema for family in FAMILIES for field, schema in family.reports().fields.items()}
    container = whole(
        id=TEXT,
        uid=COUNT,
        pid=COUNT,
        cgroup=TEXT,
        **dict.fromkeys(("name", "namespace", "pod", "container", "slurm_job"), _MAYBE_TEXT),
        devices=array(whole(**named, shared=FLAG)),
    )
    row = whole(
        level=one_of("ok", "warning", "error"),
        subject=TEXT,
        finding=TEXT,
        remedy=TEXT,
        check=_MAYBE_TEXT,
        fault=_MAYBE_TEXT,
    )
    tested = whole(subject=TEXT, outcome=_OUTCOME, passed=_TEXTS, step=_MAYBE_TEXT, error=TEXT, remedy=TEXT)
    return {
        "list": whole(devices=array(record(every_device | some_devices, *every_device))),
        "plan": whole(
            devices=array(whole(**named, index=_MAYBE_COUNT)),
            nodes=_NODES,
            files=array(whole(source=TEXT, names=_TEXTS)),
            **dict.fromkeys(("hidden", "covers", "verified", "warnings"), _TEXTS),
            problems=_FINDINGS,
            findings=array(whole(**_FINDINGS["items"]["properties"], level=one_of("note", "warn", "refuse"))),
            givers=array(whole(family=TEXT, giver=one_of(DEVHOOK, EARLIER, LATER, NOBODY), reason=TEXT)),
        ),
        "check": whole(usable=_TEXTS, problems=_FINDINGS, warnings=_FINDINGS),
        "test": whole(outcome=_OUTCOME, devices=array(tested)),
        "doctor": whole(healthy=FLAG, findings=array(row)),
        "why": whole(refusals=_MESSAGES, warnings=_MESSAGES),
        "ps": whole(containers=array(container)),
        "metrics": whole(metrics=array(whole(name=TEXT, labels=mapping(TEXT), value={"type": "number"}))),
        "cdi": whole(specs=mapping(_TEXTS), problems=_FINDINGS),
        "compare": whole(
            kinds=array(whole(hosts=_TEXTS, devices=mapping(COUNT), expect=mapping(COUNT))),
            odd=array(whole(hosts=_TEXTS, kind=COUNT, differences=array(_DIFFERENCE))),
            damaged=_TEXTS,
        ),
        "install": whole(
            dry_run=FLAG, changes=array(whole(action=one_of("write", "remove"), path=TEXT)), notes=_TEXTS
        ),
    }
