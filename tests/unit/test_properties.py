"""Seeded property tests."""

import json
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from devhook.callers.oci_target import target_of
from devhook.errors import BadInput
from devhook.families import variables
from devhook.families.nvidia.power import split_power
from devhook.formats.judge import explain_mismatch
from devhook.formats.schema import fits
from devhook.oci.bundle import Bundle
from devhook.oci.pods import pod_labels
from devhook.policy import Policy
from devhook.request import Request, parse_env
from devhook.samples import SAMPLES, gpu_node
from devhook.samples.builder import SimulatedHost
from tests.support.plans import plan_for
from tests.support.schemas import SCHEMAS
from tests.support.tools import REPO

VARIABLES = variables()
SCALARS = (
    st.none() | st.booleans() | st.integers(-2, 2**33) | st.sampled_from([1, 1.0, 0.5]) | st.text(max_size=4)
)
WORDS = [
    "all",
    "none",
    "void",
    "auto",
    "0",
    "1-3",
    "^",
    "mlx5_0",
    "0000:1a:00.0",
    "0:0",
    "GPU-",
    "::",
    "/vgpu",
    ",",
    " ",
    '"',
]
VALUES = st.lists(st.sampled_from(WORDS) | st.text(max_size=3), max_size=6).map("".join)
CONTROL = {"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"}


def documents(schema):
    """Mostly what the schema describes, with a wrong value or key now and then."""
    if "enum" in schema:
        right = st.sampled_from(schema["enum"])
    elif "properties" in schema:
        members = {key: documents(rule) for key, rule in schema["properties"].items()}
        required = {key: members.pop(key) for key in schema.get("required", ())}
        right = st.fixed_dictionaries(required, optional=members)
    elif "items" in schema:
        right = st.lists(documents(schema["items"]), max_size=2)
    elif schema.get("additionalProperties"):
        right = st.dictionaries(st.text(max_size=2), documents(schema["additionalProperties"]), max_size=2)
    else:
        kinds = {"string": st.text(max_size=4), "integer": st.integers(0, 9), "boolean": st.booleans()}
        right = next((values for kind, values in kinds.items() if kind in schema["type"]), st.just({}))
    wrong = (
        SCALARS | st.lists(SCALARS, max_size=1) | st.dictionaries(st.text(max_size=2), SCALARS, max_size=1)
    )
    return st.integers(0, 15).flatmap(lambda roll: wrong if roll == 15 else right)


@settings(max_examples=300)
@given(st.data())
def test_result_is_the_whole_set_or_a_refusal(data):
    host, needs = SimulatedHost(), {}
    host.nvidia_driver()
    for number, kind in enumerate(
        data.draw(st.lists(st.sampled_from(["rdma", "nvidia", "vfio"]), min_size=1, max_size=6))
    ):
        bdf, before = f"0000:{0x90 - number:02x}:00.0", set(host.nodes)
        if kind == "rdma":
            management = data.draw(st.sampled_from([(), ("umad",), ("umad", "issm")]))
            host.mellanox(bdf, ports=data.draw(st.integers(1, 2)), management=management)
        elif kind == "nvidia":
            host.gpu(bdf)
        else:
            host.function(bdf, "8086:56c0", "0x038000", "i915")
            host.mdev(bdf, f"{number:08}-0000-0000-0000-000000000000", "t", "type", group=number)
        shared = {"rdma": {"/dev/infiniband/rdma_cm"}, "nvidia": CONTROL, "vfio": {"/dev/vfio/vfio"}}[kind]
        needs[kind, bdf] = {path for path in host.nodes.keys() - before if "/dri/" not in path} | shared
    broken = data.draw(st.sets(st.sampled_from(sorted(host.nodes)), max_size=2))
    for path in sorted(broken):
        node = host.nodes.pop(path)
        fault = data.draw(st.sampled_from(["absent", "stale", "file"]))
        if fault == "stale":
            host.nodes[path] = {**node, "minor": node["minor"] + 1}
        elif fault == "file":
            host.files[path] = ""
    named = data.draw(st.sets(st.sampled_from(sorted(needs))))
    everything = data.draw(st.sets(st.sampled_from(["rdma", "nvidia"])))
    env = {kind: ",".join(bdf for k, bdf in sorted(named) if k == kind) for kind, _ in needs} | dict.fromkeys(
        everything, "all"
    )
    wanted = {path for key, paths in needs.items() if key in named or key[0] in everything for path in paths}

    plan = plan_for(host, **env)

    if wanted & broken:
        assert all(any(path in problem.text for problem in plan.problems) for path in wanted & broken)
    else:
        assert not plan.problems and plan.nodes.keys() == wanted


