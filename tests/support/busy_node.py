"""What a node that has run for long keeps: records of ended Slurm jobs, and many users' refusals."""

import json
import os

from devhook.records.messages import KEPT
from devhook.records.stores import ROOT_STORE, SHARED_STORE


def add_ended_jobs(machine, count, store=ROOT_STORE):
    for number in range(count):
        record = {
            "format": 1,
            "id": f"pyxis_{number}",
            "pid": 1,
            "start_time": 0,
            "mount_namespace": number,
            "cgroup": "/",
            "own_cgroup": False,
            "labels": {"slurm_job": str(number + 1)},
            "devices": [{"kind": "rdma", "name": "mlx5_0", "bdf": "0000:00:00.0"}],
        }
        machine.write(f"{store}/grants/job{number}-.json", json.dumps(record))


def add_histories(machine, users):
    """Each user has as many refusals as are kept. The last one's container is `job-UID-255`."""
    for uid in range(5000, 5000 + users):
        for number in range(KEPT):
            record = {
                "format": 1,
                "id": f"job-{uid}-{number}",
                "time": f"2026-01-01T00:00:00.{number:06}+00:00",
                "message": "devhook: refusing to start it\n" * 10,
                "problems": [{"subject": "mlx5_0", "problem": "it has no verbs node", "remedy": "modprobe"}],
            }
            machine.write(f"{SHARED_STORE}/{uid}/refusals/{number:020}-1.json", json.dumps(record))
        for directory, _, names in os.walk(machine.path(f"{SHARED_STORE}/{uid}")):
            for name in (".", *names):
                os.chown(f"{directory}/{name}", uid, uid)
