"""Writes release/ from dist/devhook. Run it only on the code of the release that is to be held."""

import json
import os
import stat
from contextlib import closing

from devhook.samples import VGPU_UUIDS, six_adapters
from devhook.samples.builder import SimulatedHost
from tests.support.cases import FIFTH
from tests.support.machine import USER, SimulatedMachine
from tests.support.oci import Bundle
from tests.support.tools import REPO

from . import scenes
from .comparison import answer
from .fixtures import RELEASE, copy_to
from .signatures import PUBLIC, parameters

# Each host's policy, and the requests to plan on it.
SNAPSHOTS = {
    scenes.adapters: (
        'deny = ["mlx5_3"]\n',
        [f"MELLANOX_VISIBLE_DEVICES={value}" for value in ("0", "1", "2", "3", "mlx5_3", "all", "none")],
    ),
    scenes.mig: (
        "",
        [f"NVIDIA_VISIBLE_DEVICES={value}" for value in ("0", "1:1", "1:5", "all NVIDIA_MOFED=enabled")],
    ),
    scenes.vgpus: (
        "",
        [
            f"NVIDIA_VISIBLE_DEVICES={VGPU_UUIDS[0]}",
            "VFIO_VISIBLE_DEVICES=all",
            "VFIO_VISIBLE_DEVICES=41:00.4",
        ],
    ),
    scenes.topology: (
        '[rdma]\ntopology_file = "/etc/nccl/topology.xml"\n',
        [f"NVIDIA_VISIBLE_DEVICES={index} RDMA_VISIBLE_DEVICES=auto" for index in (0, 1)],
    ),
}
POLICY = """# Every key of the release, and none at its default. Caf\u00e9.
deny = ["mlx5_1"]
allow_namespaces = ["team"]
require_lasting = false

[rdma]
umad = "required"
issm = "never"
port_down = "refuse"
low_memlock = "ignore"
hide_sysfs = false
topology_file = "/etc/nccl/topology.xml"

[nvidia]
mode = "inject"
libraries = false
driver_root = "/run/nvidia/driver"

[vfio]
mdev = false
passthrough = true

[expect]
mellanox = 1
rdma = 1
nvidia = 2
"""


def save(name, content):
    if isinstance(content, dict):
        # A line for each entry keeps these small, and their diffs readable.
        entries = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        content = "{\n" + ",\n".join(entries) + "\n}\n"
    (RELEASE / name).parent.mkdir(parents=True, exist_ok=True)
    (RELEASE / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def files_under(machine, *tops):
    saved = {}
    for top in map(machine.path, tops):
        for path in (top, *top.rglob("*")):
            saved[f"/{path.relative_to(machine.root)}"] = {
                "text": None if path.is_dir() else path.read_text(),
                "mode": stat.S_IMODE(path.stat().st_mode),
                "uid": path.stat().st_uid,
            }
    return saved


def simulated(host):
    return closing(scenes.with_driver(SimulatedMachine(host, build="packaged"), host))


def record_snapshots():
    for build, (policy, requests) in SNAPSHOTS.items():
        name = f"snapshots/{build.__name__}.json"
        with simulated(build()) as machine:
            machine.set_policy(policy)
            save(name, machine.devhook("snapshot", check=True).stdout)
            host = f"--host={copy_to(machine, name)}"
            commands = ["list", "doctor", *(f"plan {request}" for request in requests)]
            save(f"answers/{build.__name__}.json", {c: answer(machine, *c.split(), host) for c in commands})


def record_policies():
    save("policies/plain.toml", POLICY)
    save("policies/bom.toml", POLICY.encode("utf-8-sig"))
    save("policies/crlf.toml", POLICY.replace("\n", "\r\n"))
    for order in ("le", "be"):
        save(
            f"policies/utf-16-{order}.toml", f"\ufeff{POLICY}".replace("\n", "\r\n").encode(f"utf-16-{order}")
        )
    save("policies/example.toml", (REPO / "examples/policy.toml").read_text())
    with simulated(scenes.topology()) as machine:
        settings = {}
        for name in sorted(os.listdir(RELEASE / "policies")):
            settings[name] = machine.json("snapshot", f"--policy={copy_to(machine, f'policies/{name}')}")[
                "policy"
            ]
        save("answers/policies.json", settings)


def record_records():
    with simulated(scenes.mig()) as machine:
        machine.devhook("metrics", check=True)
        scenes.start_pod(machine)
        scenes.start_job(machine)
        for _ in range(2):
            scenes.refuse(machine)
        save("records.json", files_under(machine, "/run/devhook", f"/run/user/{USER}/devhook"))


def record_wiring():
    with simulated(six_adapters()) as machine:
        machine.write(scenes.STOCK_HOOK, scenes.STOCK_TEXT, 0o755)
        changes = [
            c for engine in scenes.ENGINES for c in machine.json("install", engine, check=True)["changes"]
        ]
        save(
            "installed.json",
            files_under(machine, "/etc/devhook/installed.json", *(c["path"] for c in changes)),
        )
        machine.devhook("cdi", "--output=/run/cdi", check=True)
        save("devhook.io-rdma.json", machine.path("/run/cdi/devhook.io-rdma.json").read_bytes())
        bundle = Bundle(machine, **FIFTH).through_wrapper()
        assert bundle.run("true").returncode == 0
        for name in ("config.json", "devhook-edits.json"):
            save(f"bundle/{name}", machine.path(f"{bundle.directory}/{name}").read_bytes())


def record_interfaces():
    with simulated(scenes.mig()) as machine:
        names = sorted(path.stem for path in REPO.glob("docs/schemas/*.json"))
        save("schemas.json", {name: json.loads(machine.devhook("schema", name).stdout) for name in names})
        save("answers/live.json", scenes.live_answers(machine))
    unsigned = ("BadInput", "SAMPLES", "VGPU_UUIDS")
    names = [f"{module}:{name}" for module in PUBLIC for name in PUBLIC[module] if name not in unsigned]
    names.append("devhook.inventory:Inventory.everything")
    names += [
        f"devhook.samples.builder:SimulatedHost.{name}" for name in vars(SimulatedHost) if name[0] != "_"
    ]
    save("signatures.json", {name: parameters(name) for name in names})


if __name__ == "__main__":
    for step in (record_snapshots, record_policies, record_records, record_wiring, record_interfaces):
        step()
