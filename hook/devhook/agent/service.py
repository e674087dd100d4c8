"""The agent's life: its tasks, and what it leaves behind."""

import math
import os
import shutil
import signal
import threading
import time
from contextlib import suppress
from typing import NamedTuple
from wsgiref.simple_server import WSGIServer

from devhook.agent import node_condition, pod_events
from devhook.agent.cluster import Cluster
from devhook.agent.host_copy import HostCopy
from devhook.agent.log import log
from devhook.agent.node_condition import NodeCondition
from devhook.agent.plugin import Plugin
from devhook.agent.policies import ChartPolicy
from devhook.agent.tasks import LOOK_AGAIN, keep_forks_from_imports, keep_up, persist, repeat, until_change
from devhook.health.memory import BASELINE
from devhook.install.changes import LEDGER
from devhook.linux.child import find_program
from devhook.linux.files import exists
from devhook.monitor.service import run_monitor, stop_writing
from devhook.policy import cluster_policy_files, hosts_policy_files
from devhook.records import stores
from devhook.records.agents import BANS_DIRECTORY, connected_runtimes

_RECONNECT = 0.2
# The kubelet waits 30 seconds for a pod to end, and removing the copy can take 15.
_LAST_CALLS = 12


class Agent(NamedTuple):
    plugin: Plugin
    cluster: Cluster
    condition: NodeCondition
    server: WSGIServer
    # These are the chart's.
    copy: HostCopy | None
    policy: ChartPolicy
    daemon_set: str | None


def run_agent(agent: Agent) -> None:
    """Returns once it is told to stop."""
    keep_forks_from_imports()
    keep_up("serve metrics", agent.server.serve_forever, 1)
    if agent.copy and not cluster_policy_files():
        persist("learn the node's pool", lambda: _follow_pool(agent), math.inf)
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    _start_tasks(agent)
    stopping.wait()
    _stop(agent)


def _start_tasks(agent: Agent) -> None:
    plugin, cluster, copy = agent.plugin, agent.cluster, agent.copy
    events = pod_events.PodEvents(cluster, plugin.containers)
    keep_up("serve the runtime", plugin.serve, _RECONNECT)
    keep_up("watch the devices", run_monitor, LOOK_AGAIN)
    repeat("check running containers", lambda: plugin.running.check_new(cluster), plugin.running.await_news)
    repeat("post Events", events.post_new, until_change(pod_events.DIRECTORIES))
    repeat("set the node's condition", agent.condition.refresh, until_change(node_condition.DIRECTORIES))
    repeat("report a ban on hooks", lambda: _report_ban(plugin, cluster), until_change([BANS_DIRECTORY]))
    if copy:
        repeat("look after the host's copy", copy.look_after)
        repeat("follow the node's pool", lambda: _follow_pool(agent))
        repeat("report the host's policy", lambda: _report_policy(cluster), every=3600)


def _stop(agent: Agent) -> None:
    agent.plugin.stop()
    agent.condition.stop()
    if connected_runtimes():
        return  # A newer agent has taken over.
    is_leaving, until = [False], time.monotonic() + _LAST_CALLS
    if daemon_set := agent.daemon_set:
        persist(
            "tell why it stops", lambda: is_leaving.append(agent.cluster.is_being_deleted(daemon_set)), until
        )
    persist("withdraw the node's condition", lambda: agent.condition.withdraw(is_leaving[-1]), until)
    # After any other stop, containers that were just created still get checked.
    if (copy := agent.copy) and is_leaving[-1]:
        persist("remove the host's copy", lambda: _leave_no_trace(copy), 0)


def _follow_pool(agent: Agent) -> None:
    assert agent.copy
    agent.copy.set_policy(agent.policy.for_node(agent.cluster.labels() if agent.policy.pools else {}))


def _report_ban(plugin: Plugin, cluster: Cluster) -> None:
    if ban := plugin.ban:
        cluster.tell_node("HookBanned", ban)


def _report_policy(cluster: Cluster) -> None:
    if files := hosts_policy_files():
        text = f"this host has its own policy, so the chart's is not used here: {', '.join(files)}"
        log.warning(text)
        cluster.tell_node("HostPolicy", text)


def _leave_no_trace(copy: HostCopy) -> None:
    # Where the host has a devhook of its own, the records are that one's too.
    has_its_own = find_program("devhook") or exists(LEDGER)
    log.info("uninstalling")
    stop_writing(5)
    copy.remove()
    if not has_its_own:
        shutil.rmtree(stores.ROOT_STORE, ignore_errors=True)
        with suppress(OSError):
            os.unlink(BASELINE)
            os.rmdir(os.path.dirname(BASELINE))
