"""`make bench`: the bundle doing its whole job, in multiples of a bare Python start.

Each host's cases take turns, round after round, so that a slow moment costs them all alike.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from devhook.samples.builder import SimulatedHost
from tests.support.machine import GUARD, USER, SimulatedMachine
from tests.support.oci import Bundle
from tests.support.tools import REPO

BASELINE = "python3 -I -S -c pass"
HOOK = "/etc/enroot/hooks.d/99-devhook.sh"


def machine_with(adapters, cgroup_version=None):
    host = SimulatedHost()
    for number in range(adapters):
        host.mellanox(f"{number // 256:04x}:{number % 256:02x}:00.0")
    for node in host.nodes.values():
        node["mode"] = 0o666  # So that an unprivileged job gets umad and issm too.
    machine = SimulatedMachine(host, cgroup_version, "packaged")
    machine.add_user()
    machine.write(HOOK, (REPO / "enroot/hooks.d/99-devhook.sh").read_text(), 0o755)
    return machine


def enroot_cases(machine, requests):
    rootfs = machine.image("job", USER)
    hooks = {"": (HOOK, {})}
    if enroot := shutil.which("enroot"):
        prefix = Path(enroot).parents[1]
        env = {"ENROOT_LIBRARY_PATH": f"{prefix}/lib/enroot", "PATH": f"{prefix}/bin:/usr/bin:/bin"}
        stock = (f"{top}/etc/enroot/hooks.d/99-mellanox.sh" for top in (prefix, ""))
        if active := [path for path in stock if os.access(path, os.X_OK)]:
            hooks[" (stock hook)"] = (active[0], env)
    cases = {}
    for name, value in requests.items():
        environ = machine.write(
            f"/srv/work/{len(cases)}.env", f"MELLANOX_VISIBLE_DEVICES={value}\n" * bool(value)
        )
        for suffix, (hook, env) in hooks.items():
            variables = {"ENROOT_ROOTFS": rootfs, "ENROOT_ENVIRON": environ, **env}
            cases[f"enroot, {name}{suffix}"] = {"argv": [hook], "env": variables, "enroot": True}
    return cases


def oci_cases(machine):
    asking, plain, silent = (Bundle(machine, **env) for env in ({"MELLANOX_VISIBLE_DEVICES": "all"}, {}, {}))
    plain.hooks = {}
    silent.save()
    name = f"OCI, 8 of 8, cgroup v{machine.cgroup_version}, added to runc run"
    return {
        "OCI, nothing requested": {"argv": [GUARD], "cwd": silent.directory},
        "runc run": {"argv": plain.save("true")},
        name: {"argv": asking.save("true"), "less": "runc run"},
    }


def measure(machine, cases, rounds):
    cases = {BASELINE: {"argv": ["/usr/bin/python3", "-I", "-S", "-c", "pass"]}, **cases}
    order = json.dumps({"cases": cases, "rounds": rounds, "user": USER})
    timer = machine.command([machine.python, "-m", "tests.support.timer"], cwd=machine.repo)
    try:
        runs = json.loads(
            subprocess.run(timer, input=order, stdout=subprocess.PIPE, text=True, check=True).stdout
        )
    finally:
        machine.close()
    medians = {name: statistics.median(result["seconds"]) for name, result in runs.items()}
    for name, case in cases.items():
        seconds = medians[name] - medians.get(case.get("less"), 0)
        memory = f"{runs[name]['kib'] * 1024 / 1e6:.1f}" if case.get("enroot") else "-"
        print(f"{name:48}{seconds * 1000:9.1f}{seconds / medians[BASELINE]:10.2f}{memory:>9}", flush=True)
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    rounds = parser.parse_args().rounds
    if os.geteuid() != 0:
        sys.exit("The benchmark starts real containers on simulated hosts, and so needs root.")
    print(f"{'case':48}{'ms':>9}{'multiple':>10}{'peak MB':>9}")
    machine = machine_with(8)
    native = machine.cgroup_version
    requests = {"nothing requested": "", "1 of 8": "3", "8 of 8": "all"}
    measure(machine, enroot_cases(machine, requests) | oci_cases(machine), rounds)
    if native == 1:
        machine = machine_with(8, cgroup_version=2)
        measure(machine, oci_cases(machine), rounds)
    for count, share in ((128, 4), (1280, 12)):
        machine = machine_with(count)
        cases = enroot_cases(machine, {f"1 of {count}": "3", f"{count} of {count}": "all"})
        measure(
            machine, {n: c for n, c in cases.items() if count < 1000 or "stock" not in n}, rounds // share + 1
        )


if __name__ == "__main__":
    main()