@settings(max_examples=300)
@given(
    st.dictionaries(
        st.sampled_from([*VARIABLES, "NVIDIA_IMEX_CHANNELS", "NVIDIA_DRIVER_CAPABILITIES", "NCCL_IB_HCA"]),
        VALUES,
    )
)
def test_any_variables_give_a_plan_whose_text_is_printable(env):
    plan = plan_for(gpu_node(), **env)

    assert all(line.isprintable() for problem in plan.problems for line in problem.lines())


@given(st.data(), st.sampled_from(["gpu-node", "vgpu"]))
def test_garbled_sysfs_never_crashes_a_plan(data, sample):
    host = SAMPLES[sample]()
    for path in data.draw(st.lists(st.sampled_from(sorted([*host.files, *host.links])), max_size=5)):
        host.remove(path)
        host.files[path] = data.draw(st.sampled_from(["", ":", "1:", "x", "-1", "\u00b2:\u00b2"]))

    plan = plan_for(host, nvidia="all", rdma="all", vfio="05:00.0")

    assert all(not node.fault for node in plan.nodes.values())


@pytest.mark.parametrize("name", ["state", "config", "policy", "snapshot", "grant"])
@settings(max_examples=250)
@given(data=st.data())
def test_quick_test_of_a_document_and_jsonschema_agree(name, data):
    document = data.draw(documents(SCHEMAS[name]))

    assert fits(document, SCHEMAS[name]) == (explain_mismatch(document, SCHEMAS[name]) == "")


@given(config=documents(SCHEMAS["config"]), policy=documents(SCHEMAS["policy"]))
def test_readers_take_or_reject_any_document(tmp_path, config, policy):
    (tmp_path / "config.json").write_text(json.dumps(config))
    try:
        bundle = Bundle(str(tmp_path))
        config = bundle.config()
        assert target_of(config, rootful=True).spec.user and pod_labels(config) and bundle.rootfs(config)
        assert Policy(policy).expect
    except BadInput as error:
        assert "config.json: " in str(error) or "policy.toml: " in str(error)


@given(st.floats(0, 1000), st.floats(0, 1000), st.lists(st.integers(0, 100)), st.integers(0, 300))
def test_power_shares_add_up_to_the_devices_figure(watts, idle, use, others):
    split = split_power(watts, idle, dict(enumerate(use)), others)
    parts = [split.idle, split.unattributed, *split.shares.values()]

    assert sum(parts) == pytest.approx(watts) and min(parts) >= 0


def skips(guard, directory, env):
    script = (REPO / guard).read_text().replace("exec /usr/lib/devhook/devhook", "exit 9;")
    status = subprocess.run(["/bin/sh", "-c", script], cwd=directory, env=env, input=b"{}").returncode
    assert status in (0, 9)
    return status == 0


ENVIRONMENTS = st.dictionaries(
    st.sampled_from([*VARIABLES, "PATH", "LANG"]), st.sampled_from(["", "0", "void", "\udcff"]), max_size=2
)


@given(env=ENVIRONMENTS, escaped=st.sampled_from(["", "_", "V", "S", "E", "="]))
def test_oci_guard_skips_only_when_nothing_is_requested(tmp_path, env, escaped):
    text = json.dumps({"process": {"env": [f"{name}={value}" for name, value in env.items()]}})
    (tmp_path / "config.json").write_text(
        text.replace(escaped, f"\\u{ord(escaped):04X}") if escaped else text
    )

    if skips("oci-hooks.d/oci-hook", tmp_path, {}):
        assert not Bundle(str(tmp_path)).request and "NVIDIA_VISIBLE_DEVICES" not in env
    else:
        assert escaped or env.keys() & set(VARIABLES)


@given(caller=ENVIRONMENTS, image=ENVIRONMENTS)
def test_enroot_guard_skips_only_when_nothing_is_requested(tmp_path, caller, image):
    lines = [f"{name}={value}" for name, value in image.items()]
    (tmp_path / "environment").write_text("\n".join(lines), errors="surrogateescape")

    if skips("enroot/hooks.d/99-devhook.sh", tmp_path, {**caller, "ENROOT_ENVIRON": "environment"}):
        assert not Request(parse_env(lines) | caller)
    else:
        assert (caller | image).keys() & set(VARIABLES)


@pytest.mark.parametrize("guard", ["oci-hooks.d/oci-hook", "enroot/hooks.d/99-devhook.sh"])
def test_guard_that_cannot_read_its_file_runs_the_hook(tmp_path, guard):
    assert not skips(guard, tmp_path, {})
