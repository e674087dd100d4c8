"""`compare`."""

import json
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import validate

from devhook.compare.lines import emit
from devhook.formats.hostlist import abridged, spelled_out
from devhook.inventory import Inventory
from devhook.policy import Policy
from devhook.samples import SAMPLES, gpu_node, six_adapters
from devhook.samples.builder import SimulatedHost
from devhook.schemas import published_schemas
from devhook.snapshot import SnapshotHost
from tests.support.hosts import entry, set_port, unplug
from tests.support.plans import plan_for
from tests.support.server import ADAPTER, GPU, server, set_link

from .test_likeness import port, without


def line_of(host):
    return emit(Inventory(SnapshotHost(host.snapshot())), Policy({}))


def lines(host, *names):
    said = json.loads(line_of(host))
    return [json.dumps(said | {"host": name}) for name in names]


def fleet(count=16, host=None, stem="gpu"):
    return lines(host or server(), *(f"{stem}{number:02}" for number in range(1, count + 1)))


@pytest.fixture
def compare(devhook, tmp_path):
    def call(text, *options):
        (tmp_path / "lines").write_bytes(text if isinstance(text, bytes) else "\n".join(text).encode())
        return devhook("compare", tmp_path / "lines", *options)

    return call


def rename(host):
    for table in (host.files, host.links):
        for path in list(table):
            table[path.replace("mlx5_1", "ibp36s0")] = table.pop(path).replace("mlx5_1", "ibp36s0")


ODDITIES = {
    "it has 3 GPUs, where its kind has 4; it lacks 23:00.0": lambda host: without(host, GPU),
    "it has 5 RDMA devices, where its kind has 6": lambda host: without(host, ADAPTER),
    "mlx5_1, port 1: its state is down, where its kind has active": lambda host: unplug(host, "mlx5_1"),
    "its rate is 100, where its kind has 200": lambda host: set_port(host, "mlx5_1", rate="100 Gb/sec"),
    "its link layer is Ethernet": lambda host: set_port(host, "mlx5_1", link_layer="Ethernet"),
    "its subnet prefix is fec0:": lambda host: host.write(
        f"{port(host)}/gids", **{"0": "fec0:0000:0000:0001:0:0:0:1"}
    ),
    "its pkeys is 0xffff, where": lambda host: host.write(f"{port(host)}/pkeys", **{"1": "0x0000"}),
    "its MTU is 1500": lambda host: host.write(f"{host.functions[ADAPTER]}/net/ib1", mtu=1500),
    "its firmware is 20.1, where": lambda host: host.write(entry(host, "mlx5_1"), fw_ver="20.1"),
    "every GPU: its driver is nvidia 535.1": lambda host: host.write("/sys/module/nvidia", version="535.1"),
    "its name is ibp36s0, where its kind has mlx5_1": rename,
    "its lanes is 4": lambda host: set_link(host, host.functions[ADAPTER], lanes=4),
}


@pytest.mark.parametrize("said", ODDITIES)
@pytest.mark.parametrize("others", [2, 63])
def test_odd_node_is_named_with_one_difference(compare, said, others):
    ODDITIES[said](host := server())

    status, out, _ = compare([*lines(host, "odd7"), *fleet(others)])

    _, odd, difference = out.splitlines()
    assert (status, odd) == (1, "Odd: odd7, of kind 1") and said in difference


def test_no_whole_kind_is_odd(compare):
    nodes = [*fleet(40), *fleet(3, server(2), "small"), *fleet(5, server(link_layer="Ethernet"), "roce")]
    nodes += [
        *fleet(2, gpu_node(), "t4-"),
        *lines(six_adapters(), "storage"),
        *lines(SimulatedHost(), "login"),
    ]

    status, out, _ = compare(nodes, "--json")

    validate(result := json.loads(out), published_schemas()["compare"])
    assert (status, [len(kind["hosts"]) for kind in result["kinds"]]) == (0, [40, 5, 3, 2, 1, 1])


def test_single_node_of_the_same_product_is_odd_however_much_it_lacks(compare):
    host = server()
    for bdf in [bdf for bdf in host.functions if not bdf.endswith("3:00.0")]:
        without(host, bdf)

    assert "it has 0 RDMA devices, where its kind has 6" in compare([*fleet(), *lines(host, "odd")])[1]


