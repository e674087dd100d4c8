"""`devhook test` on simulated hosts. A library is a stand-in unless the test says that it is real."""

import json
from pathlib import Path

import pytest

from devhook.samples import amd_slingshot, aws_p4d, gpu_node
from devhook.samples.builder import SimulatedHost
from tests.support.hosts import efa
from tests.support.jobs import T4, node
from tests.support.machine import PROGRAM
from tests.support.probed import stand_in
from tests.support.schemas import SCHEMAS, conforms
from tests.support.verbs import LIBRARIES

VERBS = ["load", "list", "open", "register", "port", "address", "connect", "write", "compare"]
CUDA = ["load", "initialise", "list", "context", "allocate", "copy", "kernel", "compare"]
GPUS = ["0000:1a:00.0", "0000:1b:00.0", "0000:b1:00.0", "0000:b2:00.0"]
PLUGIN = "NCCL's network plugin"


class Run:
    def __init__(self, machine, *libraries, options=(), **env):
        for name in libraries:
            machine.write(f"/srv/work/lib/{name}", stand_in())
        log = machine.path(machine.write("/tmp/calls", ""))
        self.env = {"LD_LIBRARY_PATH": "/srv/work/lib", "STAND_IN_LOG": "/tmp/calls", **env}
        done = machine.devhook("test", "--json", *options, env=self.env)
        self.status, document = done.returncode, json.loads(done.stdout)
        assert conforms(document, SCHEMAS["test"])
        assert self.status == {"passed": 0, "failed": 1, "untried": 3}[document["outcome"]]
        self.rows = {row["subject"].rpartition("(")[2].rstrip(")"): row for row in document["devices"]}
        self.calls = sorted(log.read_text().splitlines())

    def each(self, *keys):
        return {tuple(str(row[key]) for key in keys) for row in self.rows.values()}

    def logged(self, word):
        return [line.removeprefix(word).strip() for line in self.calls if line.startswith(word)]


def test_a_line_for_each_device(machine):
    run = Run(machine, "libibverbs.so.1")
    assert (run.status, len(run.rows), run.each("passed")) == (0, 6, {(str(VERBS),)})

    done = machine.devhook("test", env=run.env | {"STAND_IN": "fail", "NCCL_IB_HCA": "=mlx5_1"})

    assert done.returncode == 1
    assert done.stdout.splitlines()[:2] == [
        "0000:03:00.1 (mlx5_1): failed at open: ibv_open_device: Input/output error;"
        " try: see whether a seccomp profile or SELinux stands in the way; dmesg",
        "0000:03:00.0 (mlx5_0): untried: the job's settings leave it out",
    ]


@pytest.mark.parametrize(
    ("function", "step", "error"),
    [
        ("ibv_get_device_list", "list", "ibv_get_device_list: Input/output error"),
        ("ibv_alloc_pd", "open", "ibv_alloc_pd: Input/output error"),
        ("ibv_query_port", "port", "port 1 is down"),
        ("ibv_modify_qp", "connect", "ibv_modify_qp: Input/output error"),
        ("post_send", "write", "ibv_post_send: Input/output error"),
        ("poll_cq", "write", "the write ended with a stand-in's error (vendor's error 0x0)"),
        ("", "compare", "1 of 2048 bytes are wrong"),
    ],
)
def test_each_step_of_an_adapter_can_fail(machine, function, step, error):
    run = Run(machine, "libibverbs.so.1", STAND_IN="fail" if function else "corrupt", STAND_IN_AT=function)

    assert run.each("outcome", "passed", "step", "error") == {
        ("failed", str(VERBS[: VERBS.index(step)]), step, error)
    }


def test_the_real_libibverbs_on_a_host_with_no_driver(machine):
    run = Run(machine)

    assert run.status == 1
    assert run.each("step") <= {("list",), ("open",)}


def test_the_time_limit(machine):
    run = Run(machine, "libibverbs.so.1", options=["--timeout=1"], STAND_IN="hang")

    assert run.each("step", "error") == {("open", "it did not end within 1 s")}
    assert machine.devhook("test", "--timeout=0").returncode == 2


