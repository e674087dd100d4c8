"""The health of the host's devices, as a condition of its node and as its taint."""

import os
import threading
import time

from devhook.agent.cluster import Cluster, Condition
from devhook.agent.log import log
from devhook.agent.taint import Taint
from devhook.errors import BadInput, Problem, explain
from devhook.families import FAMILIES
from devhook.health import memory
from devhook.host import Host
from devhook.inventory import Inventory
from devhook.linux.child import run_in_child
from devhook.monitor.fitness import examine
from devhook.policy import POLICY_PATH, load_policy
from devhook.records import stores
from devhook.records.messages import REFUSALS
from devhook.survey import Survey

DIRECTORIES = [
    os.path.dirname(POLICY_PATH),
    memory.DIRECTORY,
    # A Job whose pod was refused is about to try again.
    f"{stores.ROOT_STORE}/{REFUSALS}",
    *(each.node_directory for each in FAMILIES if each.node_directory),
]
_TIME_LIMIT = 60
_HEARTBEAT, _ASK_FOR_A_PLACE = 300, 60


class NodeCondition:
    def __init__(self, cluster: Cluster, taint: Taint | None) -> None:
        self._cluster, self.taint = cluster, taint
        # None while there is no telling.
        self.is_faulty: bool | None = None
        self._published: tuple[Condition | None, float] = None, 0
        self._publishing, self._stopped = threading.Lock(), False

    def refresh(self) -> None:
        try:
            # In a child, since a driver's call can hang for good.
            condition = Condition(*run_in_child(lambda: tuple(judge()), _TIME_LIMIT))
        except OSError as error:
            condition = Condition("Unknown", "CheckFailed", explain(error))
        self.is_faulty = {"True": True, "False": False}.get(condition.status)
        with self._publishing:
            last, when = self._published
            awaits_place = self.taint and self.taint.is_withheld
            pause = _ASK_FOR_A_PLACE if awaits_place else _HEARTBEAT
            if self._stopped or (condition == last and time.monotonic() < when + pause):
                return
            self._published = None, 0
            self._cluster.set_condition(condition)
            if self.taint:
                self.taint.follow(self.is_faulty)
            self._published = condition, time.monotonic()
        if condition != last:
            log.info("node condition", **condition._asdict())

    def stop(self) -> None:
        with self._publishing:
            self._stopped = True

    def withdraw(self, for_good: bool) -> None:
        """No one now vouches for a healthy node. A broken one stays so until an agent finds it mended."""
        if for_good and self.taint:
            self.taint.follow(False)
        if for_good or self.is_faulty is False:
            self._cluster.remove_condition()


def judge() -> Condition:
    """People cordon nodes on this, so it is true only of what would drain a Slurm node."""
    try:
        policy = load_policy()
    except BadInput as error:
        return Condition("Unknown", "PolicyError", str(error))
    faults, doubts, _ = examine(Survey(Inventory(Host()), policy, makes_nodes=True), with_expect=True)
    if faults:
        return Condition("True", "DeviceBroken", _listed(faults))
    if doubts:
        return Condition("Unknown", "DeviceUnreadable", _listed(doubts))
    return Condition("False", "DevicesWhole", "devhook finds no fault in a device")


def _listed(findings: list[Problem]) -> str:
    return findings[0].sentence() + (f" (and {len(findings) - 1} more)" if len(findings) > 1 else "")
