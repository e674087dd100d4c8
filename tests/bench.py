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

from devhook.samples import gpu_node
from devhook.samples.builder import SimulatedHost
from tests.support.driver import install_libraries
from tests.support.machine import GUARD, USER, SimulatedMachine
from tests.support.oci import Bundle
from tests.support.tools import REPO
from tests.support.verbs import add_verbs

BASELINE = "python3 -I -S -c pass"
HOOK = "/etc/enroot/hooks.d/99-devhook.sh"
GPU_REQUEST = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}
# These leave the job as it is without a policy, so that the difference is the cost of reading one.
POLICY = """\
deny = ["0000:ff:00.0"]

[rdma]
port_down = "refuse"

[expect]
mellanox = 8
"""


def host_with(adapters):
    host = SimulatedHost()
    for number in range(adapters):
        host.mellanox(f"{number // 256:04x}:{number % 256:02x}:00.0")
    return host


def machine_for(host, cgroup_version=None):
    for node in host.nodes.values():
        node["mode"] = 0o666  # So that an unprivileged job gets umad and issm too.
    machine = SimulatedMachine(host, cgroup_version, "packaged")
    machine.add_user()
    machine.write(HOOK, (REPO / "enroot/hooks.d/99-devhook.sh").read_text(), 0o755)
    return machine


def fill_image(machine, rootfs):
    """Adds what a healthy job's image has beside busybox. Every measured image comes through here."""
    add_verbs(machine, rootfs)


def enroot_case(machine, request):
    name = f"job-{os.urandom(4).hex()}"
    rootfs = machine.image(name)
    fill_image(machine, rootfs)
    machine.run("chown", "-hR", f"{USER}:{USER}", rootfs, check=True)
    environ = machine.write(f"{rootfs}.env", "".join(f"{key}={value}\n" for key, value in request.items()))
    return {"argv": [HOOK], "env": {"ENROOT_ROOTFS": rootfs, "ENROOT_ENVIRON": environ}, "enroot": True}


def oci_bundle(machine, request):
    bundle = Bundle(machine, **request)
    fill_image(machine, bundle.rootfs)
    return bundle


def with_stock_hook(case):
    """The same job under enroot's own hook, or None where enroot is not installed."""
    if enroot := shutil.which("enroot"):
        prefix = Path(enroot).parents[1]
        env = {"ENROOT_LIBRARY_PATH": f"{prefix}/lib/enroot", "PATH": f"{prefix}/bin:/usr/bin:/bin"}
        for hook in (f"{top}/etc/enroot/hooks.d/99-mellanox.sh" for top in (prefix, "")):
            if os.access(hook, os.X_OK):
                return case | {"argv": [hook], "env": case["env"] | env}
    return None


def enroot_cases(machine, requests):
    cases = {}
    for name, value in requests.items():
        case = enroot_case(machine, {"MELLANOX_VISIBLE_DEVICES": value} if value else {})
        cases[f"enroot, {name}"] = case
        if stock := with_stock_hook(case):
            cases[f"enroot, {name} (stock hook)"] = stock
    return cases


def policy_cases(machine, cases, name):
    """Only this case's mount namespace has the policy, so it can take turns with the others."""
    machine.path("/etc/devhook").mkdir()
    machine.write("/srv/work/with-policy/policy.toml", POLICY)
    binds = {"/etc/devhook": "/srv/work/with-policy"}
    return {f"{name}, added by a policy": cases[name] | {"binds": binds, "less": name}}


def oci_cases(machine, name, request):
    asking, plain = oci_bundle(machine, request), oci_bundle(machine, {})
    plain.hooks = {}
    name = f"OCI, {name}, cgroup v{machine.cgroup_version}, added to runc run"
    return {"runc run": {"argv": plain.save("true")}, name: {"argv": asking.save("true"), "less": "runc run"}}


def guard_cases(machine):
    silent = oci_bundle(machine, {})
    silent.save("true")
    return {"OCI, nothing requested": {"argv": [GUARD], "cwd": silent.directory}}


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
        print(f"{name:58}{seconds * 1000:9.1f}{seconds / medians[BASELINE]:10.2f}{memory:>9}")
    for warning in sorted({line for result in runs.values() for line in result["stderr"].splitlines()}):
        print(f"  Measured with this on stderr: {warning}")
    print(flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    rounds = parser.parse_args().rounds
    if os.geteuid() != 0:
        sys.exit("The benchmark starts real containers on simulated hosts, and so needs root.")
    print(f"{'case':58}{'ms':>9}{'multiple':>10}{'peak MB':>9}")
    machine = machine_for(host_with(8))
    native = machine.cgroup_version
    every_adapter = {"MELLANOX_VISIBLE_DEVICES": "all"}
    cases = enroot_cases(machine, {"nothing requested": "", "1 of 8": "3", "8 of 8": "all"})
    cases |= policy_cases(machine, cases, "enroot, 8 of 8")
    measure(machine, cases | guard_cases(machine) | oci_cases(machine, "8 of 8", every_adapter), rounds)
    if native == 1:
        machine = machine_for(host_with(8), cgroup_version=2)
        measure(machine, guard_cases(machine) | oci_cases(machine, "8 of 8", every_adapter), rounds)
    machine = machine_for(gpu_node())
    install_libraries(machine)
    cases = {"enroot, 4 GPUs with libraries": enroot_case(machine, GPU_REQUEST)}
    measure(machine, cases | oci_cases(machine, "4 GPUs with libraries", GPU_REQUEST), rounds)
    for count, share in ((128, 4), (1280, 12)):
        machine = machine_for(host_with(count))
        cases = enroot_cases(machine, {f"1 of {count}": "3", f"{count} of {count}": "all"})
        measure(
            machine, {n: c for n, c in cases.items() if count < 1000 or "stock" not in n}, rounds // share + 1
        )


if __name__ == "__main__":
    main()