def test_it_leaves_alone_the_children_that_a_shell_has_left_it(machine):
    env = Run(machine, "libibverbs.so.1").env

    done = machine.run("bash", "-c", '"$0" test > >(cat)', PROGRAM, env=env | {"STAND_IN": "daemon"})

    assert (done.returncode, done.stdout.count(": passed: ")) == (0, 6)


def test_a_device_that_shows_and_does_not_open_fails(machine):
    machine.path("/dev/infiniband/uverbs2").unlink()

    run = Run(machine, "libibverbs.so.1")

    assert run.status == 1
    assert run.each("outcome", "step") == {("passed", "None"), ("failed", "check")}


def test_nothing_to_test_is_no_pass(simulate):
    done = simulate(SimulatedHost()).devhook("test")

    assert (done.returncode, done.stdout) == (3, "No device shows, so nothing was tested.\n")


def test_it_opens_no_issm_or_vfio_node(simulate):
    host = SimulatedHost()
    host.mellanox("0000:03:00.0")
    host.vfio_device(host.function("0000:04:00.0", "10de:20b2", "0x030200", "vfio-pci"), 7)
    machine = simulate(host)
    run = Run(machine, "libibverbs.so.1")
    assert run.status == 0
    assert run.each("outcome", "error") == {("passed", ""), ("untried", "there is no test for its kind")}

    for env in (run.env, {}):
        machine.run("strace", "-fo/tmp/trace", "-e", "trace=/open", PROGRAM, "test", env=env)
        opens = [line for line in machine.path("/tmp/trace").read_text().splitlines() if "O_PATH" not in line]
        assert any("libibverbs.so.1" in line for line in opens)
        assert not [line for line in opens if '"/dev/vfio/' in line or '"/dev/infiniband/issm' in line]


@pytest.fixture
def gpus(simulate):
    return simulate(gpu_node())


def with_gpus(machine, *more, **env):
    return Run(machine, "libibverbs.so.1", "libcuda.so.1", *more, **env)


def test_each_gpu_shares_its_memory_with_the_nearest_adapter(gpus):
    run = with_gpus(gpus)

    assert run.each("outcome", "passed") == {("passed", str(VERBS)), ("passed", str([*CUDA, "gpudirect"]))}
    assert run.logged("share") == [f"{bdf} with mlx5_{number // 2}" for number, bdf in enumerate(GPUS)]


@pytest.mark.parametrize(("gpu", "exported"), [(T4, "77 at 0"), ("gfx942", "78 at 64")])
def test_without_peer_memory_it_is_shared_as_a_dma_buf(simulate, gpu, exported):
    run = with_gpus(simulate(node(gpu, "ib")), "libamdhip64.so.6", STAND_IN="dma-buf")

    assert (run.status, run.logged("dma-buf")) == (0, [exported])


def test_cuda_says_which_gpus_its_numbers_mean(gpus):
    run = with_gpus(gpus, CUDA_VISIBLE_DEVICES="3,1", NCCL_NET_GDR_LEVEL="0")

    assert run.status == 0
    assert (run.logged("gpu"), run.logged("share")) == (["0 of 3,1", "1 of 3,1"], [])
    assert [row["outcome"] for row in run.rows.values()].count("untried") == 2


def divided_gpu():
    host = SimulatedHost()
    host.nvidia_driver()
    host.gpu(GPUS[0], "NVIDIA A100-SXM4-80GB", "10de:20b2")
    return host, [host.mig(0, instance) for instance in (1, 2)]


def test_mig_instances_count_in_place_of_their_gpu(simulate):
    machine = simulate(divided_gpu()[0])
    run = with_gpus(machine)
    assert (run.status, len(run.rows), run.logged("gpu")) == (3, 2, [])

    max(machine.path("/dev/nvidia-caps").iterdir(), key=lambda file: file.stat().st_rdev).unlink()
    run = with_gpus(machine)
    assert (run.status, len(run.rows), run.logged("gpu")) == (0, 1, ["0 of"])


