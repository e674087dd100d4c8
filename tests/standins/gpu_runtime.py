"""Stands in for NVIDIA's runtime in its default mode, at `create`: it adds the nodes of the GPUs that the
variable names to the bundle's spec, and then sets the variable to void. Its arguments are runc's.
"""

import json
import os
import sys
from pathlib import Path

from devhook.oci.runtime_argv import option
from devhook.request import parse_env
from devhook.samples import gpu_node

VARIABLE = "NVIDIA_VISIBLE_DEVICES"


def edit(spec):
    wanted = parse_env(spec["process"]["env"]).get(VARIABLE, "").split(",")
    gpus = [f"/dev/nvidia{gpu['index']}" for gpu in gpu_node().nvml if {"all", gpu["uuid"]} & set(wanted)]
    for path in [*gpus, "/dev/nvidiactl", "/dev/nvidia-uvm"] if gpus else ():
        number = os.stat(path).st_rdev
        node = {"type": "c", "major": os.major(number), "minor": os.minor(number)}
        spec["linux"].setdefault("devices", []).append({"path": path, "fileMode": 0o666, **node})
        spec["linux"]["resources"]["devices"].append({"allow": True, "access": "rw", **node})
    spec["process"]["env"] += [f"{VARIABLE}=void"] * bool(gpus)
    return spec


if __name__ == "__main__":
    config = Path(option(sys.argv, "bundle"), "config.json")
    config.write_text(json.dumps(edit(json.loads(config.read_text()))))
