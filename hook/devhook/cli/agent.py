"""`agent`."""

import os
import re
import sys
from argparse import Namespace

from devhook.cli.options import open_leniently
from devhook.errors import DONE, BadInput, explain, shorten
from devhook.install.guards import agents_guard
from devhook.linux.child import own_command, run_program
from devhook.linux.files import write_atomically
from devhook.oci.spec_entries import SHELL
from devhook.records import stores

_RETIRE_WITHIN = 120


def run(options: Namespace) -> int:
    _check_options(options)
    try:
        import devhook.agent.service  # noqa: F401
    except ModuleNotFoundError as error:
        remedy = "use the Helm chart, or pip install '.[agent]'"
        raise BadInput(f"this devhook has no agent ({error.name} is missing); {remedy}") from None
    return _run_agent(options)


def _run_agent(options: Namespace) -> int:
    from devhook.agent.cluster import Cluster
    from devhook.agent.host_copy import HostCopy, move_to_host
    from devhook.agent.log import log
    from devhook.agent.metrics import AgentCollector
    from devhook.agent.node_condition import NodeCondition
    from devhook.agent.plugin import Plugin
    from devhook.agent.policies import read_chart_policy
    from devhook.agent.service import Agent, run_agent
    from devhook.agent.taint import Taint
    from devhook.agent.tasks import is_alive
    from devhook.metrics import output
    from devhook.metrics.collector import DeviceCollector

    policy = read_chart_policy(options.cluster_policy, options.pools)
    cluster = Cluster(options.node or os.uname().nodename.lower(), options.credentials)
    if options.retire:
        if not cluster.delete(options.daemon_set, _RETIRE_WITHIN):
            log.warning("some agents have not ended, and may leave their files on their nodes")
        return DONE
    # It has credentials once it has moved.
    if options.copy_to and not options.credentials:
        move_to_host(options.copy_to, [*policy], sys.argv[1:])
    _try_hook()
    copy = HostCopy(options.copy_to) if options.copy_to else None
    plugin = Plugin(options.socket, copy.guard if copy else _write_guard(), copy.take_over if copy else None)
    condition = NodeCondition(cluster, Taint(cluster, options.daemon_set, options.taint))
    devices = DeviceCollector(lambda: open_leniently(Namespace(host=None, policy=None)), True, None)
    probes = {"/ready": plugin.is_ready, "/alive": is_alive}
    server = output.listen(AgentCollector(devices, plugin, condition), options.listen, probes)
    run_agent(Agent(plugin, cluster, condition, server, copy, policy, options.daemon_set))
    # Other threads may be in the middle of a write, and this build's files may be gone.
    os._exit(DONE)


def _try_hook() -> None:
    """A hook that cannot run would fail each container, even when only reporting."""
    try:
        status, said = run_program([SHELL, "-c", 'exec "$@"', "devhook", *own_command(), "--version"], 60)
    except OSError as error:
        status, said = 1, explain(error)
    if status:
        raise BadInput(f"this host cannot run the hook, which needs /bin/sh: {shorten(said)}")


def _write_guard() -> str:
    """For an agent that is installed on its host."""
    try:
        write_atomically(path := f"{stores.own_directory('hooks')}/agent-hook", agents_guard(own_command()))
    except OSError as error:
        raise BadInput(f"cannot write the hook: {explain(error)}") from None
    return path


def _check_options(options: Namespace) -> None:
    if options.copy_to is not None and not os.path.isabs(options.copy_to):
        raise BadInput(f"--copy-to {shorten(options.copy_to)}: not an absolute path")
    for option, value in (("--cluster-policy", options.cluster_policy), ("--pools", options.pools)):
        if value != "{}" and not options.copy_to:
            raise BadInput(f"{option} goes with --copy-to")
    if (options.taint or 0) < 0:
        raise BadInput(f"--taint {options.taint}: not a number of nodes")
    if (options.retire or options.daemon_set or options.taint is not None) and not re.fullmatch(
        r"[\w-]+/[\w.-]+", options.daemon_set or ""
    ):
        raise BadInput("expected --daemon-set NAMESPACE/NAME")
