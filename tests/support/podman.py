"""podman, kept to the simulated machine, and reading the shipped hooks.d file from its default place."""

import json
import os
import time

from .machine import SYSTEM_PATH, USER
from .oci import PROBE, remove_cgroups, runtime_path
from .tools import REPO, need, need_tool

CONFIG = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
pids_limit = 0
[network]
network_config_dir = "/tmp/networks"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
"""
PAIRS = [
    ("podman", "runc"),
    ("podman", "crun"),
    ("current-podman", "current-runc"),
    ("current-podman", "current-crun"),
]
# podman 5 rejects an update to a container that has no health check's timeout.
DETACHED = ("--detach", "--name=job", "--health-cmd=true", "--health-interval=disable")
HOOK_FILE = "/usr/share/containers/oci/hooks.d/zz-devhook.json"


class Podman:
    def __init__(self, machine, version="podman", runtime="runc", rootless=False, wired=True):
        self.machine = machine
        self.user = USER if rootless else None
        self.env = machine.add_user() if rootless else {"HOME": machine.scratch}
        self.env["PODMAN_IGNORE_CGROUPSV1_WARNING"] = "1"
        self.rootfs = machine.image("podman-image", self.user or 0)
        self.cgroup = f"devhook-test-{os.urandom(4).hex()}"
        program = runtime_path(machine, version)
        self.runtime = runtime_path(machine, runtime)
        self.argv = [program, "--storage-driver=vfs", f"--conmon={os.path.dirname(program)}/conmon"]
        machine.write("/etc/containers/containers.conf", CONFIG)
        if version == "current-podman":
            # It would otherwise read only the configuration in its own prefix.
            self.env["CONTAINERS_CONF"] = "/etc/containers/containers.conf"
            self.env["CONTAINERS_HELPER_BINARY_DIR"] = f"{os.path.dirname(program)}/../lib/podman"
        if wired:
            machine.write(HOOK_FILE, (REPO / "oci-hooks.d/zz-devhook.json").read_text())

    def install(self, by_path=False):
        self.machine.devhook("install", "podman", env=self.configure(by_path), check=True)
        return self

    def configure(self, by_path=False):
        """Names the runtime in containers.conf, as a real host does. Returns this podman's PATH."""
        name, path = os.path.basename(self.runtime), json.dumps(self.runtime)
        chosen = (
            f"runtime = {path}" if by_path else f'runtime = "{name}"\n[engine.runtimes]\n{name} = [{path}]'
        )
        self.env.pop("CONTAINERS_CONF", None)
        self.runtime, etc, programs = None, "/etc", SYSTEM_PATH
        if self.argv[0] != need("podman"):
            # conda-forge's reads only the configuration in its own prefix, which is in the checkout.
            own = f"{self.machine.repo}/{need_tool('current').relative_to(REPO)}"
            etc, programs = f"{own}/etc", f"{own}/bin:{SYSTEM_PATH}"
            script = 'cp -a "$0" /srv/work/podman-etc && mount --bind /srv/work/podman-etc "$0"'
            self.machine.run("sh", "-c", script, etc, check=True)
        self.machine.write(f"{etc}/containers/containers.conf", f"{CONFIG}{chosen}\n")
        return {"PATH": programs}

    def __call__(self, *arguments, check=False):
        argv = [*self.argv, *([f"--runtime={self.runtime}"] if self.runtime else []), *arguments]
        return self.machine.run(*argv, user=self.user, env=self.env, check=check)

    def run(self, *options, script=PROBE):
        cgroup = [] if self.user else [f"--cgroup-parent=/{self.cgroup}"]
        common = ["--network=host", "--volume=/sys:/sys:ro", "--cap-add=MKNOD", "--stop-timeout=0", *cgroup]
        return self("run", *common, *options, "--rootfs", self.rootfs, "sh", "-c", script)

    def close(self):
        self("rm", "--all", "--force")
        if self.user:
            self("system", "migrate")  # This ends the process that holds the user namespace.
        for _ in range(100):
            try:
                return remove_cgroups(self.cgroup)
            except OSError:
                time.sleep(0.1)  # conmon is still cleaning up.
        raise AssertionError(f"cgroup {self.cgroup} is still in use")
