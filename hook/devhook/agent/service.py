"""The agent's life: its tasks, each in a thread, and what it leaves behind."""

import os
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from wsgiref.simple_server import WSGIServer

from devhook.agent import node_condition, pod_events
from devhook.agent.cluster import Cluster
from devhook.agent.host_copy import HostCopy
from devhook.agent.log import log
from devhook.agent.plugin import Plugin
from devhook.families import FAMILIES
from devhook.health.memory import BASELINE
from devhook.install.changes import LEDGER
from devhook.linux.child import find_program
from devhook.linux.events import Watcher
from devhook.linux.files import exists
from devhook.monitor.service import run_monitor, stop_writing
from devhook.policy import hosts_policy_files
from devhook.records import stores
from devhook.records.agents import BANS_DIRECTORY, connected_runtimes

_LOOK_AGAIN = 30
_RECONNECT = 0.2


def run_agent(
    plugin: Plugin, cluster: Cluster, metrics: WSGIServer, copy: HostCopy | None, daemon_set: str | None
) -> None:
    """Returns once it is told to stop."""
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    for family in FAMILIES:  # Now, so that no child is forked in the middle of another thread's import.
        family.steps(), family.reports()
    events, condition = (
        pod_events.PodEvents(cluster, plugin.containers),
        node_condition.NodeCondition(cluster),
    )

    _repeat("serve the runtime", plugin.serve, lambda: time.sleep(_RECONNECT))
    _repeat("serve metrics", metrics.serve_forever, lambda: time.sleep(1))
    _repeat("watch the devices", run_monitor, lambda: time.sleep(_LOOK_AGAIN))
    _repeat("post Events", events.post_new, _until_change(pod_events.DIRECTORIES))
    _repeat("set the node's condition", condition.refresh, _until_change(node_condition.DIRECTORIES))
    _repeat("report a ban on hooks", lambda: _report_ban(plugin, cluster), _until_change([BANS_DIRECTORY]))
    if copy:
        _repeat("look after the host's copy", copy.look_after, lambda: time.sleep(_LOOK_AGAIN))
        _repeat("report the host's policy", lambda: _report_policy(cluster), lambda: time.sleep(3600))
    stopping.wait()

    plugin.stop()
    condition.stop()
    if connected_runtimes():
        return  # A newer agent has taken over.
    with _logged("remove the node's condition"):
        cluster.remove_condition()
    with _logged("remove the host's copy"):
        # After any other stop, containers that were just created still get checked.
        if copy and daemon_set and cluster.is_being_deleted(daemon_set):
            _leave_no_trace(copy)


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


def _until_change(directories: list[str]) -> Callable[[], None]:
    events = Watcher(directories, of_kernel=False)

    def wait() -> None:
        if events.wait(_LOOK_AGAIN):
            time.sleep(0.5)  # Changes come in bursts.
            events.wait(0)

    return wait


def _repeat(aim: str, task: Callable[[], None], wait: Callable[[], None]) -> None:
    """A failure ends no task, and is logged once however long it lasts."""

    def forever() -> None:
        last_failure = ""
        while True:
            try:
                task()
                last_failure = ""
            except Exception as error:
                if repr(error) != last_failure:
                    _log_failure(aim, error)
                last_failure = repr(error)
            wait()

    threading.Thread(target=forever, daemon=True).start()


@contextmanager
def _logged(aim: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _log_failure(aim, error)


def _log_failure(aim: str, error: Exception) -> None:
    log.error(f"cannot {aim}", error=str(error) or repr(error))
