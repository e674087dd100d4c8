"""`auto` gives what an expert would, and says where it guesses."""

import pytest

from devhook.samples import SAMPLES, TOPOLOGY_FILE
from devhook.samples.builder import SimulatedHost
from tests.support import hosts
from tests.support.plans import chosen, plan_for

SWITCH = ["0000:17:00.0", "0000:18:00.0"]
NEAR, ALSO_NEAR, FAR = [*SWITCH, "0000:19:01.0"], [*SWITCH, "0000:19:02.0"], ["0000:ae:00.0"]


def one_gpu():
    host = SimulatedHost()
    host.nvidia_driver()
    host.gpu("0000:1a:00.0", bridges=[*SWITCH, "0000:19:00.0"])
    return host


def card(host, bus, bridges, *link_layers):
    for function, link_layer in enumerate(link_layers or ["InfiniBand"]):
        host.mellanox(
            f"0000:{bus}:00.{function}", link_layer=link_layer, bridges=bridges, numa=int(bridges == FAR)
        )
    return host


def auto(host, gpus="all", **env):
    """The adapters, and what is said of them."""
    plan = plan_for(host, nvidia=gpus, rdma="auto", **env)
    return [name for name in chosen(plan) if not name.startswith("nvidia")], " ".join(plan.warnings)


@pytest.mark.parametrize("sample", ["gpu-node", "dgx2", "aws-p4d", "azure-ndv5"])
@pytest.mark.parametrize("gpus", ["0", "all"])
def test_known_machine_needs_no_guess(sample, gpus):
    adapters, said = auto(SAMPLES[sample](), gpus)

    assert adapters and not said


def test_every_function_of_the_nearest_card():
    host = card(card(one_gpu(), "1b", NEAR, "InfiniBand", "InfiniBand"), "af", FAR)

    assert auto(host) == (["mlx5_0", "mlx5_1"], "")
    assert auto(hosts.unplug(host, "mlx5_0")) == (["mlx5_1"], "")


def test_topology_file_that_lists_only_function_0_gives_all_sixteen():
    host, switches = SimulatedHost(), ""
    host.nvidia_driver()
    for number in range(8):
        gpu, nic = f"0000:{0x10 + number:02x}:00.0", f"0000:{0x20 + number:02x}:00"
        host.gpu(gpu)
        for function in (0, 1):
            host.mellanox(f"{nic}.{function}", link_layer="Ethernet")
        switches += f'<pci busid="ffff:ff:0{number}.0"><pci busid="{gpu}"/><pci busid="{nic}.0"/></pci>'
    host.mellanox("0000:30:00.0", link_layer="Ethernet")
    host.files[TOPOLOGY_FILE] = f'<system><cpu numaid="0">{switches}</cpu></system>'
    host.policy = {"rdma": {"topology_file": TOPOLOGY_FILE}}

    assert auto(host) == ([f"mlx5_{number}" for number in range(16)], "")
    assert auto(host, "3") == (["mlx5_6", "mlx5_7"], "")


def test_card_with_both_link_layers_gives_only_the_fabrics():
    assert auto(card(one_gpu(), "1b", NEAR, "Ethernet", "InfiniBand")) == (["mlx5_1"], "")


def test_nearer_adapter_on_another_link_layer_is_passed_over_aloud():
    adapters, said = auto(card(card(one_gpu(), "1b", NEAR, "Ethernet"), "af", FAR))

    assert adapters == ["mlx5_1"] and "takes InfiniBand for the fabric" in said and "mlx5_0" in said


def test_roce_cluster_with_one_infiniband_card_for_storage_gets_roce():
    host = card(card(one_gpu(), "1b", NEAR, "Ethernet", "Ethernet"), "af", FAR)

    assert auto(host) == (["mlx5_0", "mlx5_1"], "")


