"""One job, started by each of the ways in which a container comes to have adapters."""

import json
import re

from .enroot import Enroot
from .oci import PROBE, Bundle
from .verbs import add_verbs

# The last two are pods whose adapters a device plugin gave: one names them too, and one sets no variable.
ROUTES = ("hook", "wrapper", "cdi", "enroot", "real-enroot", "pod", "plugin")


def plugin_nodes(*numbers):
    return [*(f"/dev/infiniband/uverbs{number}" for number in numbers), "/dev/infiniband/rdma_cm"]


def add_cdi(bundle, *names, kind="rdma", refresh=True):
    """What an engine does for --device devhook.io/KIND=NAME."""
    if refresh:
        bundle.machine.devhook("cdi", "--output=/run/cdi")
    spec = json.loads(bundle.machine.path(f"/run/cdi/devhook.io-{kind}.json").read_text())
    edits = {device["name"]: device["containerEdits"] for device in spec["devices"]}
    bundle.grant(*dict.fromkeys(node["path"] for name in names for node in edits[name]["deviceNodes"]))
    for hook in (hook for name in names for hook in edits[name]["hooks"]):
        bundle.hooks.setdefault(hook.pop("hookName"), []).append(hook)
    return bundle


def limit_memlock(bundle, kib=64):
    for capabilities in bundle.process["capabilities"].values():
        capabilities.remove("CAP_IPC_LOCK")
    bundle.process["rlimits"] = [{"type": "RLIMIT_MEMLOCK", "hard": kib << 10, "soft": kib << 10}]
    return bundle


def with_verbs(bundle, *providers):
    add_verbs(bundle.machine, bundle.rootfs, providers or ("mlx5",))
    return bundle


def bundle_for(machine, route, *numbers, **env):
    names = [f"mlx5_{number}" for number in numbers]
    if route not in ("cdi", "plugin"):
        env["RDMA_VISIBLE_DEVICES"] = ",".join(names)
    bundle = Bundle(machine, **env)
    if route in ("pod", "plugin"):
        return bundle.in_pod().grant(*plugin_nodes(*numbers))
    if route == "cdi":
        return add_cdi(bundle, *names)
    return bundle.through_wrapper() if route == "wrapper" else bundle


class Job:
    """It has the adapters with these numbers, an image with nothing in it, and 64 KiB of memlock."""

    def __init__(self, machine, route, *numbers, **env):
        self.machine = machine
        if route.endswith("enroot"):
            self.enroot, self.bundle = Enroot(machine, "real" if route == "real-enroot" else "stand-in"), None
            self.env = env | {"RDMA_VISIBLE_DEVICES": ",".join(f"mlx5_{number}" for number in numbers)}
            self.name, self.rootfs = "job", self.enroot.rootfs
        else:
            self.bundle = limit_memlock(bundle_for(machine, route, *numbers, **env))
            self.name, self.rootfs = self.bundle.name, self.bundle.rootfs

    def run(self):
        if self.bundle:
            return self.bundle.run()
        return start_enroot(self.enroot, "prlimit", "--memlock=65536", **self.env)

    def why(self, *options):
        who = {} if self.bundle else {"user": self.machine.path(self.rootfs).stat().st_uid}
        return self.machine.devhook("why", self.name, *options, **who)


def start_enroot(enroot, *before, script=PROBE, **env):
    user = enroot.machine.path(enroot.rootfs).stat().st_uid
    return enroot.machine.run(*before, *enroot.command(script), user=user, env=enroot.env | env)


def warnings(done):
    assert done.returncode == 0, done.stdout + done.stderr
    assert "devhook" not in done.stdout
    return re.findall(r"(?m)^devhook: warning: (.*)$", done.stderr)


def warned(done):
    """The check behind each warning on the container's stderr."""
    return sorted(line.rpartition("[")[2].rstrip("]") for line in warnings(done))


def first_line(done):
    """Of a refusal, without what the runtime puts around it."""
    assert done.returncode != 0, done.stdout
    return re.search(r"devhook: refusing to start .*?(?=\\n|$)", done.stderr, re.MULTILINE)[0]
