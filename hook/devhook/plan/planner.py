"""The steps that every device family shares: select devices, then grant or audit them."""

from __future__ import annotations

import errno

from devhook.errors import Problem, shorten
from devhook.plan.model import Audit, Plan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence

    from devhook.inventory import Inventory
    from devhook.inventory.model import Device, Node
    from devhook.plan.target import Target
    from devhook.policy import Policy
    from devhook.request import Key, Request, Selection

_MAX_LISTED = 32


class Catalog:
    """What one variable can select."""

    def __init__(
        self, devices: Sequence[Device], indices: dict[int, Device], idle: Callable[[], list[Device]]
    ):
        self.devices = list(devices)
        self.indices = indices
        self.members: list[Device] = []
        # Functions with no device of this family, found by a scan of the whole bus.
        self.idle = idle
        # Why a selector that matches nothing may still be right.
        self.doubt = next((device.doubt for device in devices if device.doubt), "")
        self.table: dict[Key, list[Device]] = {index: [device] for index, device in indices.items()}
        self.add(devices)

    def add(self, devices: Iterable[Device]) -> None:
        for device in devices:
            for key in device.keys:
                self.table.setdefault(key, []).append(device)

    def choices(self) -> str:
        numbers = {device: f"{index} = " for index, device in self.indices.items()}
        usable = [device for device in self.devices if not device.foreign]
        valid = [numbers.get(device, "") + device.label for device in usable[:_MAX_LISTED]]
        more = (
            [f"and {len(usable) - _MAX_LISTED} more in `devhook list`"] if len(usable) > _MAX_LISTED else []
        )
        return ", ".join(valid + more) if valid else "`devhook list`; this host offers none"


class Choice:
    def __init__(self) -> None:
        self.named: list[Device] = []
        self.implied: list[Device] = []
        self.excluded: set[Device] = set()

    @property
    def devices(self) -> list[Device]:
        return list(dict.fromkeys(self.implied + self.named))


