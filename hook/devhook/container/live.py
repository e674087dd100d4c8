"""A container that is about to start: the flow's edits go into it, and it is then looked at from inside."""

from collections.abc import Iterator

from devhook.checks.inside import Views, opens_for_root, others_nodes
from devhook.container.access import Access
from devhook.container.base import Container
from devhook.container.inspection import look_at
from devhook.container.mounts import apply_mounts
from devhook.errors import IMAGE, explain
from devhook.families import FAMILIES
from devhook.host import Host
from devhook.host.nodes import existing_nodes
from devhook.linux.image import Image
from devhook.model.checks import CONTAINER, DRIVER_FILES, SET_UP, SET_UP_ADVICE, Finding
from devhook.model.grant import Edits
from devhook.model.spec import Given, Spec
from devhook.plan.result import Plan

_OTHER_ROUTES = "start it through devhook-runtime or CDI, which put the rules in the spec"


class LiveContainer(Container):
    is_starting = has_job = True

    def __init__(self, access: Access, spec: Spec) -> None:
        super().__init__(waits=True)
        self.access, self.spec = access, spec

    def open_image(self) -> Image:
        return Image(self.access.open_root(), self.access.env, self.access.cwd)

    def apply(self, plan: Plan) -> Iterator[Finding]:
        if plan.caller.by_cdi:
            return
        edits = plan.edits if self.access.can_bind else Edits(covers=plan.edits.covers)
        try:
            lacks = apply_mounts(edits, self.access)
        except OSError as error:
            lacks = []
            text = f"cannot add its nodes and mounts: {explain(error)}"
            yield SET_UP.finding(CONTAINER, text, "check the volumes and image at that path")
        for lack in lacks:
            yield DRIVER_FILES.blaming(IMAGE).finding(
                "the image", lack, "correct the image or the volume at that path"
            )
        try:
            yield from self._add_rules(plan)
        except OSError as error:
            yield SET_UP.finding(CONTAINER, f"cannot add its device rules: {explain(error)}", _OTHER_ROUTES)

    def _add_rules(self, plan: Plan) -> Iterator[Finding]:
        given = self.spec.given
        if not (nodes := [node for node in plan.nodes.values() if not given.permits(node)]):
            return
        from devhook.container.rules import allow_nodes

        # Their hooks can serve a container that sets no variable, so the plan may not have these families.
        served = (
            family for family in FAMILIES if not plan.caller.earlier_hooks.isdisjoint(family.tool.hooks)
        )
        existing = (node for family in served for node in existing_nodes(Host(), family.node_prefixes))
        found = [node for node in existing if not given.permits(node)]
        views = look_at(self.access, found, as_user=False)
        if reason := allow_nodes(nodes, self.access, [n for n in found if opens_for_root(n, views[n.path])]):
            text = f"its devices would be lost at the next systemctl daemon-reload: {reason}"
            if plan.policy.require_lasting:
                remedy = f"{_OTHER_ROUTES}, or set require_lasting = false"
                yield SET_UP.finding(CONTAINER, text, remedy, "its grant would not last")
            else:
                yield SET_UP_ADVICE.finding(CONTAINER, text, _OTHER_ROUTES)

    def look_at(self, plan: Plan) -> Views:
        others = [node for grant in plan.grants for node in others_nodes(grant)]
        # A mode that shuts the user out hides the cgroup's answer, so root is asked first.
        views = look_at(self.access, others, as_user=False)
        opening = [node for node in others if views[node.path].file_mode and not views[node.path].denial]
        views |= look_at(self.access, [*opening, *plan.nodes.values()], as_user=True)
        pending = Given(self.spec.given.pending)
        # Those are yet to be bound, and will then be as the host has them.
        return views | {
            n.path: n.view() for n in others if not views[n.path].file_mode and pending.presents(n)
        }
