"""A real dockerd on a simulated machine, in namespaces and cgroups of its own."""

import json
import subprocess

from tests.kubernetes.node import CONTROLLERS, DAEMON, INIT, SET_UP
from tests.support.cgroups import make_cgroup
from tests.support.machine import SYSTEM_PATH, SimulatedMachine
from tests.support.oci import PROBE
from tests.support.tools import REPO, need, need_tool
from tests.support.waiting import eventually

CONFIG = "/etc/docker/daemon.json"
# The directories under .tools: Debian unstable's Docker, and Debian 12's.
NEW, OLD = "docker", "docker-old"
# As flags, so that daemon.json is each test's own.
FLAGS = (
    *("--storage-driver=vfs", "--exec-opt=native.cgroupdriver=cgroupfs", "--bridge=none", "--iptables=false"),
    *("--ip6tables=false", "--ip-forward=false", "--ip-masq=false", "--userland-proxy=false"),
    "--default-ulimit=nofile=1024:1024",
)
# A fresh sysfs would be the real one, not the simulated host's. conda-forge's crun has no recursive "ro".
SYSFS = {NEW: "--mount=type=bind,src=/sys,dst=/sys,ro,bind-recursive=writable", OLD: "--volume=/sys:/sys:ro"}


class DockerHost(SimulatedMachine):
    def __init__(self, cleanup, host, version):
        top = f"{self.repo}/{need_tool(f'{version}/usr/sbin/dockerd').parents[1].relative_to(REPO)}"
        need("ip")
        super().__init__(host, cgroup_version=1, build="packaged")
        cleanup.callback(self.close)
        self.version, self.client, self.daemon = version, f"{top}/bin/docker", None
        self.env = {"PATH": f"{top}/sbin:{top}/bin:{SYSTEM_PATH}", "HOME": self.scratch}
        self.run("rm", "-rf", "/etc/docker", "/etc/containerd", "/etc/default/docker", check=True)
        # No namespace holds the kernel's modules.
        self.write("/usr/local/sbin/modprobe", "#!/bin/sh\nexit 1\n", 0o755)

        joins = [f"echo $$ >{make_cgroup(cleanup, each)}/cgroup.procs" for each in CONTROLLERS]
        script = "; ".join((*joins, 'exec unshare --net --pid --uts --ipc --cgroup --fork "$@"'))
        argv = ["sh", "-ec", script, "sh", "sh", "-ec", SET_UP, "sh", self.python, "-c", INIT]
        init = subprocess.Popen(self.command(argv), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        cleanup.callback(lambda: self.daemon and self.daemon.wait(30))
        cleanup.enter_context(init)
        assert init.stdout.readline() == b"ready\n"
        kinds = {"net": "net", "pid": "pid_for_children", "uts": "uts", "ipc": "ipc", "cgroup": "cgroup"}
        self.enter += tuple(f"--{flag}=/proc/{init.pid}/ns/{name}" for flag, name in kinds.items())

    def devhook(self, *arguments, **options):
        return super().devhook(*arguments, env=self.env, **options)

    def docker(self, *arguments, check=True):
        return self.run(self.client, "--host=unix:///run/docker.sock", *arguments, env=self.env, check=check)

    def container(self, *options, script=PROBE, network="none", **variables):
        env = (f"--env={name}={value}" for name, value in variables.items())
        options = (SYSFS[self.version], "--stop-timeout=0", f"--network={network}", *env, *options)
        return self.docker("run", *options, "busybox", "sh", "-c", script, check=False)

    def job(self, name, *options, **variables):
        done = self.container("--detach", f"--name={name}", *options, script="sleep 600", **variables)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def inside(self, name):
        return self.docker("exec", name, "sh", "-c", PROBE)

    def configure(self, settings):
        self.write(CONFIG, json.dumps(settings))

    def settings(self):
        return json.loads(self.path(CONFIG).read_text())

    def start(self, *flags):
        argv = ["sh", "-ec", DAEMON, "dockerd", "dockerd", *FLAGS, *flags]
        self.daemon = subprocess.Popen(self.command(argv, env=self.env))

        def is_up():
            assert self.daemon.poll() is None, self.log()
            return self.docker("version", check=False).returncode == 0

        eventually(is_up, "dockerd to answer")
        if not self.path(f"{self.scratch}/image").exists():
            self.run("tar", "-C", self.image(), "-cf", "/tmp/image.tar", ".", check=True)
            self.docker("import", "/tmp/image.tar", "busybox")

    def reload(self):
        before = self.log().count("Reloaded configuration")
        self._signal("HUP")
        eventually(lambda: self.log().count("Reloaded configuration") > before, "dockerd to reload", 20)

    def stop(self):
        self._signal("TERM")
        self.daemon.wait(60)

    def restart(self, *flags):
        self.stop()
        self.start(*flags)

    def wire(self):
        """Wires Docker in, as its admin would."""
        said = self.devhook("install", "docker", check=True).stdout
        assert "SIGHUP" in said
        self.reload()
        return said

    def log(self):
        path = self.path("/var/log/dockerd.log")
        return path.read_text(errors="replace") if path.exists() else ""

    def _signal(self, name):
        self.run("kill", f"-{name}", self.path("/run/dockerd.pid").read_text().strip(), check=True)
