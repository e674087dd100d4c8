"""Times the agent's own work, from source, on a simulated machine: agent_timer CONTAINER PID PODS ROUNDS"""

import json
import os
import statistics
import sys
import time

from devhook.agent.adjustment import adjustment
from devhook.agent.allocations import CHECKPOINT, Allocations
from devhook.agent.messages import NRI
from devhook.callers.running import RunningContainer
from devhook.linux.child import run_in_child
from devhook.model.allocation import Allocation
from devhook.policy import usable_policy


def write_checkpoint(pods):
    """Each pod has one of ten shares of a GPU."""
    ids = [f"GPU-{number // 10:08}-0000-0000-0000-000000000000::{number % 10}" for number in range(pods)]
    entries = [
        {"PodUID": each, "ContainerName": "main", "DeviceIDs": {"0": [each]}, "AllocResp": None}
        for each in ids
    ]
    os.makedirs(os.path.dirname(CHECKPOINT), exist_ok=True)
    with open(CHECKPOINT, "w") as file:
        json.dump({"Data": {"PodDeviceEntries": entries, "RegisteredDevices": {"gpu": ids}}}, file)


def answer(*env):
    pod, container = NRI.Pod(namespace="default"), NRI.Container(env=env)
    adjustment(pod, container, "/guard", Allocations().of(pod, container), 0)


def main(name, pid, pods, rounds):
    write_checkpoint(int(pods))
    cases = {
        "an answer, nothing requested": answer,
        "an answer, a variable": lambda: answer("NVIDIA_VISIBLE_DEVICES=all"),
        "a running container": lambda: run_in_child(
            lambda: RunningContainer(name, int(pid), Allocation()).check(usable_policy())
        ),
    }
    for case, work in cases.items():
        seconds = []
        for _ in range(int(rounds)):
            began = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - began)
        print(f"the agent, {pods} pods, {case}: {statistics.median(seconds) * 1000:.1f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
