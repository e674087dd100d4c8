"""Debian's Slurm on simulated machines, which share a private network and process table.

That is Debian 13's on cgroup v1, or in the guest that newest.py starts, Debian unstable's on cgroup v2.
"""

import os
import shlex
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from devhook.samples import SimulatedHost, gpu_node
from tests.kernel.lab.layout import IN_GUEST
from tests.support.cgroups import make_cgroup
from tests.support.machine import SYSTEM_PATH, USER, SimulatedMachine
from tests.support.tools import REPO, need, need_root, need_tool
from tests.support.waiting import eventually

from .pyxis import Pyxis

# Under .tools. scripts/setup has made its programs look for their libraries at SLURM_ROOT.
SLURM = "slurm-newest" if IN_GUEST else "slurm"
SLURM_ROOT = "/srv/slurm"
NODES = ("node1", "node2")
IDLE = ("idle", "none")
CGROUP_VERSION = 2 if IN_GUEST else 1
CONTROLLERS = ("devices", "freezer")
SLURM_CONF = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
StateSaveLocation=/run/slurmctld
SlurmdSpoolDir=/run/slurmd
SlurmdParameters=config_overrides
ProctrackType=proctrack/cgroup
TaskPlugin={task_plugins}
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu,nic
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
KillOnBadExit=1
RebootProgram=/bin/true
Prolog=/usr/libexec/devhook/slurm-prolog
HealthCheckProgram=/etc/slurm/health
HealthCheckInterval=2
SchedulerParameters=nohold_on_prolog_fail,sched_interval=1,batch_sched_delay=0
# A requeued job waits until its credential has expired.
AuthInfo=cred_expire=10
NodeName=node1 Port=7001 {cpus} Gres={gres} Weight=1
NodeName=node2 Port=7002 {cpus} Gres={gres} Weight=2
PartitionName=all Nodes=ALL Default=YES
"""
# Only when a test asks, or it would drain a node before the prolog could.
HEALTH = """#!/bin/sh
[ -e /run/health-wanted ] && rm /run/health-wanted 2>/dev/null || exit 0
/usr/libexec/devhook/slurm-health >/run/health-said 2>&1
mv /run/health-said /run/health-done
"""
CGROUP_CONF = {
    1: "CgroupPlugin=cgroup/v1\n",
    2: "CgroupPlugin=cgroup/v2\nIgnoreSystemd=yes\nEnableControllers=yes\n",
}
FILES = {
    "/etc/slurm/cgroup.conf": f"{CGROUP_CONF[CGROUP_VERSION]}ConstrainDevices=yes\n",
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


def slurmd_on_v1(cleanup):
    """The arguments of a shell that becomes slurmd."""
    joins = [f"echo $$ >{make_cgroup(cleanup, each)}/cgroup.procs" for each in CONTROLLERS]
    return "; ".join((*joins, 'exec unshare --cgroup sh -ec "$0"')), SLURMD


def slurmd_on_v2(init, node):
    """slurmd must be alone in its cgroup, and puts its jobs beside process 1's. These end with the guest."""
    top = Path(f"/sys/fs/cgroup/cluster-{init}")
    for name in ("init", node.name):
        (top / name).mkdir(parents=True, exist_ok=True)
    (top / "init/cgroup.procs").write_text(Path(f"/proc/{init}/task/{init}/children").read_text())
    return (f"echo $$ >{top}/{node.name}/cgroup.procs; exec slurmd -D",)


