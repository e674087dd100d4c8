"""`make bench`: the packaged build doing its whole job, in multiples of a bare Python start.

Each host's cases take turns, round after round, so that a slow moment costs them all alike.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
import zlib
from base64 import b64decode, b64encode
from functools import partial
from pathlib import Path

from devhook.install.guards import agents_guard
from devhook.oci.notes import Note
from devhook.oci.spec_entries import agents_hook
from devhook.samples.builder import SimulatedHost
from tests.cuda.hosts import install_driver, node
from tests.cuda.jobs import Job
from tests.support.apptainer import Apptainer
from tests.support.busy_node import add_ended_jobs, add_histories
from tests.support.images import SITE, Tree
from tests.support.machine import GUARD, PROGRAM, SYSTEM_PATH, USER, SimulatedMachine
from tests.support.oci import Bundle
from tests.support.probed import furnish, stand_in
from tests.support.routes import plugin_nodes
from tests.support.server import Node, server
from tests.support.slurm_manual import manuals_files
from tests.support.tools import REPO, TOOLS
from tests.support.verbs import add_verbs

BASELINE = "python3 -I -S -c pass"
HOOK = "/etc/enroot/hooks.d/99-devhook.sh"
# As NVIDIA's images set them. This CUDA is newer than the driver, so the image's compat libraries are used.
GPU_REQUEST = {
    "NVIDIA_VISIBLE_DEVICES": "all",
    "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
    "NVIDIA_REQUIRE_CUDA": "cuda>=13.2 brand=tesla,driver>=535,driver<536",
}
IMAGE_ENV = {
    "PATH": f"/usr/local/nvidia/bin:/usr/local/cuda/bin:{SYSTEM_PATH}",
    "LD_LIBRARY_PATH": "/usr/local/nvidia/lib:/usr/local/nvidia/lib64:/usr/local/cuda/lib64",
    "CUDA_VERSION": "12.2.2",
    "NCCL_VERSION": "2.21.5",
}
# With these, every check of a job has something to read.
TRAINING = {
    **dict.fromkeys(("NVIDIA_VISIBLE_DEVICES", "RDMA_VISIBLE_DEVICES"), "all"),
    **{"NCCL_IB_HCA": "mlx5", "NCCL_SOCKET_IFNAME": "^docker", "CUDA_VISIBLE_DEVICES": "0,1,2,3"},
}
GPU_CASE = "4 GPUs, compat, policy"
GPU_TOOLS = ("nvidia-driver", "cuda-compat", "el8")
# These leave the job as it is without a policy, so that the difference is the cost of reading one.
POLICY = """\
deny = ["0000:ff:00.0"]

[checks]
port-down = "refuse"

[expect]
{family} = {count}
"""


def host_with(adapters):
    host = SimulatedHost()
    for number in range(adapters):
        host.mellanox(f"{number // 256:04x}:{number % 256:02x}:00.0")
    return host


def machine_for(host, cgroup_version=None):
    for each in host.nodes.values():
        each["mode"] = 0o666  # So that an unprivileged job gets umad and issm too.
    machine = SimulatedMachine(host, cgroup_version, "packaged")
    machine.add_user()
    machine.write(HOOK, (REPO / "enroot/hooks.d/99-devhook.sh").read_text(), 0o755)
    return machine


def enroot_case(machine, rootfs, request):
    machine.run("chown", "-hR", f"{USER}:{USER}", rootfs, check=True)
    lines = (f"{key}={value}\n" for key, value in (IMAGE_ENV | request).items())
    environ = machine.write(f"{rootfs}.env", "".join(lines))
    return {"argv": [HOOK], "env": {"ENROOT_ROOTFS": rootfs, "ENROOT_ENVIRON": environ}, "enroot": True}


def with_pytorch(bundle):
    """Gives its image the layout of a PyTorch one: 900 more libraries, a loader's cache, and 400 packages."""
    tree = Tree(bundle.machine.path(bundle.rootfs)).toolkit("12.2").torch(cuda="12.2")
    for number in range(900):
        tree.library(f"lib{number:03x}.so.1")
    for name in (f"package{number}" for number in range(400)):
        tree.wheel(f"{name}-1.0").write(f"{SITE}/{name}/__init__.py")
    bundle.machine.run("ldconfig", "-X", "-r", bundle.rootfs, check=True)
    bundle.process["env"] += [f"{name}={value}" for name, value in IMAGE_ENV.items()]
    return bundle


