"""A machine with devhook installed: this one (in a guest), or a simulated host in a mount namespace."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from .crashes import Syslog, crashes
from .tools import BUILD, BUILDS, REPO, missing, need, need_root

PROGRAM = "/usr/lib/devhook/devhook"
GUARD = "/usr/libexec/devhook/oci-hook"
USER = 4242
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
APPLETS = (
    "sh",
    "ls",
    "cat",
    "stat",
    "mknod",
    "sleep",
    "true",
    "echo",
    "find",
    "grep",
    "touch",
    "id",
    "readlink",
)


def mount_sources(mountinfo):
    """Only each mount's source, since its paths can hold any name, such as the checkout's."""
    return {line.partition(" - ")[2].split(" ")[1] for line in mountinfo.splitlines()}


class Machine:
    root = Path("/")
    repo = str(REPO)
    python = sys.executable
    build = "source"
    enter = ()
    # A supplementary group for what runs as a user.
    extra_group = None
    # Otherwise any crash of devhook fails the test, whatever the test expects of the start.
    may_crash = False

    def __init__(self, scratch):
        self.scratch = str(scratch)
        self.background = []

    def path(self, path):
        return self.root / str(path).lstrip("/")

    def write(self, path, content, mode=0o644):
        file = self.path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.unlink(missing_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        file.chmod(mode)
        return str(path)

    def command(self, argv, user=None, env=None, cwd="/"):
        groups = f"--groups={self.extra_group}" if self.extra_group else "--clear-groups"
        identity = ["setpriv", f"--reuid={user}", f"--regid={user}", groups] if user else []
        variables = {"PATH": SYSTEM_PATH, **(env or {})}
        assignments = [f"{name}={value}" for name, value in variables.items() if value is not None]
        return [*self.enter, *identity, "env", "-i", "-C", str(cwd), *assignments, *map(str, argv)]

    def run(self, *argv, user=None, env=None, cwd="/", stdin="", check=False):
        command = self.command(argv, user, env, cwd)
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)
        assert not check or done.returncode == 0, f"{argv}: {done.stdout}{done.stderr}"
        assert self.may_crash or not crashes(done.stdout + done.stderr), done.stdout + done.stderr
        return done

    def spawn(self, *argv, user=None, env=None, cwd="/"):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.background.append(subprocess.Popen(self.command(argv, user, env, cwd), text=True, **pipes))
        return self.background[-1]

    def devhook(self, *arguments, **options):
        return self.run(PROGRAM, *arguments, **options)

    def json(self, *arguments, **options):
        return json.loads(self.devhook(*arguments, "--json", **options).stdout)

    def set_policy(self, text):
        self.write("/etc/devhook/policy.toml", text)

    def install(self):
        """The shipped hook files, in front of the checkout's code or the packaged build."""
        if self.build == "source":
            for program, main in ((PROGRAM, "main"), (f"{PROGRAM}-runtime", "runtime_main")):
                self.write(program, f"#!{self.python} -I\nfrom devhook.main import {main}\n{main}()\n", 0o755)
        self.write(GUARD, (REPO / "oci-hooks.d/oci-hook").read_text(), 0o755)

    def image(self, name="image", owner=0):
        """A root filesystem of busybox."""
        top = self.path(f"{self.scratch}/{name}")
        for directory in ("bin", "etc", "dev", "proc", "sys", "tmp"):
            (top / directory).mkdir(parents=True)
        shutil.copy(need("busybox"), top / "bin/busybox")
        for applet in APPLETS:
            (top / "bin" / applet).symlink_to("busybox")
        for path in (top, *top.rglob("*")):
            os.lchown(path, owner, owner)
        return f"{self.scratch}/{name}"

    def close(self):
        for process in self.background:
            process.stdin.close()
            try:
                process.wait(0 if process.poll() is not None else 10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            process.stdout.close()


class SimulatedMachine(Machine):
    repo = "/srv/repo"
    python = "/srv/venv/bin/python"

    def __init__(self, host, cgroup_version=None, build=None):
        super().__init__("/srv/work")
        need_root()
        self.build = build or BUILD
        assert self.build in BUILDS, f"the build is one of {BUILDS}, not {self.build!r}"
        assert self.build == "source" or (REPO / "dist/devhook/devhook").exists(), "run `make bundle` first"
        native = 2 if os.path.exists("/sys/fs/cgroup/cgroup.controllers") else 1
        if cgroup_version == 1 and native == 2:
            missing("a machine with cgroup v1")
        self.cgroup_version = cgroup_version or native
        argv = ["unshare", "--mount", "--propagation=private", sys.executable, "-m", "tests.support.stage"]
        self.holder = subprocess.Popen(
            argv, cwd=REPO, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        order = {
            "snapshot": host.snapshot(),
            "cgroup_version": self.cgroup_version,
            "repo": str(REPO),
            "build": self.build,
        }
        print(json.dumps(order), file=self.holder.stdin, flush=True)
        assert self.holder.stdout.readline() == "ready\n"
        self.root = Path(f"/proc/{self.holder.pid}/root")
        self.enter = ("nsenter", f"--mount=/proc/{self.holder.pid}/ns/mnt")
        self.syslog = Syslog(self.path("/dev/log"))
        self.path(self.scratch).mkdir()
        self.path(self.scratch).chmod(0o1777)
        self.install()

    def add_user(self):
        """An unprivileged account that can run rootless containers. Returns its environment."""
        home, runtime = f"{self.scratch}/home", f"/run/user/{USER}"
        lines = {"passwd": f"tester:x:{USER}:{USER}::{home}:/bin/sh", "group": f"tester:x:{USER}:"}
        env = {"HOME": home, "XDG_RUNTIME_DIR": runtime}
        if self.path(home).exists():
            return env
        for name, line in (lines | dict.fromkeys(("subuid", "subgid"), "tester:3000000:65536")).items():
            with self.path(f"/etc/{name}").open("a") as file:
                print(line, file=file)
        for directory in (home, runtime):
            self.path(directory).mkdir(parents=True)
            self.path(directory).chmod(0o700)
            os.chown(self.path(directory), USER, USER)
        return env

    def state(self):
        """All that a start must leave as it found it."""
        listing = self.run(
            "find", "/dev", "/sys/class", "-xdev", "-printf", "%p %y %m %U %i\n", check=True
        ).stdout
        return sorted(listing.splitlines()), Path(f"/proc/{self.holder.pid}/mountinfo").read_text()

    def close(self):
        super().close()
        logged = self.syslog.take()
        self.syslog.close()
        self.holder.communicate()
        assert self.may_crash or not crashes(logged), logged
