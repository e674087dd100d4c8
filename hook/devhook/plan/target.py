"""What a route tells the flow of a container."""

from typing import Any, NamedTuple

from devhook.families.interface import Family
from devhook.host import Host
from devhook.model.caller import Caller
from devhook.model.grant import Choice, Scan, Terms
from devhook.model.spec import Spec


class Scheduler:
    """What a batch system adds to a plan. This one stands for none, and adds nothing."""

    def share(self, host: Host, family: Family, terms: Terms, scan: Scan) -> Scan:
        """Returns the scan as the container's tasks see the host between them. It may read the host."""
        return scan

    def adjust(self, family: Family, terms: Terms, scan: Scan, choice: Choice) -> Choice:
        """Returns the choice as it must be for all of the container's tasks."""
        return choice


class Target(NamedTuple):
    """By default, an ordinary container that runs as whoever is asking."""

    spec: Spec = Spec()
    caller: Caller = Caller()
    scheduler: Scheduler = Scheduler()

    def told(self, **changes: Any) -> "Target":
        """Returns the target with these fields of its caller changed."""
        return self._replace(caller=self.caller._replace(**changes))