def verbs_bundle(machine):
    bundle = Bundle(machine)
    add_verbs(machine, bundle.rootfs)
    return with_pytorch(bundle)


def cuda_bundle(machine, with_compat=True):
    job = Job(machine)
    with_pytorch(job.bundle)
    if with_compat:
        job.add_compat()
    return job.bundle


def training_bundle(machine):
    bundle = cuda_bundle(machine, with_compat=False)
    add_verbs(machine, bundle.rootfs)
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
        request = {"MELLANOX_VISIBLE_DEVICES": value} if value else {}
        case = enroot_case(machine, verbs_bundle(machine).rootfs, request)
        cases[f"enroot, {name}"] = case
        if stock := with_stock_hook(case):
            cases[f"enroot, {name} (stock hook)"] = stock
    return cases


def watched(machine, cases):
    """The same cases with the monitor's record, as after a default install. The others find none."""
    machine.run(
        "sh",
        "-c",
        f"{PROGRAM} monitor --once && mv /run/devhook /srv/work/watched && mkdir /run/devhook",
        check=True,
    )
    record = machine.path("/srv/work/watched/health.json")
    # This process stands in for a monitor that idles, and `touch` for its pulse.
    record.write_text(json.dumps(json.loads(record.read_text()) | {"pid": os.getpid()}))
    more = {
        "binds": {"/run/devhook": "/srv/work/watched"},
        "prepare": ["touch", "/srv/work/watched/health.json"],
    }
    os.chown(record, USER, USER)
    return {
        f"{name}, with a monitor": case | more
        for name, case in cases.items()
        if " of " in name and "stock" not in name
    }


def policy_cases(machine, cases, name):
    """Only this case's mount namespace has the policy, so it can take turns with the others."""
    machine.path("/etc/devhook").mkdir()
    machine.write("/srv/work/with-policy/policy.toml", POLICY.format(family="mellanox", count=8))
    binds = {"/etc/devhook": "/srv/work/with-policy"}
    return {f"{name}, added by a policy": cases[name] | {"binds": binds, "less": name}}


def oci_cases(machine, name, request, make_bundle=verbs_bundle):
    asking, plain = make_bundle(machine), make_bundle(machine)
    asking.process["env"] += [f"{key}={value}" for key, value in request.items()]
    plain.hooks = {}
    name = f"OCI, {name}, cgroup v{machine.cgroup_version}, added to runc run"
    return {"runc run": {"argv": plain.save("true")}, name: {"argv": asking.save("true"), "less": "runc run"}}


def guard_cases(machine):
    silent = verbs_bundle(machine)
    silent.save("true")
    state = {
        "ociVersion": "1.0.2",
        "id": silent.name,
        "status": "creating",
        "pid": 12345,
        "bundle": silent.directory,
    }
    case = {"cwd": silent.directory, "stdin": json.dumps(state)}
    guard = machine.write(
        "/srv/work/agent-hook", agents_guard([PROGRAM], machine.write("/tmp/chart.json", "{}"))
    )
    return {
        "OCI, nothing requested": case | {"argv": [GUARD]},
        "the agent's hook, nothing requested": case | {"argv": agents_hook(guard)["args"]},
    }


