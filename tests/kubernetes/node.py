"""A simulated machine on which a kubelet can run, and change nothing outside it.

It has cgroup v1, or in a guest v2. There the kubelet has the whole cgroup tree, which ends with the guest.
"""

import os
import shutil
import subprocess

from tests.kernel.lab.layout import IN_GUEST
from tests.support.cgroups import make_cgroup, own_cgroups
from tests.support.machine import SYSTEM_PATH, SimulatedMachine
from tests.support.tools import REPO, need, need_tool

NAME, ADDRESS = "node1", "192.0.2.1"
# With no kube-proxy, the API server itself listens at its service's address.
SERVICES, API_ADDRESS = "198.51.100.0/24", "198.51.100.1"
KUBECONFIG = "/srv/work/kubeconfig"
CGROUP_VERSION = 2 if IN_GUEST else 1
# v1's hierarchies.
CONTROLLERS = list(own_cgroups())
# Each as an option of unshare and nsenter, and as a name in /proc.
NAMESPACES = {"net": "net", "pid": "pid_for_children", "uts": "uts", "ipc": "ipc"}
NAMESPACES |= {} if IN_GUEST else {"cgroup": "cgroup"}
TOOLS = ("kubernetes/bin", "containerd-nri/usr/bin", "etcd-server/usr/bin")
# A directory with another containerd's programs, which come before Debian 13's.
OTHER_CONTAINERD = os.environ.get("DEVHOOK_TEST_CONTAINERD")
# The kubelet sets these. Here they are plain files, and the others are read-only.
SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}
# In a cgroup namespace, the cgroups that this started in are all that it can see or change.
CGROUPS_V1 = f"""
umount -n -l /sys/fs/cgroup
mount -n -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
for controller in {" ".join(CONTROLLERS)}; do
    mkdir /sys/fs/cgroup/${{controller#name=}}
    mount -n -t cgroup -o $controller cgroup /sys/fs/cgroup/${{controller#name=}}
done
"""
SET_UP = f"""
hostname {NAME}
echo "127.0.0.1 localhost {NAME}" >/run/hosts
mount -n --bind /run/hosts /etc/hosts
ip link set lo up
ip address add {ADDRESS}/32 dev lo
ip address add {API_ADDRESS}/32 dev lo

mkdir /srv/proc
mount -n -t proc proc /srv/proc
for part in driver devices; do mount -n --bind /proc/$part /srv/proc/$part; done
mount -n --move /srv/proc /proc
mount -n --bind /proc/sys /proc/sys
mount -n --bind /proc/sys/net /proc/sys/net
mount -n -o remount,bind,ro /proc/sys
for setting in {" ".join(f"{name}={value}" for name, value in SYSCTLS.items())}; do
    file=$(mktemp)
    echo "${{setting#*=}}" >"$file"
    mount -n --bind "$file" "/proc/sys/${{setting%=*}}"
done

umount -n -l /srv/real/cgroup
{CGROUPS_V1 if CGROUP_VERSION == 1 else ""}
for directory in /var/log /var/cache /opt /sys/kernel/mm/hugepages; do
    # The checkout may be under one of these.
    case {REPO}/ in $directory/*) continue ;; esac
    mount -n -t tmpfs -o mode=755 tmpfs $directory
done
mkdir -p /sys/block /sys/class/net
mkfifo /dev/kmsg
exec 9<>/dev/kmsg
mount -n --make-rshared /
exec "$@"
"""
# When its input closes this ends, and with it every daemon and pod, even if the tests are killed.
INIT = """
import signal, sys
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
print("ready", flush=True)
sys.stdin.read()
"""
# Entering a cgroup namespace moves no process, and what a daemon starts must be inside it.
DAEMON = f"""
for controller in {" ".join(CONTROLLERS)}; do echo $$ >/sys/fs/cgroup/${{controller#name=}}/cgroup.procs; done
echo $$ >/run/$0.pid
exec "$@" </dev/null >>/var/log/$0.log 2>&1
"""


class Node(SimulatedMachine):
    def __init__(self, cleanup, host):
        super().__init__(host, cgroup_version=CGROUP_VERSION, build="packaged")
        cleanup.callback(self.close)
        need("ip")
        tools = [f"{self.repo}/{need_tool(each).relative_to(REPO)}" for each in TOOLS]
        if OTHER_CONTAINERD:
            tools.insert(0, self._bring_containerd(OTHER_CONTAINERD))
        self.env = {"PATH": ":".join([*tools, SYSTEM_PATH]), "KUBECONFIG": KUBECONFIG, "HOME": self.scratch}
        self.daemons = {}

        joins = [f"echo $$ >{make_cgroup(cleanup, each)}/cgroup.procs" for each in CONTROLLERS]
        script = "; ".join((*joins, f'exec unshare --{" --".join(NAMESPACES)} --fork "$@"'))
        argv = ["sh", "-ec", script, "sh", "sh", "-ec", SET_UP, "sh", self.python, "-c", INIT]
        init = subprocess.Popen(self.command(argv), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        cleanup.callback(self._await_daemons)
        cleanup.enter_context(init)
        assert init.stdout.readline() == b"ready\n"
        self.enter += tuple(f"--{flag}=/proc/{init.pid}/ns/{name}" for flag, name in NAMESPACES.items())

    def _bring_containerd(self, directory):
        """A copy, since the node has its own /tmp and /opt."""
        assert shutil.which("containerd", path=directory), f"there is no containerd in {directory}"
        copy = f"{self.scratch}/containerd"
        shutil.copytree(directory, self.path(copy))
        return copy

    def tool(self, *argv, **options):
        return self.run(*argv, env=self.env, **{"check": True, **options})

    def start(self, name, *argv):
        self.daemons[name] = subprocess.Popen(self.command(["sh", "-ec", DAEMON, name, *argv], env=self.env))

    def stop(self, name):
        self.run("kill", self.path(f"/run/{name}.pid").read_text().strip(), check=True)
        self.daemons.pop(name).wait(30)

    def log(self, name):
        lines = self.path(f"/var/log/{name}.log").read_text(errors="replace").splitlines()
        return "".join(f"{name}: {line[:400]}\n" for line in lines[-15:])

    def _await_daemons(self):
        for daemon in self.daemons.values():
            daemon.wait(30)
