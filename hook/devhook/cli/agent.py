"""`agent`."""

import json
import os
import re
import sys
from argparse import Namespace

from devhook.cli.options import open_leniently
from devhook.errors import DONE, BadInput, explain, shorten
from devhook.linux.child import own_command, run_program
from devhook.model import Json
from devhook.oci.spec_entries import agents_hook
from devhook.policy import Policy

_RETIRE_WITHIN = 120


def run(options: Namespace) -> int:
    _check_options(options)
    policy = _cluster_policy(options.cluster_policy)
    try:
        import devhook.agent.service  # noqa: F401
    except ModuleNotFoundError as error:
        remedy = "use the Helm chart, or pip install '.[agent]'"
        raise BadInput(f"this devhook has no agent ({error.name} is missing); {remedy}") from None
    return _run_agent(options, policy)


def _run_agent(options: Namespace, policy: Json) -> int:
    from devhook.agent.cluster import Cluster
    from devhook.agent.host_copy import HostCopy, move_to_host
    from devhook.agent.log import log
    from devhook.agent.plugin import Plugin
    from devhook.agent.service import run_agent
    from devhook.metrics import output
    from devhook.metrics.collector import DeviceCollector

    cluster = Cluster(options.node or os.uname().nodename.lower(), options.credentials)
    if options.retire:
        if not cluster.delete(options.daemon_set, _RETIRE_WITHIN):
            log.warning("some agents have not ended, and may leave their files on their nodes")
        return DONE
    # It has credentials once it has moved.
    if options.copy_to and not options.credentials:
        move_to_host(options.copy_to, policy, sys.argv[1:])
    copy = HostCopy(options.copy_to) if options.copy_to else None
    _try_hook()
    plugin = (
        Plugin(options.socket, copy.command, copy.take_over)
        if copy
        else Plugin(options.socket, own_command())
    )
    collector = DeviceCollector(lambda: open_leniently(Namespace(host=None, policy=None)), True, None)
    metrics = output.listen(collector, options.listen, plugin.is_ready)
    run_agent(plugin, cluster, metrics, copy, options.daemon_set)
    # Other threads may be in the middle of a write, and this build's files may be gone.
    os._exit(DONE)


def _try_hook() -> None:
    """A hook that cannot run would fail each container that it is added to, even when only reporting."""
    try:
        status, said = run_program([*agents_hook(own_command())["args"], "--help"], 60)
    except OSError as error:
        status, said = 1, explain(error)
    if status:
        raise BadInput(f"this host cannot run the hook, which needs /bin/sh: {shorten(said)}")


def _check_options(options: Namespace) -> None:
    if options.copy_to is not None and not os.path.isabs(options.copy_to):
        raise BadInput(f"--copy-to {shorten(options.copy_to)}: not an absolute path")
    if options.cluster_policy != "{}" and not options.copy_to:
        raise BadInput("--cluster-policy goes with --copy-to")
    if (options.retire or options.daemon_set) and not re.fullmatch(
        r"[\w-]+/[\w.-]+", options.daemon_set or ""
    ):
        raise BadInput("expected --daemon-set NAMESPACE/NAME")


def _cluster_policy(text: str) -> Json:
    """Judged before anything changes, so that a mistake stops a roll-out at its first node."""
    name = "--cluster-policy"
    try:
        settings: Json = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{name}: not valid JSON: {error}") from None
    return Policy(settings, name).settings
