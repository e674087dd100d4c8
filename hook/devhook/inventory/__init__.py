"""What the host has. A family is loaded and read only when something needs it."""

from collections.abc import Collection, Mapping

from devhook.errors import BadInput
from devhook.families import FAMILIES, family_named
from devhook.host import Host
from devhook.inventory.facts import Facts, every_device, read_facts, terms_for
from devhook.model.device import Device
from devhook.model.grant import NAMES, START
from devhook.model.target import Target
from devhook.policy import Policy
from devhook.request import Request


class Inventory:
    """It keeps nothing that it has read, so no plan can affect another."""

    def __init__(
        self, host: Host, driver_root: str = "/", rdma_view: Mapping[str, object] | None = None
    ) -> None:
        self.host = host
        self._overrides = {"view": rdma_view} | ({} if driver_root == "/" else {"driver_root": driver_root})

    def read(
        self,
        request: Request,
        policy: Policy,
        target: Target,
        purpose: str = START,
        only: Collection[str] = (),
    ) -> Facts:
        """`only` confines a purpose to some families. The others are then read only if those need them."""
        purposes = ((family, START if only and family.name not in only else purpose) for family in FAMILIES)
        terms = {f.name: terms_for(f, request, policy, target, own, self._overrides) for f, own in purposes}
        return read_facts(self.host, terms)

    def everything(self) -> list[Device]:
        """Every device, the broken and the taken included."""
        facts = self.read(Request({}), Policy({}), Target(), NAMES)
        for _, scan in facts.values():
            if scan.failure:
                raise BadInput(scan.failure.text)
        return [device for devices in every_device(facts).values() for device in devices]

    def devices(self, family_name: str) -> list[Device]:
        family = family_named(family_name)
        terms = terms_for(family, Request({}), Policy({}), Target(), NAMES, self._overrides)
        return list(family.steps().read(self.host, terms).devices)

    # These three, like the arguments above, are public names. Nothing in devhook uses them.

    def adapters(self) -> list[Device]:
        return self.devices("rdma")

    def gpus(self) -> list[Device]:
        return [device for device in self.devices("nvidia") if not device.part_of]

    def vfio(self) -> list[Device]:
        return self.devices("vfio")