class Planning:
    def __init__(self, request: Request, inventory: Inventory, policy: Policy, target: Target) -> None:
        self.request, self.inventory, self.policy, self.target = request, inventory, policy, target
        self.host = inventory.host
        self.plan = Plan(request)
        # The container's GPUs, whoever gives them.
        self.gpus: list[Device] = []
        self._taken: set[Device] = set()
        self._seen_nodes: set[str] = set()
        # A variable is a grant only where its author may have the device anyway.
        in_pod = target.namespace is not None and not target.by_cdi
        allowed = bool(target.namespace) and target.namespace in policy.allow_namespaces
        self.may_inject = not in_pod or target.privileged or allowed

    def refuse(self, subject: str, text: str, remedy: str) -> None:
        self.plan.problems.append(Problem(subject, text, remedy))

    def by_policy(self, setting: str, subject: str, text: str, remedy: str) -> None:
        if setting == "refuse":
            self.refuse(subject, text, remedy)
        elif setting == "warn":
            self.plan.warnings.append(f"{subject}: {text}; try: {remedy}")

    def is_available(self, device: Device) -> bool:
        return not device.foreign and not self.policy.denies(device)

    def held_gpus(self) -> list[Device]:
        """Those that the spec grants. The GPU Operator's nodes are not in the host's own /dev."""
        grants = self.target.grants
        firsts = ((gpu, gpu.nodes[0]) for gpu in self.inventory.gpus() if gpu.nodes)
        return [
            gpu for gpu, node in firsts if grants.holds(node) or (node.absent and node.path in grants.paths)
        ]

    def select(self, selection: Selection, catalog: Catalog, injecting: bool) -> Choice:
        choice = Choice()
        keys = [*selection.named, *selection.excluded]
        if not injecting:
            # A path or a CDI name is addressed to someone else.
            keys = [key for key in keys if not (str(key).startswith("/") or "=" in str(key))]
        idle = []
        if (selection.all and injecting) or any(key not in catalog.table for key in keys):
            idle = catalog.idle()
            catalog.add(device for device in idle if device.bdf not in catalog.table)
        unknown = [key for key in keys if key not in catalog.table]
        if unknown:
            self._report_unknown(selection, unknown, catalog, injecting)
        choice.excluded = {device for key in selection.excluded for device in catalog.table.get(key, ())}
        named = (device for key in selection.named for device in catalog.table.get(key, ()))
        choice.named = [device for device in dict.fromkeys(named) if device not in choice.excluded]
        if selection.all:
            candidates = (device for device in catalog.members + idle if device not in choice.excluded)
            choice.implied = list(filter(self.is_available, candidates))
        return choice

    def _report_unknown(
        self, selection: Selection, keys: list[Key], catalog: Catalog, injecting: bool
    ) -> None:
        listed = shorten(", ".join(repr(shorten(str(key), 60)) for key in keys), 400)
        if not injecting and (catalog.doubt or selection.all):
            self.plan.notes.append(f"{listed} is not verified: {catalog.doubt or 'it stands beside `all`'}")
            return
        subject = f"{selection.variable} entry {listed}"
        self.plan.unmatched.update([subject, *(f"{subject} {n}" for n in range(1, len(keys)))])
        cause = f"cannot be resolved: {catalog.doubt}" if catalog.doubt else "no such device"
        self.refuse(subject, cause, catalog.choices())

    def grant(self, device: Device, nodes: list[Node] | None = None) -> None:
        if device in self._taken:
            return
        self._taken.add(device)
        self.plan.devices.append(device)
        if device.foreign:
            self.plan.problems.append(device.foreign)
        elif self.policy.denies(device):
            self.refuse(
                device.label, "policy denies it", f"select another, or change deny in {self.policy.name}"
            )
        else:
            self.plan.problems += [fault for fault in device.faults if fault not in self.plan.problems]
            if device.doubt and self.policy.deny and not device.faults:
                self.refuse(device.label, f"policy may deny it: {device.doubt}", "start it again; dmesg")
            self.add_nodes(device.label, device.nodes if nodes is None else nodes)

    def add_nodes(self, subject: str, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.path not in self._seen_nodes:
                self._seen_nodes.add(node.path)
                self._add_node(subject, node)

    def _add_node(self, subject: str, node: Node) -> None:
        if node.fault:
            self.plan.problems.append(node.problem(subject))
            if not node.error and (node.absent or not node.listed):
                self.plan.absent[node.path] = node
            return
        if node.denial == errno.EPERM:
            text, remedy = (
                f"{node.path} is outside this job's cgroup",
                "add it to the device's File= in gres.conf",
            )
        elif self.target.shuts_out(node):
            user = self.target.user.name if self.target.user else "this user"
            text = f"{node.path} is closed to {user}: mode {node.mode:04o}, owner {node.uid}:{node.gid}"
            remedy = (
                f"chmod 0666 {node.path} (a udev rule makes it last), or run as its owner or in its group"
            )
        else:
            self.plan.nodes[node.path] = node
            self.plan.subjects[node.path] = subject
            return
        if node.optional:
            self.plan.notes.append(f"{subject}: {text}, so it is left out")
        else:
            self.refuse(subject, text, remedy)

    def audit(self, named: list[Device], others: Sequence[Device], shared: list[Node]) -> None:
        for device in named:
            if device in self._taken:
                continue
            self._taken.add(device)
            self.plan.devices.append(device)
            self.plan.problems += [device.foreign] if device.foreign else device.faults
            if device.nodes and not device.foreign:
                self.plan.audits.append(Audit(device, shared, required=True))
        grants = self.target.grants
        for device in others:
            if device not in self._taken and device.nodes and not device.nodes[0].optional:
                self._taken.add(device)
                audit, first = Audit(device, shared, required=False), device.nodes[0]
                # What holds every device holds the half-installed ones too, and may be their installer.
                if self.target.privileged or grants.whole_dev:
                    audit.nodes = [first]
                by_directory = grants.whole_dev or (grants.presents(first) and first.path not in grants.paths)
                # For MIG management, NVIDIA's hook mounts the directory that has every instance's caps.
                by_directory |= (
                    device.kind == "mig" and bool(self.target.toolkit) and not grants.presents(first)
                )
                audit.incidental = by_directory or bool(device.foreign)
                self.plan.audits.append(audit)

    def expect(self, family: str, setting: str = "refuse") -> None:
        if problem := shortfall(self.inventory, self.policy, family):
            self.by_policy(setting, problem.subject, problem.text, problem.remedy)

    def cover_nodes(self, directory: str, nodes: Iterable[Node], staying: Iterable[Node]) -> None:
        """Where a directory of nodes is the host's own, selection takes a cover."""
        grants = self.target.grants
        kept = {node.path for node in staying} | {node.path for node in nodes if grants.holds(node)}
        if directory in grants.paths or not grants.whole_dev:
            return
        self.plan.covers[directory] = set()
        for path in sorted(kept | self.plan.nodes.keys()):
            while path.startswith(f"{directory}/"):
                path, _, name = path.rpartition("/")
                self.plan.covers.setdefault(path, set()).add(name)


def shortfall(inventory: Inventory, policy: Policy, family: str) -> Problem | None:
    """Counts what the host has, whoever holds it."""
    expected = policy.expect[family]
    if not expected:
        return None
    if family == "nvidia":
        noun, found = "GPUs", sum(not gpu.faults or bool(gpu.doubt) for gpu in inventory.gpus())
    else:
        noun = "Mellanox adapters" if family == "mellanox" else "RDMA devices"
        found = sum(bool(a.verbs) and (a.mellanox or family == "rdma") for a in inventory.adapters())
    if found >= expected:
        return None
    remedy = f"compare `devhook list` with lspci, or change expect.{family} in {policy.name}"
    return Problem("this host", f"it has {found} of the {expected} expected {noun}", remedy)
