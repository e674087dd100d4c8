"""A simulated machine that this process moves into, so that a start costs no more than its own programs."""

import contextlib
import os
import signal
import stat
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

from tests.support.crashes import crashes
from tests.support.driver import install_libraries, nvml_reports
from tests.support.machine import SimulatedMachine
from tests.support.syscalls import CLONE_NEWNS, checked, libc, unshare

from .cdi_specs import Specs
from .hosts import Directory, File, Link
from .judge import Outcome
from .launchers import Launchers
from .mishaps import Mishaps

PATIENCE_SECONDS = 60
CLONE_FS = 0x200
WATCHED = ("/dev", "/sys/class", "/sys/bus", "/sys/devices", "/proc/driver")
# The docs allow links in /dev/char. The others are not simulated.
UNWATCHED = ("/dev/char", "/dev/pts", "/sys/devices/system")


def enter_namespace(file):
    # A thread that shares its root with another, such as the machine's logger, cannot move.
    unshare(CLONE_FS)
    checked(libc.setns(file.fileno(), CLONE_NEWNS), "setns")


@contextlib.contextmanager
def rig_for(host, cgroup_version, library):
    with contextlib.ExitStack() as stack:
        machine = SimulatedMachine(host.simulated, cgroup_version)
        stack.callback(machine.close)
        # The judge looks for crashes, and so can say which start had one.
        machine.may_crash = True
        if any(device.instances for device in host.devices):
            install_libraries(machine)
        outside = stack.enter_context(open("/proc/self/ns/mnt"))
        stack.callback(os.chdir, os.getcwd())
        with open(f"/proc/{machine.holder.pid}/ns/mnt") as inside:
            enter_namespace(inside)
        stack.callback(enter_namespace, outside)
        yield Rig(machine, host, library)


def host_state():
    state = set(Path("/proc/self/mountinfo").read_text().splitlines())
    directories = list(WATCHED)
    while directories:
        for entry in os.scandir(directories.pop()):
            if entry.path in UNWATCHED:
                continue
            if entry.is_dir(follow_symlinks=False):
                directories.append(entry.path)
            if entry.path.startswith("/dev/"):
                found = entry.stat(follow_symlinks=False)
                state.add(f"{entry.path} {found.st_mode:o} {found.st_uid} {found.st_rdev} {found.st_ino}")
            else:
                state.add(entry.path)
    return state


def create(path, entry):
    if isinstance(entry, Link):
        os.symlink(entry.target, path)
    elif isinstance(entry, Directory):
        os.makedirs(path, exist_ok=True)
        os.chmod(path, 0o755)
    elif isinstance(entry, File):
        Path(path).write_text(entry.text)
        os.chmod(path, 0o644)
    else:
        os.mknod(path, stat.S_IFCHR, os.makedev(entry.major, entry.minor))
        os.chmod(path, entry.mode)


class Rig:
    def __init__(self, machine, host, library):
        self.machine, self.tree = machine, host.tree
        self.mishaps = Mishaps(machine, library)
        self.launchers = Launchers(machine, host)
        self.old_specs = Specs(machine)

    def lay_out(self, tree):
        for path in sorted((path for path in self.tree if tree.get(path) != self.tree[path]), reverse=True):
            (os.rmdir if isinstance(self.tree[path], Directory) else os.unlink)(path)
        for path in sorted(path for path in tree if self.tree.get(path) != tree[path]):
            create(path, tree[path])
        self.tree = tree

    def start(self, case):
        self.lay_out(case.tree)
        self.machine.set_policy(case.policy_text())
        self.tell_nvml(case)
        before = host_state()
        specs = Specs(self.machine) if case.has_fresh_specs else self.old_specs
        if unresolved := specs.unresolved(case):
            outcome = Outcome(1, "", specs.said, unresolved=unresolved)
        else:
            outcome = self.run_tasks(case, specs)
        # A crash of `devhook cdi` counts for each start that has its specs.
        of_specs = crashes(specs.said) if case.route == "cdi" else []
        outcome.log = "\n".join([self.machine.syslog.take(), *of_specs])
        self.lay_out(case.tree)
        after = host_state()
        outcome.host_changes = (
            *(f"lost {line}" for line in sorted(before - after)),
            *(f"gained {line}" for line in sorted(after - before)),
        )
        return outcome

    def tell_nvml(self, case):
        """The real library lists only the GPUs that the caller's cgroup allows."""
        allowed = {device.bdf for device in (case.step.tasks[0] if case.step else case.host.devices)}
        gpus = [gpu for gpu in case.host.simulated.nvml if gpu["bdf"] in allowed]
        nvml_reports(self.machine, SimpleNamespace(nvml=gpus))

    def run_tasks(self, case, specs):
        with self.launchers.tasks(case, specs) as (first, *others):
            with self.mishaps.ordered(case.failing_listing, case.departure):
                outcome = self.run(first, case.departure)
            outcome.later_tasks = tuple(self.run(task, None).stdout for task in others if not outcome.status)
        return outcome

    def run(self, command, departure):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(**command, **pipes, text=True, errors="replace", start_new_session=True)
        deadline, departed = time.monotonic() + PATIENCE_SECONDS, False
        while time.monotonic() < deadline:
            try:
                stdout, stderr = process.communicate(timeout=0.005 if departure and not departed else 1)
                return Outcome(process.returncode, stdout, stderr, departed)
            except subprocess.TimeoutExpired:
                if self.mishaps.paused():
                    self.lay_out(departure.applied_to(self.tree))
                    departed = True
                    self.mishaps.resume()
        os.killpg(process.pid, signal.SIGKILL)
        return Outcome(process.wait(), "", f"killed after {PATIENCE_SECONDS} seconds", departed)
