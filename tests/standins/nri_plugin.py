"""Stands in for an NRI plugin, which gives the nodes in its ADD_NODES, or the CDI device in ADD_CDI.

It has the agent's index and connects later, so the agent's request shows neither.
"""

import os
import socket

from devhook.agent.messages import NRI, define
from devhook.agent.wire import Wire
from devhook.request import parse_env

API = define(
    {
        "Answer": {"adjust": (1, "Adjustment")},
        "Adjustment": {"linux": (6, "Linux"), "cdi": (8, "Name[]")},
        "Name": {"name": (1, "string")},
        "Linux": {"devices": (1, "Node[]")},
        "Node": {"path": (1, "string"), "type": (2, "string"), "major": (3, "int64"), "minor": (4, "int64")},
    }
)


def adjustment(env):
    numbers = {path: os.stat(path).st_rdev for path in env.get("ADD_NODES", "").split()}
    nodes = [{"path": p, "type": "c", "major": os.major(n), "minor": os.minor(n)} for p, n in numbers.items()]
    return {"linux": {"devices": nodes}, "cdi": [{"name": name} for name in env.get("ADD_CDI", "").split()]}


def serve():
    connection = socket.socket(socket.AF_UNIX)
    connection.connect("/var/run/nri/nri.sock")
    wire = Wire(connection)
    wire.register(NRI.Registration(name="stand-in", index="99"))
    for call in wire.calls():
        answer = NRI.Subscription(events=8 * (call.method == "Configure"))
        if call.method == "CreateContainer":
            answer = API.Answer(
                adjust=adjustment(parse_env(NRI.Creation.FromString(call.payload).container.env))
            )
        wire.answer(call, answer.SerializeToString())
        print(call.method, flush=True)


if __name__ == "__main__":
    serve()
