"""A step's shared container, for a family whose driver does not describe what a cgroup denies.

The hook runs in one task, and cannot tell its fellows' devices from other jobs'. Their cgroups can, and the
family's libraries pass over a node that is denied. So the container gets all of those nodes.
"""

import errno
from collections.abc import Iterator, Sequence

from devhook.errors import shorten
from devhook.families.catalog import doubts
from devhook.model.checks import BAD_REQUEST, STEP_ALLOCATION
from devhook.model.device import Device, Node
from devhook.model.grant import Choice, Edits, Scan, Terms
from devhook.plan.selection import on_offer

PER_NODE = "ask for GPUs with --gpus-per-node in place of --gpus-per-task"


def of_another_task(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Only a cgroup differs between tasks. A node that is closed to the user stays so."""
    return tuple(n._replace(denial=0, of_another_task=True) if n.denial == errno.EPERM else n for n in nodes)


def adjust(terms: Terms, scan: Scan, choice: Choice) -> Choice:
    fellows = tuple(d for d in scan.devices if d.unavailable and d.nodes and not terms.denies(d))
    if not terms.stance.gives:
        return choice._replace(of_other_tasks=fellows)
    candidates = list(_candidates(fellows, scan, terms))
    own = sum(not device.unavailable for device in scan.devices if device.nodes)
    has_more = bool(own and candidates) and terms.env.get("SLURM_GPUS_ON_NODE") != str(own)
    is_beyond = choice.unmatched or any(device in fellows for device in choice.named)
    if has_more and is_beyond and not doubts(scan.devices):
        choice = _as_all(choice, fellows, scan, terms)
    # In the host's own /dev, a node that the cgroup denies stays.
    obstacles = [
        obstacle
        for node, obstacle in candidates
        if has_more
        and obstacle
        and (node.fault or node.denial != errno.EPERM or not terms.spec.given.whole_dev)
    ]
    text = f"another of its tasks may lack its GPU: {shorten('; '.join(obstacles), 400)}"
    nodes = of_another_task([node for node, obstacle in candidates if not obstacle])
    warnings = (STEP_ALLOCATION.finding("the step", text, PER_NODE),) * bool(obstacles)
    extra = Edits(tuple(("the step's other tasks", node) for node in nodes), findings=warnings)
    return choice._replace(of_other_tasks=fellows, extra=extra)


def _candidates(fellows: Sequence[Device], scan: Scan, terms: Terms) -> Iterator[tuple[Node, str]]:
    """Yields each node that may be another task's, and what keeps it from being given."""
    for node in (device.nodes[0] for device in fellows):
        yield node, node.fault or ("" if node.denial == errno.EPERM else f"{node.path} is closed to the user")
    # Whose partition a denied node is cannot be read, and so neither whether policy denies it.
    may_be_denied = any(map(terms.denies, scan.devices))
    for node in (node for node in scan.spare or () if node.name not in terms.deny):
        if node.fault:
            yield node, node.fault
        elif node.denial == errno.EPERM:
            yield node, f"{node.path} may be part of a GPU that policy denies" if may_be_denied else ""


def _as_all(choice: Choice, fellows: Sequence[Device], scan: Scan, terms: Terms) -> Choice:
    """A value that goes beyond the hook's task is written for the step, and its indices count the step's."""
    text = "it names GPUs that the hook's own task does not have, so each task gets all of its own"
    findings = (finding for finding in choice.findings if finding.check != BAD_REQUEST)
    return choice._replace(
        named=tuple(device for device in choice.named if device not in fellows),
        implied=tuple(on_offer(scan.devices, choice.excluded, terms)),
        findings=(*findings, STEP_ALLOCATION.finding(str(terms.selections[0]), text, "write `all`")),
        unmatched=0,
    )