def podman_cases(machine):
    """What the script in front of podman's runtime adds to a call. /bin/true stands in for the runtime."""
    machine.write("/etc/containers/containers.conf", '[engine.runtimes]\ncrun = ["/bin/true"]\n')
    machine.devhook("install", "podman", check=True)
    Note(str(machine.path("/run/devhook/notes")), "served").write(os.getpid())
    resources = machine.write("/tmp/resources.json", json.dumps({"devices": [{"allow": False}]}))
    (bundle := verbs_bundle(machine)).save("true")
    calls = {
        "a call that is only passed on": ["start", "other"],
        "create of a container that is not tested": ["create", "--bundle", bundle.directory, "other"],
        "update of a container with devices": ["update", f"--resources={resources}", "served"],
    }
    script = "/usr/local/libexec/devhook/podman-crun"
    cases = {f"podman, {name}": {"argv": [script, *call], "less": "true"} for name, call in calls.items()}
    passed_on = {
        "argv": [f"{PROGRAM}-runtime", "--devhook-runtime=/bin/true", "state", "other"],
        "less": "true",
    }
    return {"true": {"argv": ["/bin/true"]}, "wrapper, a call that is only passed on": passed_on} | cases


def wrapper_cases(machine):
    bundle = verbs_bundle(machine).through_wrapper()
    bundle.process["env"].append("MELLANOX_VISIBLE_DEVICES=all")
    return {"wrapper, 8 of 8, added to runc run": {"argv": bundle.save("true"), "less": "runc run"}}


def command_cases(machine, count):
    """Every command that ends by itself, on a healthy node with one refusal on record."""
    Bundle(machine, MELLANOX_VISIBLE_DEVICES="none-such").run()
    machine.devhook("install", "enroot", check=True)
    bundle = verbs_bundle(machine)
    bundle.process["env"].append("MELLANOX_VISIBLE_DEVICES=3")
    bundle.save("true")
    state = machine.write(
        f"{bundle.directory}/state.json", json.dumps({"id": "x", "bundle": bundle.directory})
    )
    commands = {
        **{name: [name] for name in ("--version", "list", "ps", "why", "check", "metrics", "snapshot")},
        "plan": ["plan", "MELLANOX_VISIBLE_DEVICES=3"],
        "prestart --dry-run": ["prestart", "--dry-run", "--state", state],
        "doctor": ["doctor", "--engine=enroot"],
        "doctor, without the wiring": ["doctor", "--engine=none"],
        "slurm prolog": ["slurm", "prolog"],
        "slurm health": ["slurm", "health", "--no-drain"],
        "cdi": ["cdi", "--output=/run/cdi"],
        "install": ["install", "enroot", "--dry-run"],
        "schema": ["schema", "policy"],
        "compare --emit": ["compare", "--emit"],
        "monitor --once": ["monitor", "--once"],
    }
    for name, text in manuals_files().items():
        machine.write(f"/etc/slurm/{name}", text)
    commands["doctor, with Slurm"] = ["doctor", "--engine=slurm", "--engine=enroot"]
    return {f"{name}, {count} adapters": {"argv": [PROGRAM, *argv]} for name, argv in commands.items()}


def history_cases(machine):
    add_histories(machine, 100)
    cases = {"why ID, 100 users' histories": {"argv": [PROGRAM, "why", "job-5050-7"]}}
    cases["why, 100 users' histories"] = {"argv": [PROGRAM, "why"]}
    for jobs in (200, 2000):
        add_ended_jobs(machine, jobs, f"/srv/work/{jobs}")
        # It sweeps them.
        prepare = ["cp", "-r", f"/srv/work/{jobs}/grants", "/run/devhook/"]
        cases[f"ps, {jobs} ended jobs"] = {"argv": [PROGRAM, "ps"], "prepare": prepare}
    machine.path("/run/devhook").mkdir(exist_ok=True)
    return cases


