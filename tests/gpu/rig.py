"""A private mount namespace, in which runc starts containers with the packaged devhook as their hook."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.syscalls import CLONE_NEWNS, MS_BIND, MS_REC, mount, unshare

from .outcomes import Failed, Skipped, require
from .roots import PATH, PROGRAMS, PYTHON_HOMES, Roots

DEVHOOK = Path(__file__).resolve().parents[2] / "dist/devhook/devhook"
SCRATCH = Path("/run/gpu-test")
MS_PRIVATE = 1 << 18
# The exit status with which a program in a container says that it cannot run there.
SKIP = 77


def python(program, *arguments):
    return [sys.executable, "-B", f"{PROGRAMS}/{program}.py", *arguments]


def devhook(*arguments):
    done = subprocess.run([DEVHOOK, *arguments, "--json"], capture_output=True, text=True, timeout=60)
    require(done.stdout.startswith("{"), f"`devhook {arguments[0]}` gave no answer\n{done.stderr}")
    return json.loads(done.stdout)


class Rig:
    def __init__(self, runc):
        self.runc = [runc, "--root", SCRATCH / "state"]
        self.started = 0

    def set_up(self):
        _go_private()
        self.roots = Roots(SCRATCH / "template")
        listed = [device for device in devhook("list")["devices"] if device["kind"] == "gpu"]
        whole = [gpu for gpu in listed if gpu["status"] == "ok"]
        require(whole, f"devhook finds no whole GPU; try `{DEVHOOK} doctor`\n{json.dumps(listed, indent=1)}")
        self.gpus = [gpu["uuid"] for gpu in whole]
        self.gpu = self.gpus[0]
        return f"{whole[0]['model']}, {self.gpu}"

    def prove_driverless(self):
        return self.output(python("driverless"), gpus=None)

    @contextmanager
    def start(self, argv, gpus, uid=0, name="step", tested=False):
        self.started += 1
        runc, config = self.runc, _config(argv, gpus, uid)
        if tested:
            runc = [f"{DEVHOOK}-runtime", f"--devhook-runtime={runc[0]}", *runc[1:]]
            config["process"]["env"].append("DEVHOOK_TEST=1")
        container = Container(runc, f"devhook-gpu-{os.getpid()}-{self.started}-{name}")
        self.roots.make(container.bundle)
        container.start(config)
        try:
            yield container
        finally:
            container.remove()

    def output(self, argv, gpus, uid=0, seconds=60):
        """What a container prints, which must end well."""
        with self.start(argv, gpus, uid) as container:
            status = container.wait(seconds)
        if status == SKIP:
            raise Skipped(container.read("stdout"))
        require(status == 0, f"exit status {status}\n{container.said()}")
        return container.read("stdout")


class Container:
    def __init__(self, runc, name):
        self.runc, self.name, self.bundle = runc, name, SCRATCH / name

    def start(self, config):
        (self.bundle / "config.json").write_text(json.dumps(config))
        argv = [*self.runc, "run", "--bundle", self.bundle, self.name]
        with open(self.bundle / "stdout", "w") as stdout, open(self.bundle / "stderr", "w") as stderr:
            self.process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr)

    def wait(self, seconds):
        try:
            return self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise Failed(f"still running after {seconds} seconds\n{self.said()}") from None

    def read(self, stream):
        return (self.bundle / stream).read_text(errors="replace").strip()

    def said(self):
        return "\n".join(line for each in ("stdout", "stderr") for line in self.read(each).splitlines()[-30:])

    def remove(self):
        self.process.stdin.close()
        subprocess.run([*self.runc, "delete", "--force", self.name], capture_output=True, timeout=60)
        self.process.kill()
        self.process.wait()


def _go_private():
    """All that the steps write is under /run, and goes with the namespace."""
    os.umask(0o022)
    unshare(CLONE_NEWNS)
    mount("none", "/", flags=MS_REC | MS_PRIVATE)
    # The driver's sockets, and the GPU Operator's whole driver, must stay in view.
    kept = {path: os.open(path, os.O_PATH) for path in Path("/run").glob("nvidia*") if path.is_dir()}
    mount("tmpfs", "/run", "tmpfs", options="mode=755")
    for path, fd in kept.items():
        path.mkdir()
        mount(f"/proc/self/fd/{fd}", path, flags=MS_BIND | MS_REC)
        os.close(fd)
    # runc needs cgroups, which a small VM may not have mounted.
    if not os.listdir("/sys/fs/cgroup"):
        mount("cgroup2", "/sys/fs/cgroup", "cgroup2")


def _config(argv, gpus, uid):
    def fresh(kind, path, *options):
        return {"destination": path, "type": kind, "source": kind, "options": options}

    def bound(path):
        return {"destination": path, "type": "bind", "source": path, "options": ["rbind", "rprivate", "ro"]}

    # With the JIT's cache off, each load of PTX needs the compiler's libraries.
    env = [f"PATH={PATH}", "HOME=/tmp", "CUDA_CACHE_DISABLE=1"]
    env += [f"NVIDIA_VISIBLE_DEVICES={gpus}"] if gpus else []
    return {
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs"},
        "process": {
            "args": argv,
            "env": env,
            "cwd": "/",
            "user": {"uid": uid, "gid": uid},
            "capabilities": {},
        },
        "mounts": [
            fresh("proc", "/proc"),
            fresh("tmpfs", "/dev", "nosuid", "mode=755"),
            fresh("tmpfs", "/dev/shm", "mode=1777"),
            fresh("tmpfs", "/tmp", "mode=1777"),
            *map(bound, ("/sys", *PYTHON_HOMES)),
        ],
        "linux": {
            "namespaces": [{"type": kind} for kind in ("mount", "pid", "ipc", "uts", "network")],
            "resources": {"devices": [{"allow": False, "access": "rwm"}]},
        },
        "hooks": {
            "prestart": [{"path": str(DEVHOOK), "args": ["devhook", "prestart"], "env": [f"PATH={PATH}"]}]
        },
    }
