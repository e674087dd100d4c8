"""Stands in for the agents of many nodes at once: faulty_nodes.py DAEMON_SET MAX NODE=true|false|null..."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from devhook.agent.cluster import Cluster
from devhook.agent.taint import Taint
from devhook.agent.tasks import persist


def follow(argument):
    node, _, is_faulty = argument.partition("=")
    taint = Taint(Cluster(node, None), sys.argv[1], int(sys.argv[2]))
    persist("taint", lambda: taint.follow(json.loads(is_faulty)), time.monotonic() + 30)


if __name__ == "__main__":
    with ThreadPoolExecutor(len(sys.argv)) as agents:
        list(agents.map(follow, sys.argv[3:]))