@pytest.mark.parametrize(
    ("way", "function", "outcome", "step", "error"),
    [
        ("fail", "cuInit", "failed", "initialise", "cuInit: STAND_IN_ERROR: it was told to fail (5)"),
        ("fail", "cuDevicePrimaryCtxRetain", "failed", "context", "cuDevicePrimaryCtxRetain: STAND_IN_ERROR"),
        ("hang", "cuCtxSynchronize", "failed", "kernel", "it did not end within 2 s"),
        ("no-jit", "", "untried", "kernel", "cuModuleLoadData: STAND_IN_ERROR"),
        ("corrupt", "", "failed", "compare", "1 of 2048 bytes are wrong"),
        (
            "fail",
            "sharing",
            "failed",
            "gpudirect",
            "with mlx5_0, ibv_reg_mr: Input/output error; and as a",
        ),
        ("fail", "ibv_open_device", "untried", "gpudirect", "its adapter has failed its own test"),
    ],
)
def test_each_step_of_a_gpu_can_fail(gpus, way, function, outcome, step, error):
    run = with_gpus(gpus, options=["--timeout=2"] * (way == "hang"), STAND_IN=way, STAND_IN_AT=function)

    row = next(iter(run.rows.values()))
    assert (row["outcome"], row["step"], row["error"][: len(error)]) == (outcome, step, error)
    assert run.status != 0


def test_amd_gpus_go_through_hip(simulate):
    host = SimulatedHost()
    for bdf in GPUS[:2]:
        host.amd_gpu(bdf)
    machine = simulate(host)
    assert Run(machine).each("outcome", "error") == {("untried", "the image has no HIP library")}

    run = Run(machine, "libamdhip64.so.6")
    assert run.each("passed") == {(str(["load", "initialise", "list", "allocate", "copy", "compare"]),)}
    assert run.logged("gpu") == ["0 of", "1 of"]
    assert Run(machine, STAND_IN="corrupt").each("outcome", "step") == {("failed", "compare")}
    assert Run(machine, STAND_IN="fail", STAND_IN_AT="hipInit").each("step") == {("initialise",)}


def test_nccls_plugin(gpus):
    assert PLUGIN not in with_gpus(gpus, "libnccl.so.2").rows
    assert with_gpus(gpus, "libnccl-net.so").rows[PLUGIN]["outcome"] == "passed"

    named = with_gpus(gpus, NCCL_NET_PLUGIN="ofi").rows[PLUGIN]
    assert (named["outcome"], "libnccl-net-ofi.so: cannot open" in named["error"]) == ("failed", True)

    gpus.write("/srv/work/lib/libnccl-net.so", Path(LIBRARIES, "libz.so.1").read_bytes())
    assert (
        with_gpus(gpus).rows[PLUGIN]["error"].startswith("NCCL will do without it: it has no ncclNetPlugin")
    )
    assert with_gpus(gpus, NCCL_NET="IBext").rows[PLUGIN]["outcome"] == "failed"


@pytest.mark.parametrize(("host", "provider"), [(efa, "efa"), (aws_p4d, "efa"), (amd_slingshot, "cxi")])
def test_efa_and_slingshot_go_through_the_real_libfabric(simulate, host, provider):
    run = Run(simulate(host()), "libcuda.so.1", "libamdhip64.so.6")

    rows = [row for name, row in run.rows.items() if name.startswith(provider)]
    assert {row["step"] for row in run.rows.values() if row not in rows} <= {"gpudirect"}
    assert not [row for row in run.rows.values() if "unexpected" in row["error"]]
    assert {(row["step"], row["error"]) for row in rows} == {
        ("list", f"fi_getinfo for {provider}: No data available")
    }


@pytest.mark.parametrize("provider", ["tcp;ofi_rxm", "sockets"])
def test_real_bytes_move_through_the_real_libfabric(machine, provider):
    trials = [
        json.dumps(["libfabric", ["libfabric.so.1"], name, {"provider": provider}, None])
        for name in ("lo", "x")
    ]

    done = machine.run("sh", "-c", '"$@" 3>&1', "-", PROGRAM, "probe", "work", "60", *trials)

    good, absent = done.stdout.strip().splitlines()
    assert good == "passed\tload,list,open,register,connect,write,compare\t"
    assert absent.startswith("failed\tload,list\tfi_getinfo has only ")