class Member(SimulatedMachine):
    """A machine with Slurm installed, inside the namespaces that process `init` made."""

    def __init__(self, name, host, init, key):
        super().__init__(host, cgroup_version=CGROUP_VERSION)
        self.name = name
        self.enter += (f"--pid=/proc/{init}/ns/pid_for_children", f"--net=/proc/{init}/ns/net")
        self.run("sh", "-ec", OWN_PROC, check=True)
        self.run("unshare", f"--uts={self.write('/run/uts', '')}", "hostname", name, check=True)
        self.enter += (f"--uts={self.path('/run/uts')}",)
        self._install_slurm()
        for path, text in FILES.items():
            self.write(path, text)
        for script in (REPO / "packaging/slurm").glob("slurm-*"):
            self.write(f"/usr/libexec/devhook/{script.name}", script.read_text(), 0o755)
        self.write("/etc/slurm/health", HEALTH, 0o755)
        self.write("/run/munge/key", key, 0o600)

    def _install_slurm(self):
        programs = need_tool(f"{SLURM}/programs")
        self.path(SLURM_ROOT).symlink_to(f"{self.repo}/.tools/{SLURM}")
        for file in (*programs.glob("*bin/*"), *programs.glob("lib/*/slurm-wlm")):
            name = str(file.relative_to(programs))
            link = self.path(f"/usr/{name if file.is_dir() else name.removesuffix('-wlm')}")
            # The machine may have a Slurm of its own.
            shutil.rmtree(link) if link.is_dir() else link.unlink(missing_ok=True)
            link.symlink_to(f"{SLURM_ROOT}/programs/{name}")

    def start_munge(self):
        files = (f"--{name}-file=/run/munge/{name}" for name in ("key", "log", "pid", "seed"))
        self.run("munged", "--force", *files, check=True)

    def start_daemon(self, *argv):
        with self.path("/run/daemon.log").open("w") as log:
            return subprocess.Popen(self.command(argv), stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def await_health_check(self):
        self.path("/run/health-done").unlink(missing_ok=True)
        self.write("/run/health-wanted", "")
        eventually(self.path("/run/health-done").exists, "slurmd to run the health check")
        print(f"{self.name}'s health check said: {self.path('/run/health-done').read_text()}")

    @contextmanager
    def without(self, path):
        kept = self.path("/dev/.kept")
        self.path(path).rename(kept)
        try:
            yield
        finally:
            kept.rename(self.path(path))


class Cluster:
    """Two nodes, each with four GPUs and two adapters, and a login machine that runs the controller."""

    def __init__(self, cleanup, gres, cpus="CPUs=4", task_plugins="task/cgroup", extra_conf=""):
        """`gres` has the lines of gres.conf for each of a node's resources. `extra_conf` ends slurm.conf."""
        need_root()
        need("ip")
        # When its input closes this ends, and with it every daemon and job, even if the tests are killed.
        script = "ip link set lo up; ip address add 127.0.0.2/8 dev lo; echo ready; read -r _"
        argv = ["unshare", "--net", "--pid", "--fork", "sh", "-ec", script]
        init = subprocess.Popen(
            argv, env={"PATH": SYSTEM_PATH}, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        cleanup.enter_context(init)
        assert init.stdout.readline() == b"ready\n"

        key, self.machines = os.urandom(128), []
        for name in ("login", *NODES):
            machine = Member(name, gpu_node() if name in NODES else SimulatedHost(name), init.pid, key)
            cleanup.callback(machine.close)
            conf = SLURM_CONF.format(gres=",".join(gres), cpus=cpus, task_plugins=task_plugins)
            machine.write("/etc/slurm/slurm.conf", f"{conf}{extra_conf}\n")
            machine.write("/etc/slurm/gres.conf", "".join(gres.values()))
            machine.start_munge()
            self.machines.append(machine)
        self.login, *self.nodes = self.machines
        self.pyxis = Pyxis(self.machines)

        try:
            cleanup.enter_context(self.login.start_daemon("slurmctld", "-D"))
            for node in self.nodes:
                slurmd = slurmd_on_v2(init.pid, node) if CGROUP_VERSION == 2 else slurmd_on_v1(cleanup)
                cleanup.enter_context(node.start_daemon("sh", "-ec", *slurmd))
        finally:
            # Last in, so that the daemons end before anything waits for them.
            cleanup.callback(init.stdin.close)

    def reset(self):
        self.login.run("scancel", f"--user={USER}")
        eventually(lambda: self.slurm("squeue", "-h") == "", "the jobs to end")
        for node in self.nodes:
            node.path("/etc/devhook/policy.toml").unlink(missing_ok=True)
            if self.state(node)[0].startswith("drain"):
                self.slurm("scontrol", "update", f"nodename={node.name}", "state=resume")
        eventually(lambda: all(self.state(node) == IDLE for node in self.nodes), "idle nodes")

    def slurm(self, *argv, **options):
        return self.login.run(*argv, check=True, **options).stdout.strip()

    def state(self, node):
        """The node's state, and the reason for it."""
        state, _, reason = self.slurm("sinfo", "-hn", node.name, "-o", "%T %E").partition(" ")
        # Without an accounting database, Slurm 24.11 keeps the last reason of a node that is back in service.
        return state, IDLE[1] if state.startswith(("idle", "mixed", "allocated", "completing")) else reason

    def job(self, job, fields):
        return self.slurm("squeue", "-h", "-t", "all", "-j", job, "-O", fields).split()

    def last_job(self):
        # Not %i, which gives an array's task as 29_3: to int() that is 293.
        return max(self.slurm("squeue", "-h", "-t", "all", "-o", "%A").split(), key=int)

    def submit(self, *argv, **env):
        return self.login.run(*argv, user=USER, env=env, cwd=self.login.scratch)

    def sbatch(self, *options, step, **env):
        """Returns the job's id."""
        done = self.submit(
            "sbatch", "--parsable", "-o", "%j.out", *options, "--wrap", shlex.join(step), **env
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def finish(self, job):
        """Waits for a batch job to succeed. Returns its node, and its output."""
        eventually(lambda: self.job(job, "State")[0] in ("COMPLETED", "FAILED"), f"job {job} to end", 90)
        state, name = self.job(job, "State,BatchHost")
        node = self.nodes[NODES.index(name)]
        output = node.path(f"{node.scratch}/{job}.out").read_text()
        assert state == "COMPLETED", output
        return node, output
