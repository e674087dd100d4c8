"""What to hide in a /dev/dri that has more than devhook put there.

ROCm passes over a render node that is missing or that the cgroup denies. One that the user may not open
makes it give up on every GPU. sysfs needs no cover.
"""

import errno

from devhook.families.amd import NODES
from devhook.families.amd.scan import GpuHost
from devhook.families.covers import is_shared, keeping
from devhook.model.device import Node
from devhook.model.grant import Covers, Grant


def covers(grant: Grant) -> tuple[Covers, tuple[str, ...]]:
    facts: GpuHost = grant.scan.facts
    nodes = (*(node for gpu in grant.scan.devices for node in gpu.nodes), *facts.spare)
    hidden = {node.path for node in nodes if node.path in facts.directory and _is_to_hide(node, grant)}
    if not hidden:
        return {}, ()
    # Other vendors' nodes stay, and so do udev's links to what stays.
    staying = (
        path
        for path, entry in facts.directory.items()
        if path not in hidden and not (isinstance(entry, str) and entry in hidden)
    )
    return keeping(NODES, {*staying, *grant.nodes, *(grant.terms.target.given.paths - hidden)}), ()


def _is_to_hide(node: Node, grant: Grant) -> bool:
    terms, target = grant.terms, grant.terms.target
    if node.path in grant.nodes or not (is_shared(NODES, terms) or target.given.presents(node)):
        return False
    if node.name.startswith("renderD") and target.shuts_out(node):
        return True
    # One that the cgroup denies may be another task's, in the same container.
    is_harmless = node.denial == errno.EPERM or node.path in target.given.paths or target.given.holds(node)
    return bool(grant.choice.scope) and not is_harmless
