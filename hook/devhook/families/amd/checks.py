"""Whether ROCm will find the GPUs that a container has."""

import errno
from collections.abc import Iterator

from devhook.errors import WARN, Finding, shorten
from devhook.families.amd import AMD, KFD
from devhook.families.amd.choice import missing_gpus
from devhook.families.amd.hiding import filters_beyond
from devhook.families.amd.step import left_out
from devhook.model.checks import APP_SELECTION, CONTAINER, GRANTED_BY_OTHERS, STRAY_NODE
from devhook.model.device import Node, Sight
from devhook.model.grant import Grant
from devhook.model.target import Target


def closed_nodes(grant: Grant) -> Iterator[Finding]:
    """Of those that another tool gave. devhook refuses or hides its own."""
    target = grant.terms.target
    nodes = (*grant.scan.shared, *(gpu.nodes[0] for gpu in grant.scan.devices if gpu.nodes))
    sighted = ((node, grant.sights[node.path]) for node in nodes if node.path in grant.sights)
    closed = [(node, sight) for node, sight in sighted if _is_closed(node, sight, target)]
    if closed and grant.held:
        (node, sight), more = closed[0], f", like {len(closed) - 1} more" if closed[1:] else ""
        owner = f"mode {sight.file_mode & 0o7777:04o}, owner {sight.uid}:{sight.gid}"
        text = f"{node.path} is closed to the container's user ({owner}){more}, so ROCm will find no GPU"
        remedy = f"--group-add {sight.gid}"
        if target.in_pod:
            remedy = f"add {sight.gid} to the pod's supplementalGroups"
        elif target.under_enroot or target.rootless:
            remedy = "have the admin add you to the group that owns it"
        yield STRAY_NODE.finding(AMD.every_device, text, remedy, cause=f"{node.name} is closed to its user")


def _is_closed(node: Node, sight: Sight, target: Target) -> bool:
    if node.mismatch(sight.file_mode, sight.file_device) or sight.denial == errno.EPERM:
        return False
    # A spec may give its copy of a node another owner and mode than the host's.
    return target.shuts_out(
        node._replace(file_mode=sight.file_mode, uid=sight.uid, gid=sight.gid, denial=sight.denial)
    )


def kfd_alone(grant: Grant) -> Iterator[Finding]:
    terms = grant.terms
    if terms.holding and not grant.held and any(gpu.nodes for gpu in grant.scan.devices):
        given = terms.target.given
        if not given.whole_dev and not terms.selections:
            text = f"it has {KFD} and no GPU's render node, so ROCm will find no GPU"
            yield GRANTED_BY_OTHERS.finding(CONTAINER, text, f"set {AMD.variables[0]}, or grant the node too")


def expected_gpus(grant: Grant) -> Iterator[Finding]:
    """Where another tool acts on `all`, a GPU that has gone is missed too."""
    if grant.terms.advisory and grant.held and any(selection.all for selection in grant.terms.selections):
        yield from missing_gpus(grant.scan, grant.terms, WARN)


def app_selection(grant: Grant) -> Iterator[Finding]:
    for variable, words in filters_beyond(grant).items():
        text = f"it names {shorten(', '.join(words))}, but ROCm counts from 0 among only the container's GPUs"
        if grant.terms.target.given.whole_dev:
            text += ", so the host's other GPUs were not hidden"
        yield APP_SELECTION.finding(variable, text, f"unset it, since {AMD.variables[0]} has chosen")


CHECKS = (closed_nodes, kfd_alone, expected_gpus, app_selection, left_out)
