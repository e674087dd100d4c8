"""The shipped Helm chart, as a release in the test cluster."""

import json
import re

from tests.support.waiting import eventually

from .images import AGENT

NAMESPACE, HOST_DIRECTORY = "devhook", "/var/lib/devhook"
AGENTS = "app.kubernetes.io/component=agent"
# The node's one spare CPU must stay free for a pod that is pinned to it.
VALUES = {
    "image": {"repository": AGENT, "tag": "1", "pullPolicy": "Never"},
    "resources": {"requests": {"cpu": 0}},
}
# No test machine need allow the gigabyte that the memlock check wants.
ENFORCING = {
    "allow_namespaces": ["team-*"],
    "kubernetes": {"hide_sysfs": True, "tune": True},
    "checks": {"memlock": "ignore"},
}
REPORTING = ENFORCING | {"enforce": False}
# With this, only its own spec has the hook run for a container.
PLAIN = {"checks": ENFORCING["checks"]}
# A traceback would count as a crash of devhook's.
FETCH = """
import contextlib, sys, urllib.request
with contextlib.suppress(OSError):
    print(urllib.request.urlopen(sys.argv[1]).read().decode() or "ok")
"""


class Chart:
    def __init__(self, cluster):
        self.cluster, self.node, self.values = cluster, cluster.node, None
        self.path = f"{self.node.repo}/packaging/helm/devhook"

    def helm(self, *arguments, **options):
        return self.node.tool("helm", "-n", NAMESPACE, *arguments, **options)

    def apply(self, policy, tag="1", **more):
        """Installs or upgrades it, unless it has these values already."""
        values = VALUES | {"policy": policy, "image": VALUES["image"] | {"tag": tag}} | more
        if values != self.values:
            file = self.node.write("/tmp/values.json", json.dumps(values))
            self.values = values
            self.helm("upgrade", "--install", "--create-namespace", "devhook", self.path, "-f", file)
            self.cluster.kubectl("-n", NAMESPACE, "rollout", "status", "daemonset/devhook", "--timeout=90s")
            eventually(lambda: len(self.agents()) == 1, "the old agent to end")

    def uninstall(self):
        if self.values:
            self.helm("uninstall", "devhook", "--timeout=100s")
            self.values = None

    def agents(self):
        found = self.cluster.get("pods", "-n", NAMESPACE, "-l", AGENTS)
        return found.get("items", [])

    def is_ready(self):
        return self.agents()[0]["status"]["containerStatuses"][0]["ready"]

    def devhook(self, *arguments, **options):
        """As the manual tells an admin to run it."""
        return self.cluster.kubectl(
            "-n", NAMESPACE, "exec", "daemonset/devhook", "--", "devhook", *arguments, **options
        )

    def holders(self):
        containers = json.loads(self.devhook("ps", "--json").stdout)["containers"]
        return {each["pod"]: [device["name"] for device in each["devices"]] for each in containers}

    def signal(self, name):
        agent = self.agents()[0]["status"]["containerStatuses"][0]["containerID"].partition("//")[2]
        self.node.tool("ctr", "-n", "k8s.io", "task", "kill", "-s", name, agent)

    def fetch(self, path, server=None):
        """By default from the agent's server. Nothing, unless it answers 200."""
        server = server or f"{self.agents()[0]['status']['podIP']}:9479"
        return self.node.run(self.node.python, "-c", FETCH, f"http://{server}{path}").stdout

    def gauge(self, name):
        return float(re.search(rf"(?m)^devhook_{name} (.*)", self.fetch("/metrics"))[1])

    def log(self):
        return self.cluster.kubectl("-n", NAMESPACE, "logs", "-l", AGENTS, "--tail=50", check=False).stdout
