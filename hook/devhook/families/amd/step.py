"""A container that a Slurm step's tasks share, where each task's cgroup has only its own GPUs.

The hook runs in one task, and cannot tell its fellows' GPUs from other jobs'. Their cgroups can, and ROCm
passes over a node that its cgroup denies. So the container gets all of those nodes.
"""

import errno
from collections.abc import Iterator

from devhook.errors import Finding, shorten
from devhook.families.allocation import of_another_task
from devhook.families.amd.scan import is_shared_by_tasks
from devhook.families.defaults import Catalog
from devhook.model.checks import BAD_REQUEST, STEP_ALLOCATION
from devhook.model.device import Device, Node
from devhook.model.grant import INJECT, Choice, Grant, Scan, Terms

_REMEDY = "ask for GPUs with --gpus-per-node in place of --gpus-per-task"


def other_tasks_gpus(scan: Scan, terms: Terms) -> list[Device]:
    gpus = scan.devices if is_shared_by_tasks(terms) else ()
    return [gpu for gpu in gpus if gpu.foreign and gpu.nodes and not terms.denies(gpu)]


def _candidates(scan: Scan, terms: Terms) -> Iterator[tuple[Node, str]]:
    """Each render node that may be another task's, and what keeps it from being given."""
    if not is_shared_by_tasks(terms):
        return
    for gpu in other_tasks_gpus(scan, terms):
        node = gpu.nodes[0]
        yield node, node.fault or ("" if node.denial == errno.EPERM else f"{node.path} is closed to the user")
    # Whose partition a denied node is cannot be read, and so neither whether policy denies it.
    may_be_denied = any(map(terms.denies, scan.devices))
    for node in scan.facts.spare:
        if not node.name.startswith("renderD") or node.name in terms.deny:
            continue
        if node.fault:
            yield node, node.fault
        elif node.denial == errno.EPERM:
            yield node, f"{node.path} may be part of a GPU that policy denies" if may_be_denied else ""


def other_tasks_nodes(scan: Scan, terms: Terms) -> tuple[Node, ...]:
    return of_another_task([node for node, obstacle in _candidates(scan, terms) if not obstacle])


def _has_more(scan: Scan, terms: Terms) -> bool:
    """Whether the step may have GPUs that the hook's task has not."""
    own = sum(not gpu.foreign for gpu in scan.devices if gpu.nodes)
    is_all = terms.env.get("SLURM_GPUS_ON_NODE") == str(own)
    return bool(own) and not is_all and any(_candidates(scan, terms))


def for_entries_of_other_tasks(choice: Choice, catalog: Catalog, scan: Scan, terms: Terms) -> Choice:
    """A value that goes beyond the hook's task is written for the step, and its indices count the step's."""
    (selection,) = choice.selections
    fellows = other_tasks_gpus(scan, terms)
    is_beyond = choice.unmatched or any(gpu in fellows for gpu in choice.named)
    if not is_beyond or selection.flaw or catalog.doubt or not _has_more(scan, terms):
        return choice
    excluded = catalog.find(selection.excluded)
    text = "it names GPUs that the hook's own task does not have, so each task gets all of its own"
    findings = (finding for finding in choice.findings if finding.check != BAD_REQUEST.id)
    return choice._replace(
        named=tuple(gpu for gpu in choice.named if gpu not in fellows),
        implied=tuple(gpu for gpu in scan.devices if terms.offers(gpu) and gpu not in excluded),
        findings=(*findings, STEP_ALLOCATION.finding(str(selection), text, "write `all`")),
        unmatched=0,
    )


def left_out(grant: Grant) -> Iterator[Finding]:
    scan, terms = grant.scan, grant.terms
    if grant.choice.mode != INJECT or not grant.held or not _has_more(scan, terms):
        return
    # In the host's own /dev, a node that the cgroup denies stays.
    obstacles = [
        obstacle
        for node, obstacle in _candidates(scan, terms)
        if obstacle and (node.fault or node.denial != errno.EPERM or not terms.target.given.whole_dev)
    ]
    if obstacles:
        text = f"another of its tasks may lack its GPU: {shorten('; '.join(obstacles), 400)}"
        yield STEP_ALLOCATION.finding("the step", text, _REMEDY)
