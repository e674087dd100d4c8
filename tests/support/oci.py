"""Real containers, started with runc or crun, and a look at their devices from inside."""

import json
import os
from pathlib import Path

from .machine import GUARD
from .tools import REPO, need, need_tool

RUNTIMES = ("runc", "crun", "current-runc", "current-crun")
# A simulated node has no driver behind it, so getting as far as "No such device" is what opening means.
PROBE = """
try() {
    case $( (exec 3<>"$1") 2>&1) in
    "" | *"No such device"*) echo opens ;;
    *"not permitted"*) echo denied ;;
    *) echo closed ;;
    esac
}
cd /dev
for node in $(find infiniband vfio nvidia* dri iommu kfd cxi* ! -type d 2>/dev/null); do
    echo "node $node $(try "$node")"
done
cd /sys
for entry in class/infiniband*/* bus/pci/devices/*/infiniband*/* devices/virtual/infiniband*/*; do
    [ -e "$entry" ] && echo "shows ${entry##*/} $entry"
done
true
"""
ALLOW_ALL = {"allow": True, "access": "rwm"}


def runtime_path(machine, name):
    if not name.startswith("current-"):
        return need(name)
    return f"{machine.repo}/{need_tool('current/bin/' + name.removeprefix('current-')).relative_to(REPO)}"


def rows(done, kind):
    assert done.returncode == 0, done.stdout + done.stderr
    return [line.split()[1:] for line in done.stdout.splitlines() if line.startswith(f"{kind} ")]


def nodes(done):
    """Each node that the probe found, and whether it "opens", is "denied" by cgroup or "closed" by mode."""
    return {name.removeprefix("infiniband/"): result for name, result in rows(done, "node")}


def usable(done):
    found = nodes(done)
    assert set(found.values()) <= {"opens"}, found
    return set(found)


def shown(done):
    return {name for name, _ in rows(done, "shows")} - {"abi_version"}


def refusal(done):
    assert done.returncode != 0 and "node " not in done.stdout.replace("a node ", ""), done.stdout
    return done.stderr


class Bundle:
    """An ordinary container: no capabilities to speak of, its own /dev, and the hook wired in."""

    def __init__(self, machine, runtime="runc", owner=0, **env):
        self.machine = machine
        self.name = f"devhook-test-{os.urandom(4).hex()}"
        self.directory = f"{machine.scratch}/{self.name}"
        self.rootfs = machine.image(f"{self.name}/rootfs", owner)
        self.runtime = [runtime_path(machine, runtime), "--root", f"{self.directory}/state"]
        self.user = None
        capabilities = ["CAP_MKNOD", "CAP_DAC_OVERRIDE", "CAP_IPC_LOCK"]
        self.process = {
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "env": ["PATH=/bin:/usr/bin", *(f"{name}={value}" for name, value in env.items())],
            "capabilities": {kind: list(capabilities) for kind in ("bounding", "effective", "permitted")},
        }
        self.linux = {
            "namespaces": [{"type": "mount"}, {"type": "pid"}],
            "resources": {"devices": [{"allow": False, "access": "rwm"}]},
        }
        self.mounts = [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["nosuid", "mode=755"]},
        ]
        self.hooks = {"prestart": [{"path": GUARD, "env": ["PATH=/usr/bin:/bin"]}]}
        self.annotations = {}
        # A fresh sysfs would be the real one, not the simulated host's.
        self.bind("/sys", "rprivate")

    def bind(self, path, *options):
        self.mounts = [mount for mount in self.mounts if mount["destination"] != path]
        self.mounts.append(
            {"destination": path, "type": "bind", "source": path, "options": ["rbind", *options]}
        )
        return self

    def grant(self, *paths, rule=True):
        """As --device or a device plugin does."""
        for path in paths:
            found = self.machine.path(path).stat()
            numbers = {"type": "c", "major": os.major(found.st_rdev), "minor": os.minor(found.st_rdev)}
            self.linux.setdefault("devices", []).append(
                {"path": path, "fileMode": found.st_mode & 0o777, **numbers}
            )
            if rule:
                self.linux["resources"]["devices"].append({"allow": True, "access": "rwm", **numbers})
        return self

    def run_as(self, uid, *groups):
        self.process["user"] = {"uid": uid, "gid": uid, "additionalGids": list(groups)}
        return self

    def privileged(self):
        self.process["capabilities"]["bounding"].append("CAP_SYS_ADMIN")
        self.linux["resources"]["devices"] = [ALLOW_ALL]
        return self

    def in_pod(self, namespace="default", pod="trainer"):
        self.annotations |= {"io.kubernetes.pod.namespace": namespace, "io.kubernetes.pod.name": pod}
        self.annotations["io.kubernetes.container.name"] = "main"
        return self

    def in_user_namespace(self, first=200000):
        self.linux["namespaces"].append({"type": "user"})
        for kind in ("uid", "gid"):
            self.linux[f"{kind}Mappings"] = [{"containerID": 0, "hostID": first, "size": 65536}]
        return self

    def through_wrapper(self):
        self.hooks = {}
        self.runtime[:1] = ["/usr/lib/devhook/devhook-runtime", f"--devhook-runtime={self.runtime[0]}"]
        return self

    def save(self, script=PROBE):
        config = {
            "ociVersion": "1.0.2",
            "root": {"path": "rootfs"},
            "process": {**self.process, "args": ["sh", "-c", script]},
            **{key: getattr(self, key) for key in ("linux", "mounts", "hooks", "annotations")},
        }
        self.machine.write(f"{self.directory}/config.json", json.dumps(config))
        return [*self.runtime, "run", "--bundle", self.directory, self.name]

    def run(self, script=PROBE, before=()):
        return self.machine.run(*before, *self.save(script), user=self.user)

    def start(self):
        """Leaves it running until the test ends, and returns its pid."""
        self.running = self.machine.spawn(*self.save("echo up; cat"))
        line = self.running.stdout.readline()
        while line.startswith(("time=", "devhook: warning")):
            line = self.running.stdout.readline()
        assert line == "up\n", line + self.running.stdout.read()
        return json.loads(self.call("state", self.name).stdout)["pid"]

    def call(self, *arguments, **options):
        return self.machine.run(*self.runtime, *arguments, check=True, **options)

    def exec(self, script=PROBE):
        return self.call("exec", self.name, "sh", "-c", script)


def remove_cgroups(name):
    for top in (Path("/sys/fs/cgroup"), *Path("/sys/fs/cgroup").iterdir()):
        for directory, _, _ in os.walk(top / name, topdown=False):
            os.rmdir(directory)