def slurm_cases(machine, case):
    """The way of a warning to a job's output. A script stands in for scontrol."""
    machine.write("/usr/bin/scontrol", '#!/bin/sh\n[ "$2" = 1 ] || exec sleep 60\n', 0o755)
    log = machine.write("/run/pyxis.log", "", 0o666)
    case = case | {
        "argv": ["/bin/sh", "-c", f"exec {HOOK} 2>{log}"],
        "env": case["env"] | {"NCCL_IB_HCA": "x"},
    }
    jobs = {
        "the controller answers at once": {"SLURM_JOB_ID": "1"},
        "the controller never answers": {"SLURM_JOB_ID": "2"},
        "other nodes have reported it": {"SLURM_JOB_ID": "1", "SLURM_STEP_NUM_NODES": "1000"},
    }
    return {"enroot": case} | {
        f"Slurm, added by a warning if {name}": case | {"env": case["env"] | job, "less": "enroot"}
        for name, job in jobs.items()
    }


def adapter_cases(machine):
    cases = enroot_cases(machine, {"nothing requested": "", "1 of 8": "3", "8 of 8": "all"})
    cases |= (
        watched(machine, cases) | policy_cases(machine, cases, "enroot, 8 of 8") | oci_adapter_cases(machine)
    )
    return cases | wrapper_cases(machine)


def oci_adapter_cases(machine):
    return guard_cases(machine) | oci_cases(machine, "8 of 8", {"MELLANOX_VISIBLE_DEVICES": "all"})


def gpu_machine(cgroup_version=None, adapters=0):
    """Four GPUs, NVIDIA's real driver files, and a policy."""
    host = node()
    for bdf in ("0000:1c:00.0", "0000:1d:00.0"):
        host.gpu(bdf)
    for number in range(adapters):
        host.mellanox(f"0000:6{number}:00.0")
    machine = machine_for(host, cgroup_version)
    install_driver(machine)
    machine.set_policy(POLICY.format(family="nvidia", count=4))
    return machine


def gpu_cases(machine):
    under_enroot = enroot_case(machine, cuda_bundle(machine).rootfs, GPU_REQUEST)
    return {f"enroot, {GPU_CASE}": under_enroot} | oci_gpu_cases(machine)


def oci_gpu_cases(machine):
    return oci_cases(machine, GPU_CASE, GPU_REQUEST, cuda_bundle)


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
        print(f"{name:62}{seconds * 1000:9.1f}{seconds / medians[BASELINE]:10.2f}{memory:>9}")
    for warning in sorted({line for result in runs.values() for line in result["stderr"].splitlines()}):
        print(f"  Measured with this on stderr: {warning}")
    print(flush=True)


def time_adapters(rounds):
    machine = machine_for(host_with(8))
    native = machine.cgroup_version
    measure(machine, adapter_cases(machine), rounds)
    if native == 1:
        machine = machine_for(host_with(8), cgroup_version=2)
        measure(machine, oci_adapter_cases(machine), rounds)
    for count, share in ((128, 4), (1280, 12)):
        machine = machine_for(host_with(count))
        cases = enroot_cases(machine, {f"1 of {count}": "3", f"{count} of {count}": "all"})
        cases |= watched(machine, cases)
        measure(
            machine, {n: c for n, c in cases.items() if count < 1000 or "stock" not in n}, rounds // share + 1
        )


