"""`doctor`, run from the agent's copy on a node that has other engines too."""

import os

import pytest

from devhook.policy import CLUSTER_POLICY
from tests.support.machine import PROGRAM

# It stands in for the agent, and leaves the records that the agent does.
AGENT = """
import sys
from devhook.records import agents
agents.note_ban(sys.argv[1], "1", sys.argv[2])
with agents.presence(sys.argv[1]):
    print("connected", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def node(machine):
    for engine in ("podman", "dockerd", "enroot"):
        machine.write(f"/usr/local/bin/{engine}", "#!/bin/sh\n", 0o755)
    return machine


def become_agents_copy(node):
    program = PROGRAM if node.build == "packaged" else node.python
    node.write(f"{os.path.dirname(program)}/{CLUSTER_POLICY}", "{}")


def connect(node, runtime, ban=""):
    agent = node.spawn(node.python, "-c", AGENT, runtime, ban)
    assert agent.stdout.readline() == "connected\n"
    return agent


def errors(node, *options):
    done = node.json("doctor", *options)
    found = {row["subject"]: row["finding"] for row in done["findings"] if row["level"] == "error"}
    assert done["healthy"] == (not found)
    return found


@pytest.mark.parametrize(("runtime", "engine"), [("containerd",) * 2, ("cri-o", "crio"), ("other",) * 2])
def test_only_the_agents_runtime_is_checked_unless_another_is_named(node, runtime, engine):
    connect(node, runtime)
    assert errors(node).keys() == {"podman", "docker", "enroot"}

    become_agents_copy(node)

    assert f"{engine}: it calls the hook" in node.devhook("doctor", check=True).stdout
    assert errors(node, "--engine=podman").keys() == {"podman"}


def test_agent_that_has_lost_its_runtime_fails(node):
    become_agents_copy(node)
    connect(node, "containerd").communicate()

    assert errors(node) == {"agent": "it is connected to no runtime, so it checks no pod"}


def test_runtime_that_bans_the_agents_hook_fails(node):
    become_agents_copy(node)
    connect(node, "containerd", "reject_oci_hook_adjustment")

    ((subject, text),) = errors(node).items()

    assert subject == "containerd" and "reject_oci_hook_adjustment = true" in text
