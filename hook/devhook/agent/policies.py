"""Which of the chart's policies a node has, and where the host's own holds in its place."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from devhook.callers.running import RunningContainer
from devhook.errors import BadInput, shorten
from devhook.formats.documents import conform
from devhook.formats.schema import TEXT, mapping, record
from devhook.linux.child import run_in_child
from devhook.model import Json
from devhook.oci.spec_entries import is_agents_hook
from devhook.plan.stance import terms_by_family
from devhook.policy import (
    Policy,
    cluster_policy_files,
    hosts_policy_files,
    layered,
    load_policy,
    policy_schema,
    usable_policy,
)


class ChartPolicy(NamedTuple):
    common: Json
    # By name, each one's nodeSelector and policy.
    pools: Json

    def for_node(self, labels: Mapping[str, str]) -> Json:
        pools = (self.pools[name] for name in sorted(self.pools))
        return layered(
            [self.common, *(p["policy"] for p in pools if p["nodeSelector"].items() <= labels.items())]
        )


def pools_schema() -> Json:
    policy = {key: value for key, value in policy_schema().items() if key != "$schema"}
    return mapping(
        record({"nodeSelector": mapping(TEXT), "policy": policy}, "nodeSelector", "policy", closed=True)
    )


def read_chart_policy(common: str, pools: str) -> ChartPolicy:
    """Judged before anything changes, so that a mistake stops a roll-out at its first node."""
    policy = ChartPolicy(_parsed(common, "--cluster-policy"), _parsed(pools, "--pools"))
    Policy(policy.common, "--cluster-policy")
    conform(policy.pools, pools_schema(), "--pools")
    for name, pool in policy.pools.items():
        Policy(pool["policy"], f"--pools: {shorten(name)}")
    return policy


def _parsed(text: str, option: str) -> Json:
    try:
        parsed: Json = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{option}: not valid JSON: {error}") from None
    return parsed


def overruled(running: RunningContainer, time_limit: float) -> str:
    """Says what the chart's policy has against a container that runs under another, if anything."""
    files, by_host = hosts_policy_files(), bool(running.hook) and not is_agents_hook(running.hook[1:])
    if not ((files or by_host) and cluster_policy_files()):
        return ""
    charts, hosts = load_policy(*cluster_policy_files()), usable_policy() if files else Policy({})
    if charts.settings == hosts.settings:
        return ""
    objection = run_in_child(lambda: _objection(running, charts, hosts), time_limit)
    holds = f"its own policy, {', '.join(files)}" if files else "its own devhook, under the default policy"
    return objection and f"this host serves it by {holds}. The chart's policy would {objection}"


def _objection(running: RunningContainer, charts: Policy, hosts: Policy) -> str:
    if problems := running.judge(charts).problems:
        # What refuses it under both has happened since its start.
        anyway = {(each.subject, each.check) for each in running.judge(hosts).problems}
        if own := [each for each in problems if (each.subject, each.check) not in anyway]:
            return f"refuse it: {own[0].sentence()}"
    by_chart, by_host = (terms_by_family(running.request, each, running.target) for each in (charts, hosts))
    for name, terms in by_host.items():
        if terms.stance.serves and not by_chart[name].stance.serves:
            return f"not serve {' '.join(map(str, terms.selections))}: {by_chart[name].stance.reason}"
    return ""
