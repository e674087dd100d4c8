"""A cover's tmpfs spends a page on each link of 128 bytes or more, and Grace's pages are 64 KiB."""

from collections.abc import Callable

from devhook.samples.builder import SimulatedHost
from tests.support.machine import Machine
from tests.support.oci import Bundle, shown


def test_adapters_behind_many_bridges_are_shown(simulate: Callable[..., Machine]) -> None:
    host, bridges = SimulatedHost(), [f"0009:{bus:02x}:00.0" for bus in range(7)]
    *asked, other = (host.mellanox(f"0009:07:{slot:02x}.0", bridges=bridges) for slot in range(21))
    assert len(host.links["/sys/class/infiniband/mlx5_0"]) >= 128

    done = Bundle(simulate(host), RDMA_VISIBLE_DEVICES=",".join(asked)).run()

    assert shown(done) & {*asked, other} == set(asked)
