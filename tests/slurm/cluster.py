"""Debian's Slurm on simulated machines, which share a private network and process table."""

import os
import shutil
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

from devhook.samples import SimulatedHost, gpu_node
from tests.support.machine import SYSTEM_PATH, SimulatedMachine
from tests.support.tools import need, need_root, need_tool

PACKAGES = ("munge", "slurmctld", "slurmd", "slurm-client", "slurm-wlm-basic-plugins")
NODES = ("node1", "node2")
CONTROLLERS = ("devices", "freezer")
SLURM_CONF = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
StateSaveLocation=/run/slurmctld
SlurmdSpoolDir=/run/slurmd
SlurmctldLogFile=/run/slurm.log
SlurmdLogFile=/run/slurm.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu,nic
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
Prolog=/usr/libexec/devhook/slurm-prolog
HealthCheckProgram=/usr/libexec/devhook/slurm-health
SchedulerParameters=nohold_on_prolog_fail,sched_interval=1,batch_sched_delay=0
# A requeued job waits until its credential has expired.
AuthInfo=cred_expire=10
NodeName=node1 Port=7001 CPUs=4 Gres=gpu:4,nic:2 Weight=1
NodeName=node2 Port=7002 CPUs=4 Gres=gpu:4,nic:2 Weight=2
PartitionName=all Nodes=ALL Default=YES
"""
FILES = {
    "/etc/slurm/slurm.conf": SLURM_CONF,
    "/etc/slurm/cgroup.conf": "CgroupPlugin=cgroup/v1\nConstrainDevices=yes\n",
    "/etc/slurm/gres.conf": "Name=gpu File=/dev/nvidia[0-3]\nName=nic File=/dev/infiniband/uverbs[0-1]\n",
    "/etc/hosts": f"127.0.0.1 localhost\n127.0.0.2 login {' '.join(NODES)}\n",
}
# The simulated parts of /proc move to one that shows the cluster's processes.
OWN_PROC = """
mkdir /srv/proc
mount -n -t proc proc /srv/proc
for part in driver devices; do mount -n --bind /proc/$part /srv/proc/$part; done
mount -n --move /srv/proc /proc
"""
# In a cgroup namespace, the cgroups that slurmd starts in are all that it can see or change.
SLURMD = f"""
mount -n -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
for controller in {" ".join(CONTROLLERS)}; do
    mkdir /sys/fs/cgroup/$controller
    mount -n -t cgroup -o $controller cgroup /sys/fs/cgroup/$controller
done
exec slurmd -D
"""


def eventually(look, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not (seen := look()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.2)
    return seen


def remove_cgroup(top):
    eventually(lambda: not any(file.read_text() for file in top.rglob("tasks")), f"{top} to empty")
    for directory, _, _ in os.walk(top, topdown=False):
        os.rmdir(directory)


class Member(SimulatedMachine):
    """A machine with Slurm installed, inside the namespaces that process `init` made."""

    def __init__(self, name, host, init, key):
        super().__init__(host, cgroup_version=1)
        self.name = name
        self.enter += (f"--pid=/proc/{init}/ns/pid_for_children", f"--net=/proc/{init}/ns/net")
        self.run("sh", "-ec", OWN_PROC, check=True)
        self.run("unshare", f"--uts={self.write('/run/uts', '')}", "hostname", name, check=True)
        self.enter += (f"--uts={self.path('/run/uts')}",)
        for package in PACKAGES:
            files = need_tool(f"{package}/usr")
            skipped = shutil.ignore_patterns("share")
            shutil.copytree(files, self.path("/usr"), symlinks=True, ignore=skipped, dirs_exist_ok=True)
        for program in self.path("/usr/sbin").glob("slurm*-wlm"):
            program.rename(str(program).removesuffix("-wlm"))
        for path, text in FILES.items():
            self.write(path, text)
        self.write("/run/munge/key", key, 0o600)

    def start_munge(self):
        files = (f"--{name}-file=/run/munge/{name}" for name in ("key", "log", "pid", "seed"))
        self.run("munged", "--force", *files, check=True)

    def start_daemon(self, *argv):
        with self.path("/run/daemon.log").open("w") as log:
            self.daemon = subprocess.Popen(self.command(argv), stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def log(self):
        return self.path("/run/daemon.log").read_text()


class Cluster:
    """Two nodes, each with four GPUs and two adapters, and a login machine that runs the controller."""

    def __init__(self):
        need_root()
        need("ip")
        self.cleanup = ExitStack()
        self.cgroups = {name: f"devhook-test-{name}-{os.urandom(4).hex()}" for name in NODES}

    def __enter__(self):
        with ExitStack() as self.cleanup:
            self._build()
            self.cleanup = self.cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self.cleanup.close()

    def _build(self):
        # When its input closes this ends, and with it every daemon and job, even if the tests are killed.
        script = "ip link set lo up; ip address add 127.0.0.2/8 dev lo; echo ready; read -r _"
        init = subprocess.Popen(
            ["unshare", "--net", "--pid", "--fork", "sh", "-ec", script],
            env={"PATH": SYSTEM_PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.cleanup.enter_context(init)
        assert init.stdout.readline() == b"ready\n"
        key = os.urandom(128)
        hosts = {"login": SimulatedHost("A login machine")} | {name: gpu_node() for name in NODES}
        self.machines = []
        for name, host in hosts.items():
            self.machines.append(Member(name, host, init.pid, key))
            self.cleanup.callback(self.machines[-1].close)
        self.login, *self.nodes = self.machines
        self.init = init

    def start(self):
        for machine in self.machines:
            machine.start_munge()
        self.login.start_daemon("slurmctld", "-D")
        for node in self.nodes:
            joins = []
            for controller in CONTROLLERS:
                cgroup = Path("/sys/fs/cgroup", controller, self.cgroups[node.name])
                cgroup.mkdir()
                self.cleanup.callback(remove_cgroup, cgroup)
                joins.append(f"echo $$ >{cgroup}/cgroup.procs")
            script = "; ".join((*joins, 'exec unshare --cgroup sh -ec "$0"'))
            node.start_daemon("sh", "-ec", script, SLURMD)
        self.cleanup.callback(self.init.stdin.close)
        eventually(lambda: all(self.state(name) == ("idle", "none") for name in NODES), "idle nodes")

    def slurm(self, *argv, **options):
        return self.login.run(*argv, check=True, **options).stdout.strip()

    def state(self, node):
        """The node's state and the reason for it."""
        state, _, reason = self.login.run("sinfo", "-hn", node, "-o", "%T %E").stdout.strip().partition(" ")
        return state, reason
