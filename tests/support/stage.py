"""Turns the private mount namespace that it is run in into a simulated host, and holds it open.

Reads one line of JSON, prints "ready", and ends when its standard input closes.
"""

import json
import os
import shutil
import stat
import sys
import sysconfig
from pathlib import Path

from .syscalls import MNT_DETACH, MS_BIND, MS_REC, libc, mount

PLAIN_NODES = {
    "null": (1, 3),
    "zero": (1, 5),
    "full": (1, 7),
    "random": (1, 8),
    "urandom": (1, 9),
    "tty": (5, 0),
}


def put(kind, target, source=None, flags=0, options=""):
    os.makedirs(target, exist_ok=True)
    mount(str(source or kind), target, kind, flags, options)


def tmpfs(target, mode="755"):
    put("tmpfs", target, options=f"mode={mode}")


def bind(source, target):
    put("", target, source, MS_BIND | MS_REC)


def overlay(source, target):
    """Shows `source` at `target`, and keeps what is written there in this namespace."""
    upper, work = (f"/srv/real/{os.path.basename(target)}-{part}" for part in ("upper", "work"))
    os.mkdir(upper, 0o755), os.mkdir(work)
    put("overlay", target, options=f"lowerdir={source},upperdir={upper},workdir={work}")


def make_python(repo):
    """The checkout and its environment, where any user can read them wherever they were cloned."""
    bind(repo, "/srv/repo")
    bind(sysconfig.get_path("purelib"), "/srv/site")
    site = Path(sysconfig.get_path("purelib", vars={"base": "/srv/venv"}))
    site.mkdir(parents=True)
    (site / "paths.pth").write_text("/srv/repo/hook\n/srv/site\n")
    python = Path(sys.executable).resolve()
    Path("/srv/venv/pyvenv.cfg").write_text(f"home = {python.parent}\n")
    os.mkdir("/srv/venv/bin")
    os.symlink(python, "/srv/venv/bin/python")


def open_way_to(repo):
    """conda-forge's programs look for their libraries under the checkout's own path, as any user."""
    for directory in reversed(Path(repo).parents):
        if directory.exists() and not directory.stat().st_mode & stat.S_IXOTH:
            tmpfs(str(directory))
    if not os.path.exists(repo):
        bind("/srv/repo", repo)


def replace_system_directories(cgroup_version):
    # A user namespace may mount proc and sysfs only while an uncovered one exists somewhere.
    put("proc", "/srv/real/proc")
    put("sysfs", "/srv/real/sys")
    bind("/sys/fs/cgroup", "/srv/real/cgroup")
    for directory in ("/etc", "/usr"):
        overlay(directory, directory)
    for directory in ("/sys", "/dev"):
        libc.umount2(directory.encode(), MNT_DETACH)
    for directory in ("/sys", "/dev", "/run", "/var/lib", "/proc/driver"):
        tmpfs(directory)
    for directory in ("/tmp", "/var/tmp", "/dev/shm", "/run/lock"):
        tmpfs(directory, "1777")
    for directory in ("/etc/devhook", "/etc/enroot", "/etc/nvidia-container-runtime"):
        shutil.rmtree(directory, ignore_errors=True)
    for directory in ("/sys/devices/system", "/sys/kernel/mm"):
        bind(f"/srv/real{directory}", directory)
    if cgroup_version == 2:
        put("cgroup2", "/sys/fs/cgroup")
    else:
        bind("/srv/real/cgroup", "/sys/fs/cgroup")
        # crun rejects the hybrid layout.
        if libc.umount2(b"/sys/fs/cgroup/unified", MNT_DETACH) == 0:
            libc.umount2(b"/srv/real/cgroup/unified", MNT_DETACH)
    for name, numbers in PLAIN_NODES.items():
        os.mknod(f"/dev/{name}", stat.S_IFCHR | 0o666, os.makedev(*numbers))
    put("devpts", "/dev/pts", options="newinstance,ptmxmode=666")
    os.mkdir("/dev/mqueue")
    for name, target in {
        "ptmx": "pts/ptmx",
        "fd": "/proc/self/fd",
        "stdin": "fd/0",
        "stderr": "fd/2",
    }.items():
        os.symlink(target, f"/dev/{name}")


def lay_out(snapshot):
    def parent_made(path):
        os.makedirs(os.path.dirname(path), 0o755, exist_ok=True)
        return path

    for path in snapshot["directories"]:
        os.makedirs(path, 0o755, exist_ok=True)
    for path, text in snapshot["files"].items():
        written = "/srv/real/devices" if path == "/proc/devices" else parent_made(path)
        Path(written).write_text(text)
        os.chmod(written, 0o644)
        if written != path:
            mount(written, path, flags=MS_BIND)
    for path, target in snapshot["links"].items():
        os.symlink(target, parent_made(path))
    for path, node in snapshot["nodes"].items():
        os.mknod(parent_made(path), stat.S_IFCHR | node["mode"], os.makedev(node["major"], node["minor"]))
        os.chown(path, node["uid"], node["gid"])


if __name__ == "__main__":
    assert os.readlink("/proc/self/ns/mnt") != os.readlink(f"/proc/{os.getppid()}/ns/mnt")
    order = json.loads(sys.stdin.readline())
    os.umask(0)
    tmpfs("/srv")
    make_python(order["repo"])
    replace_system_directories(order["cgroup_version"])
    open_way_to(order["repo"])
    if order["build"] == "packaged":
        overlay("/srv/repo/dist/devhook", "/usr/lib/devhook")
    lay_out(order["snapshot"])
    print("ready", flush=True)
    sys.stdin.read()
