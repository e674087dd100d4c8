"""Times commands for the benchmark, inside a simulated machine. An enroot hook gets what enroot gives it."""

import contextlib
import json
import os
import resource
import subprocess
import sys
import time
import traceback
from pathlib import Path

from . import syscalls

PR_SET_DUMPABLE = 4


def run_in_child(function):
    """For work that changes its process for good. The result comes back as JSON."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writing, json.dumps(function()).encode())
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        result = pipe.read()
    assert os.waitpid(child, 0)[1] == 0
    return json.loads(result)


def enter_job(user, rootfs):
    """Unprivileged, with root remapped, and with a /dev of its own, so that each node takes a mount."""
    os.setgroups([])
    os.setresgid(user, user, user)
    os.setresuid(user, user, user)
    syscalls.libc.prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)
    syscalls.unshare(syscalls.CLONE_NEWUSER | syscalls.CLONE_NEWNS)
    for name, text in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {user} 1")):
        Path("/proc/self", name).write_text(text)
    for source, target in ((rootfs, rootfs), *((top, rootfs + top) for top in ("/sys", "/proc"))):
        syscalls.mount(source, target, flags=syscalls.MS_BIND | syscalls.MS_REC)
    syscalls.mount("tmpfs", f"{rootfs}/dev", "tmpfs")


def run_once(case, user, prefix=()):
    env = {"PATH": "/usr/sbin:/usr/bin", **case.get("env", {})}
    if case.get("enroot"):
        enter_job(user, env["ENROOT_ROOTFS"])
        env["ENROOT_PID"] = str(os.getpid())
        for target, source in case.get("binds", {}).items():
            syscalls.mount(source, target, flags=syscalls.MS_BIND)
    if "prepare" in case:
        subprocess.run(case["prepare"], check=True)
    os.chdir(case.get("cwd", "/"))
    argv = [*prefix, *case["argv"]]
    said = os.memfd_create("stderr")
    given, giving = os.pipe()
    os.write(giving, case.get("stdin", "").encode())
    os.close(giving)
    streams = [(os.POSIX_SPAWN_DUP2, given, 0), (os.POSIX_SPAWN_DUP2, said, 2)]
    streams.append((os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0))
    started = time.perf_counter()
    _, status = os.waitpid(os.posix_spawn(argv[0], argv, env, file_actions=streams), 0)
    seconds = time.perf_counter() - started
    stderr = os.pread(said, 4096, 0).decode(errors="replace")
    assert status == 0, (argv, stderr)
    return {"seconds": seconds, "stderr": stderr}


def first_run(case, user):
    """Warms the caches, and gives the peak memory and any warnings."""
    # By way of a small program, because a child's peak starts at that of the process that forks it.
    report = Path(f"/tmp/peak-{os.urandom(4).hex()}")
    run = run_in_child(lambda: run_once(case, user, ["/usr/bin/time", "-f", "%M", "-o", str(report)]))
    return {"kib": int(report.read_text()), "stderr": run["stderr"], "seconds": []}


if __name__ == "__main__":
    order = json.load(sys.stdin)
    # As on a healthy node. Without CAP_SYS_RESOURCE the limit stays, and the benchmark shows the warning.
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    results = {name: first_run(case, order["user"]) for name, case in order["cases"].items()}
    for _ in range(order["rounds"]):
        for name, case in order["cases"].items():
            run = run_in_child(lambda case=case: run_once(case, order["user"]))
            results[name]["seconds"].append(run["seconds"])
    json.dump(results, sys.stdout)