@pytest.mark.parametrize("value", ["mlx5_1", "=mlx5_1:1", "^mlx5_0", "^=mlx5_0"])
def test_jobs_own_variable_says_which_adapters_are_for_it(value):
    host = card(card(one_gpu(), "1b", NEAR), "1c", ALSO_NEAR, "Ethernet")

    assert auto(host, NCCL_IB_HCA=value) == (["mlx5_1"], "")


def test_variable_that_names_no_adapter_of_the_host_is_reported():
    adapters, said = auto(card(one_gpu(), "1b", NEAR), NCCL_IB_HCA="ibp0")

    assert adapters == ["mlx5_0"] and "[app-selection]" in said


def test_slow_card_beside_a_fast_one_is_left_out():
    host = hosts.set_port(card(card(one_gpu(), "1b", NEAR), "1c", ALSO_NEAR), "mlx5_0", rate="100 Gb/sec")

    assert auto(host) == (["mlx5_1"], "")


def test_virtual_and_scalable_functions_are_left_out_beside_their_card():
    host = card(one_gpu(), "1b", NEAR)
    for number, bdf in enumerate(("0000:1b:00.2", "0000:1b:01.0"), 1):
        path = host.function(bdf, "15b3:101c", "0x020700", "mlx5_core", physfn="0000:1b:00.0")
        host.rdma_device(path, f"mlx5_{number}")
    host.rdma_device(f"{host.functions['0000:1b:00.0']}/mlx5_core.sf.2", "mlx5_3")

    assert auto(host) == (["mlx5_0"], "")


def test_software_device_is_left_out_even_on_a_flat_bus():
    host = SimulatedHost()
    host.nvidia_driver()
    host.gpu("0001:00:00.0", numa=-1)
    host.mellanox("0101:00:00.0", link_layer="Ethernet", numa=-1)
    host.rdma_device("/sys/devices/virtual", "rxe0", link_layer="Ethernet")

    assert auto(host) == (["mlx5_0"], "")


def test_functions_that_manage_nvlink_are_never_the_nearest():
    host = card(card(one_gpu(), "1b", NEAR, *["InfiniBand"] * 4), "af", FAR)
    host.write(host.functions["0000:1b:00.2"], vpd="SMDL=SW_MNG")

    assert auto(host) == (["mlx5_4"], "")


def test_tree_that_shows_no_nearest_card_is_a_guess():
    adapters, said = auto(card(card(one_gpu(), "af", FAR), "b0", FAR))

    assert adapters == ["mlx5_0", "mlx5_1"] and "does not show which" in said


def test_further_adapter_for_one_that_is_down_is_said():
    adapters, said = auto(hosts.unplug(card(card(one_gpu(), "1b", NEAR), "af", FAR), "mlx5_0"))

    assert adapters == ["mlx5_1"] and "mlx5_0, is down" in said


def test_every_port_down_gives_the_nearest_and_says_so():
    host = hosts.unplug(card(card(one_gpu(), "1b", NEAR), "af", FAR), "mlx5_0", "mlx5_1")

    adapters, said = auto(host)

    assert adapters == ["mlx5_0"] and "[port-down]" in said


def test_roce_card_is_still_the_nearest_when_the_only_infiniband_one_has_no_cable():
    host = hosts.unplug(card(card(one_gpu(), "1b", NEAR, "Ethernet"), "af", FAR), "mlx5_1")

    assert auto(host) == (["mlx5_0"], "")


def test_fabric_that_is_down_is_not_traded_for_a_management_card_in_silence():
    host = hosts.unplug(card(card(one_gpu(), "1b", NEAR), "af", FAR, "Ethernet"), "mlx5_0")

    adapters, said = auto(host)

    assert adapters == ["mlx5_1"] and "mlx5_0, is down" in said


def test_auto_beside_all_depends_on_no_gpu():
    snapshot = SAMPLES["gpu-node"]().snapshot() | {"errors": {"/proc/driver/nvidia/gpus": 5}}

    assert plan_for(snapshot, MELLANOX_VISIBLE_DEVICES="all,auto").problems == []
    assert plan_for(snapshot, MELLANOX_VISIBLE_DEVICES="auto").problems
