"""A plan: plain data that can be printed, compared, and applied in several ways."""

from __future__ import annotations

from devhook.errors import Problem, Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from devhook.inventory.driver import DriverFile
    from devhook.inventory.model import Device, Node
    from devhook.request import Request


class Audit:
    """A device that something else may have granted. If its first node is there, all must be."""

    def __init__(self, device: Device, shared: list[Node], required: bool) -> None:
        self.device = device
        self.nodes = [node for node in (*device.nodes, *shared) if not node.optional]
        self.required = required
        # It was not given one by one, but came with a directory, where the cgroup says which are meant.
        self.incidental = False


class Plan:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.devices: list[Device] = []
        self.nodes: dict[str, Node] = {}
        # What each node is for, by path.
        self.subjects: dict[str, str] = {}
        self.files: list[DriverFile] = []
        # Directories to cover, each with the entries that stay.
        self.covers: dict[str, set[str]] = {}
        self.hidden: list[str] = []
        self.audits: list[Audit] = []
        self.warnings: list[str] = []
        # Worth a line in a printed plan, but not in the log at every start.
        self.notes: list[str] = []
        self.problems: list[Problem] = []
        self.unmatched: set[str] = set()
        # Missing nodes, which may yet appear or be made.
        self.absent: dict[str, Node] = {}

    def refusal(self, problems: list[Problem]) -> Refusal:
        subjects = {problem.subject for problem in problems}
        labels = {device.label for device in self.devices}
        if not subjects <= labels | self.unmatched:
            return Refusal(f"it would not get all that it needs for {self.request}", problems)
        kinds = {device.kind for device in self.devices}
        noun = "RDMA device" if kinds == {"rdma"} else "GPU" if kinds == {"gpu"} else "device"
        whole, wanted = len(labels - subjects), len(labels | self.unmatched)
        share = f"get {whole} of the {wanted} {noun}s" if wanted > 1 else f"not get the whole {noun}"
        return Refusal(f"it would {share} in {self.request}", problems)
