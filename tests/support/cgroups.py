"""cgroups of a test's own, on v1, for daemons that make more below them."""

import os
from pathlib import Path

from .waiting import eventually


def own_cgroups():
    """This process's place in each v1 hierarchy, by the options that mount it."""
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {controller: path for _, controller, path in rows if controller}


def make_cgroup(cleanup, controller):
    parent = f"/sys/fs/cgroup/{controller.removeprefix('name=')}{own_cgroups()[controller]}"
    cgroup = Path(parent, f"devhook-test-{os.urandom(4).hex()}")
    cgroup.mkdir()
    cleanup.callback(remove_cgroup, cgroup)
    # A cpuset takes no process until it has these.
    for name in ("cpuset.cpus", "cpuset.mems") if controller == "cpuset" else ():
        (cgroup / name).write_text((cgroup.parent / name).read_text())
    return cgroup


def remove_cgroup(top):
    eventually(lambda: not any(file.read_text() for file in top.rglob("tasks")), f"{top} to empty")
    for directory, _, _ in os.walk(top, topdown=False):
        os.rmdir(directory)