def test_of_two_nodes_the_lesser_is_odd(compare):
    for host in (without(server(), GPU), set_port(server(), "mlx5_1", rate="50 Gb/sec")):
        assert "Odd: a," in compare([*lines(host, "a"), *lines(server(), "b")])[1]


@pytest.mark.parametrize(
    "form", ["{number:3}: {line}", "gpu{number}: {line}", "{line}\r", "-----\ngpu{number}\n-----\n{line}\n"]
)
def test_prefixes_and_line_ends_make_no_difference(compare, form):
    nodes = [*fleet(), *lines(unplug(server(), "mlx5_1"), "odd")]
    text = "\n".join(form.format(number=number, line=line) for number, line in enumerate(nodes))

    assert compare(f"\ufeff{text}".encode()) == compare(nodes)


@given(st.data())
def test_damaged_line_is_never_a_crash(tmp_path_factory, data):
    from devhook.cli.parser import run

    first, *others = THREE
    place, text = data.draw(st.integers(0, len(first))), data.draw(st.text('0{}[]",:-x\\', max_size=3))
    file = tmp_path_factory.getbasetemp() / "damaged"
    file.write_text(
        "\n".join([first[:place] + text + first[place + data.draw(st.integers(0, 9)) :], *others])
    )

    assert run(["compare", str(file)]) in (0, 1, 2)


THREE = fleet(3)


def test_damaged_line_is_named_and_the_rest_are_compared(compare):
    nodes = [*fleet(3), fleet(1)[0][:200], "srun: error: gpu09: task 8: Exited"]

    status, out, said = compare(nodes)
    assert (status, "3 nodes" in out, "line 4" in said, "line 5" in said) == (2, True, True, True)
    assert compare([*nodes, *lines(without(server(), GPU), "odd")])[0] == 1
    assert "UTF-8" in compare("\n".join(nodes).encode("utf-16"))[2] and compare([])[0] == 2


def test_expect_is_a_policy_that_the_kind_meets_and_an_odd_node_does_not(compare):
    status, out, _ = compare([*fleet(), *lines(without(server(), GPU), "gpu17")], "--expect")

    policy = tomllib.loads(out)
    assert (status, policy["hosts"], policy["expect"]["nvidia"]) == (0, ["gpu[01-17]"], 4)
    assert plan_for(server(), policy, rdma="all", nvidia="all").findings == []
    assert plan_for(without(server(), GPU), policy, nvidia="all").problems


@pytest.mark.parametrize("host", [*(make() for make in SAMPLES.values()), server(8)])
def test_line_fits_one_message_of_sruns(host):
    assert len(line_of(host)) <= 1000


def test_long_line_is_packed_and_loses_nothing(compare):
    nodes = [*fleet(3, server(8)), *lines(unplug(server(8), "mlx5_3"), "odd")]

    status, out, _ = compare(nodes)

    assert (
        "packed" in nodes[-1]
        and (status, len(out.splitlines())) == (1, 3)
        and "mlx5_3, port 1: its state" in out
    )


@pytest.mark.parametrize(
    "said", ["it has 3 GPUs, where its kind has 4; it lacks 23:00.0", "its link layer is Ethernet"]
)
def test_two_nodes_with_one_fault_are_no_kind(compare, said):
    ODDITIES[said](host := server())

    assert "Odd: a,b," in compare([*fleet(14), *lines(host, "a", "b")])[1]


def test_missing_device_hides_no_other_difference(compare):
    out = compare(
        [*fleet(), *lines(set_port(without(server(), ADAPTER), "mlx5_2", rate="50 Gb/sec"), "odd")]
    )[1]

    assert "it lacks mlx5_1" in out and "mlx5_2, port 1: its rate is 50" in out


def test_gpus_lanes_count_unless_it_is_idle(compare):
    for speed, status in ((32, 1), (2.5, 0)):
        set_link(host := server(), host.functions[GPU], lanes=4, speed=speed)
        assert compare([*fleet(), *lines(host, "odd")])[0] == status


@given(st.sets(st.from_regex(r"(gpu|r[12]n)[0-9]{0,3}(\.x)?", fullmatch=True), max_size=30))
def test_abridged_names_spell_out_as_they_were(names):
    assert sorted(name for member in abridged(names) for name in spelled_out(member)) == sorted(names)