def time_engines(rounds):
    machine = machine_for(host_with(8))
    (case, *_) = enroot_cases(machine, {"8 of 8": "all"}).values()
    measure(machine, podman_cases(machine) | slurm_cases(machine, case), rounds // 3)


def apptainer_cases(machine, count):
    """The real Apptainer, as a user. Each case is timed against the same command without devhook."""
    apptainer, cases = Apptainer(machine), {}
    bundle = verbs_bundle(machine)
    machine.run("cp", "-an", f"{bundle.rootfs}/.", apptainer.sandbox, check=True)
    furnish(machine, tested := apptainer.image("tested"))
    sif, user = apptainer.sif(), ["/usr/bin/setpriv", f"--reuid={USER}", f"--regid={USER}", "--clear-groups"]
    one, every = {"MELLANOX_VISIBLE_DEVICES": "3"}, {"MELLANOX_VISIBLE_DEVICES": "all"}
    for name, words, env in (
        ("nothing requested", [apptainer.sandbox], {}),
        (f"1 of {count}", [apptainer.sandbox], one),
        (f"1 of {count}, a SIF", [sif], one),
        (f"{count} of {count}", [apptainer.sandbox], every),
        (f"{count} of {count}, --contain", ["--contain", apptainer.sandbox], every),
        (f"1 of {count}, with the test", [tested], one | {"DEVHOOK_TEST": "1"}),
    ):
        own, ours = (
            [*user, f"{top}/bin/apptainer", "exec", *words, "true"] for top in ("/usr", "/usr/local")
        )
        cases[plain := f"Apptainer alone, {name}"] = {"argv": own, "env": apptainer.env}
        cases[f"Apptainer, {name}, added"] = {"argv": ours, "env": apptainer.env | env, "less": plain}
    for name, image in (("a directory", apptainer.sandbox), ("a SIF", sif)):
        argv = [PROGRAM, "plan", "MELLANOX_VISIBLE_DEVICES=3", f"--rootfs={image}"]
        cases[f"plan --rootfs, {name}, {count} adapters"] = {"argv": argv}
    return cases


def time_apptainer(rounds):
    for count, share in ((8, 2), (128, 6)):
        machine = machine_for(host_with(count))
        measure(machine, apptainer_cases(machine, count), rounds // share + 1)


def time_gpus(rounds):
    if absent := [tool for tool in GPU_TOOLS if not (TOOLS / tool / "ready").exists()]:
        print(f"GPUs: not measured, for .tools lacks {', '.join(absent)}. Run `scripts/setup cuda`.\n")
        return
    machine = gpu_machine()
    native = machine.cgroup_version
    measure(machine, gpu_cases(machine), rounds)
    if native == 1:
        machine = gpu_machine(2)
        measure(machine, oci_gpu_cases(machine), rounds)
    machine = gpu_machine(adapters=4)
    machine.path("/etc/devhook/policy.toml").unlink()
    measure(machine, oci_cases(machine, "4 GPUs, 4 adapters, settings", TRAINING, training_bundle), rounds)
    for version in sorted({native, 2}):
        machine = gpu_machine(version)
        machine.path("/etc/devhook/policy.toml").unlink()
        request = GPU_REQUEST | {"NVIDIA_REQUIRE_CUDA": "cuda>=12.2"}
        measure(
            machine, oci_cases(machine, "4 GPUs", request, partial(cuda_bundle, with_compat=False)), rounds
        )


def probe_cases(machine, count):
    """The stand-in for libibverbs takes no time, so all that is added is devhook's."""
    request, cases = {"RDMA_VISIBLE_DEVICES": "all"}, {}
    for asking in ({}, {"DEVHOOK_TEST": "1"}):
        for route in ("wrapper", "podman's script", "enroot"):
            bundle = with_pytorch(Bundle(machine, **request, **asking))
            furnish(machine, bundle.rootfs)
            if route == "enroot":
                case = enroot_case(machine, bundle.rootfs, request | asking)
            else:
                flags = {"wrapper": [], "podman's script": ["--devhook-only-test"] if asking else None}[route]
                if flags is not None:
                    bundle.runtime[:1] = [
                        f"{PROGRAM}-runtime",
                        f"--devhook-runtime={bundle.runtime[0]}",
                        *flags,
                    ]
                argv, config = bundle.save("true"), f"{bundle.directory}/config.json"
                # An engine writes the spec anew for each start.
                machine.run("cp", config, f"{config}.new", check=True)
                case = {"argv": argv, "prepare": ["cp", f"{config}.new", config]}
            name = f"{route}, {count} of {count}"
            cases |= {f"{name}, added by the test": case | {"less": name}} if asking else {name: case}
    machine.write("/srv/work/lib/libibverbs.so.1", stand_in())
    return cases | {
        f"test, {count} adapters": {"argv": [PROGRAM, "test"], "env": {"LD_LIBRARY_PATH": "/srv/work/lib"}}
    }


def time_test(rounds):
    for count in (1, 16):
        machine = machine_for(host_with(count))
        measure(machine, probe_cases(machine, count), rounds // 2)


def time_commands(rounds):
    for count, share in ((8, 3), (1024, 15)):
        machine = machine_for(host_with(count))
        measure(machine, command_cases(machine, count), rounds // share + 1)
    machine = machine_for(host_with(8))
    measure(machine, history_cases(machine), rounds // 30 + 1)


def fleet_cases(machine):
    """10,000 servers, all alike or each with its cards at addresses of its own, as in a cloud."""
    line, cases = json.loads(machine.devhook("compare", "--emit").stdout), {}
    profile = json.loads(zlib.decompress(b64decode(line["packed"])))
    for name in ("alike", "each different"):
        lines = []
        for number in range(10_000):
            if name != "alike":
                profile["devices"]["rdma"]["address"][0] = f"{number:04x}:00:00.0"
            packed = b64encode(zlib.compress(json.dumps(profile).encode())).decode()
            lines.append(json.dumps(line | {"host": f"gpu{number:05}", "packed": packed}))
        file = machine.write(f"/tmp/{name}", "\n".join(lines))
        cases[f"compare, 10,000 nodes, {name}"] = {"argv": [PROGRAM, "compare", file]}
    return cases


def idle_monitor(machine, name, seconds):
    """Its children's time counts too. A stand-in answers for NVML."""
    monitor = machine.spawn(PROGRAM, "monitor")

    def used():
        fields = Path(f"/proc/{monitor.pid}/stat").read_text().rpartition(")")[2].split()
        return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")

    time.sleep(5)
    before = used()
    time.sleep(seconds)
    share, status = (used() - before) / seconds, Path(f"/proc/{monitor.pid}/status").read_text()
    monitor.terminate()
    peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    print(f"the monitor, idle, {name}: {share:.2%} of a core, {peak:.1f} MB at its peak")


def time_monitor(rounds):
    machine = Node(machine_for, server(8)).machine
    idle_monitor(machine, "8 GPUs and 10 adapters", rounds)
    measure(machine, fleet_cases(machine), 3)
    machine = machine_for(host_with(1024))
    idle_monitor(machine, "1,024 adapters", rounds)
    machine.close()


def time_agent(rounds):
    for count, pods in ((8, 10), (128, 250)):
        machine = machine_for(host_with(count))
        bundle = verbs_bundle(machine).in_pod().grant(*plugin_nodes(*range(count)))
        hooked = bundle.hooks
        bundle.hooks = {}
        timer = machine.python, "-B", "-m", "tests.support.agent_timer"
        arguments = bundle.name, *map(str, (bundle.start(), pods, rounds // 3 + 1))
        print(machine.run(*timer, *arguments, cwd=machine.repo, check=True).stdout)
        cases = {}
        for name, hooks in (("runc run", {}), (f"a pod that was given {count} of {count}, added", hooked)):
            pod = verbs_bundle(machine).in_pod().grant(*plugin_nodes(*range(count)))
            pod.hooks = hooks
            cases[name] = {"argv": pod.save("true")} | ({"less": "runc run"} if hooks else {})
        measure(machine, cases, rounds // 3 + 1)


PARTS = {
    "adapters": time_adapters,
    "engines": time_engines,
    "apptainer": time_apptainer,
    "gpus": time_gpus,
    "test": time_test,
    "commands": time_commands,
    "monitor": time_monitor,
    "agent": time_agent,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    options = parser.parse_args()
    if os.geteuid() != 0:
        sys.exit("The benchmark starts real containers on simulated hosts, and so needs root.")
    if not shutil.which("enroot"):
        print("The stock hook: not measured, for enroot is not on PATH.\n")
    print(f"{'case':62}{'ms':>9}{'multiple':>10}{'peak MB':>9}")
    for part in options.parts or PARTS:
        PARTS[part](options.rounds)


if __name__ == "__main__":
    main()
