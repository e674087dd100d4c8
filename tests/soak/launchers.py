"""How each route starts a case's container. Each gives the arguments of `subprocess.Popen`."""

import contextlib
import copy
import os
from pathlib import Path

from tests.support.enroot import Enroot
from tests.support.machine import SYSTEM_PATH, USER
from tests.support.oci import Bundle

from .probe import SCRIPT
from .task_cgroups import task_cgroup

SHOWN_JOB = "/run/slurm-job"
SCONTROL = f'#!/bin/sh\n[ "$1" = notify ] || exec /bin/cat {SHOWN_JOB}\n'


class Launchers:
    def __init__(self, machine, host):
        self.machine, self.host = machine, host
        self.enroot = Enroot(machine)
        os.chown(machine.path(self.enroot.env["ENROOT_DATA_PATH"]), USER, USER)
        self.bundles = {}
        machine.write("/usr/local/sbin/scontrol", SCONTROL, 0o755)

    @contextlib.contextmanager
    def tasks(self, case, specs):
        """One command, or one for each task of a step."""
        if case.step:
            with contextlib.ExitStack() as stack:
                yield self.step_commands(case, stack)
        else:
            yield [self.enroot_command(case) if case.route == "enroot" else self.oci_command(case, specs)]

    def enroot_variables(self, case):
        restriction = {} if case.shares_dev else {"ENROOT_RESTRICT_DEV": "y"}
        return {"PATH": SYSTEM_PATH} | self.enroot.env | case.env | restriction

    def enroot_command(self, case):
        argv = self.enroot.command(SCRIPT, remap_root=case.remap_root)
        identity = {"user": USER, "group": USER, "extra_groups": []}
        return {"args": argv, "env": self.enroot_variables(case), **identity}

    def step_commands(self, case, stack):
        machine, step = self.machine, case.step
        machine.write("/etc/slurm/gres.conf", step.gres_conf())
        machine.write(SHOWN_JOB, step.shown_job() if step.controller_answers else "")
        # The stand-in for pyxis keeps a step's state there.
        for file in machine.path("/tmp").glob("pyxis.*"):
            file.unlink()
        image, commands = self.enroot.rootfs, []
        machine.write(f"{image}/etc/environment", "")
        user = ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups"]
        pyxis = ["sh", f"{machine.repo}/tests/standins/pyxis-task", image, "soak", SCRIPT]
        for task in step.tasks:
            denied = [case.host.tree[path] for path in sorted(step.denied_nodes(task))]
            numbers = [(node.major, node.minor) for node in denied]
            members = stack.enter_context(task_cgroup(machine.cgroup_version, numbers))
            join = ["/bin/sh", "-c", 'echo $$ >"$0" && exec "$@"', members]
            commands.append(
                {"args": join + user + pyxis, "env": self.enroot_variables(case) | step.variables()}
            )
        return commands

    def fresh_bundle(self, case):
        """Its root is kept from start to start, since making one is slow."""
        key = case.route, case.runtime
        if key not in self.bundles:
            bundle = Bundle(self.machine, case.runtime)
            self.bundles[key] = bundle.through_wrapper() if case.route == "wrapper" else bundle
        bundle = copy.deepcopy(self.bundles[key], {id(self.machine): self.machine})
        # What the wrapper noted of the last config would make one start depend on another.
        for file in Path(bundle.directory).iterdir():
            if file.is_file():
                file.unlink()
        return bundle

    def oci_command(self, case, specs):
        bundle = self.fresh_bundle(case).run_as(case.uid)
        bundle.process["env"] += [f"{name}={text}" for name, text in case.env.items()]
        if not case.has_hook:
            bundle.hooks = {}
        if case.pod:
            bundle.in_pod(case.pod.namespace)
            self.grant(bundle, case.pod.nodes)
            if case.pod.privileged:
                bundle.privileged()
        edits = specs.edits_for(case)
        for node in {node["path"]: node for each in edits for node in each["deviceNodes"]}.values():
            add_device(bundle, node)
        for hook in (dict(hook) for each in edits for hook in each["hooks"]):
            bundle.hooks.setdefault(hook.pop("hookName"), []).append(hook)
        return {"args": bundle.save(SCRIPT), "env": {"PATH": SYSTEM_PATH}}

    def grant(self, bundle, paths):
        """With the numbers that the nodes had before any fault."""
        for path in sorted(paths):
            node = self.host.tree[path]
            add_device(
                bundle, {"path": path, "major": node.major, "minor": node.minor, "fileMode": node.mode}
            )


def add_device(bundle, node):
    numbers = {"type": "c", "major": node["major"], "minor": node["minor"]}
    file = {key: node[key] for key in ("path", "fileMode", "uid", "gid") if key in node}
    bundle.linux.setdefault("devices", []).append(file | numbers)
    bundle.linux["resources"]["devices"].append({"allow": True, "access": "rw", **numbers})
