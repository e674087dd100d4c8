"""The health of the host's devices, as a condition of its node and as its taint."""

import os
import threading
import time

from devhook.agent.cluster import Cluster, Condition
from devhook.agent.log import log
from devhook.agent.taint import Taint
from devhook.errors import BadInput, Problem, explain
from devhook.families import FAMILIES, family_named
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
_NO_DRIVER = "DriverNotLoaded"
_HEARTBEAT, _ASK_FOR_A_PLACE = 300, 60


class NodeCondition:
    def __init__(self, cluster: Cluster, taint: Taint) -> None:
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
        # A taint would keep the driver's own pod away, and no device plugin offers such a node's devices.
        is_in_doubt = condition.status == "Unknown" and condition.reason != _NO_DRIVER
        self.is_faulty = None if is_in_doubt else condition.status == "True"
        with self._publishing:
            last, when = self._published
            pause = _ASK_FOR_A_PLACE if self.taint.is_withheld else _HEARTBEAT
            if self._stopped or (condition == last and time.monotonic() < when + pause):
                return
            self._published = None, 0
            self._cluster.set_condition(condition)
            self.taint.follow(self.is_faulty)
            self._published = condition, time.monotonic()
        if condition != last:
            log.info("node condition", **condition._asdict())

    def stop(self) -> None:
        with self._publishing:
            self._stopped = True

    def withdraw(self, for_good: bool) -> None:
        """No one now vouches for a healthy node. A broken one stays so until an agent finds it mended."""
        if for_good or self.is_faulty is False:
            self._cluster.remove_condition()
        if for_good:
            self.taint.follow(False)


def judge() -> Condition:
    """People cordon nodes on this, so it is true only of what would drain a Slurm node."""
    try:
        policy = load_policy()
    except BadInput as error:
        return Condition("Unknown", "PolicyError", str(error))
    survey = Survey(Inventory(Host()), policy, makes_nodes=True)
    # An operator's pod may yet load it, as on every new node.
    unloaded = [s for s in survey.families if not s.scan.devices and any(d.faults for d in s.held)]
    survey.families = [seen for seen in survey.families if seen not in unloaded]
    faults, doubts, _ = examine(survey, with_expect=True)
    if faults:
        return Condition("True", "DeviceBroken", _listed(faults))
    if doubts:
        return Condition("Unknown", "DeviceUnreadable", _listed(doubts))
    if nouns := " or ".join(family_named(seen.grant.family).noun for seen in unloaded):
        return Condition("Unknown", _NO_DRIVER, f"no {nouns} has its driver")
    return Condition("False", "DevicesWhole", "devhook finds no fault in a device")


def _listed(findings: list[Problem]) -> str:
    return findings[0].sentence() + (f" (and {len(findings) - 1} more)" if len(findings) > 1 else "")
