"""With default settings, the next job is told of each kind of fault in a public trace, on every route."""

import pytest

from tests.support.enroot import Enroot
from tests.support.oci import Bundle
from tests.support.routes import add_cdi, plugin_nodes, start_enroot, warnings
from tests.support.server import ADAPTER, FAULTS, GPU, Node, server

ALL = {"NVIDIA_VISIBLE_DEVICES": "all", "RDMA_VISIBLE_DEVICES": "all"}
GPU_NODES = ["/dev/nvidiactl", "/dev/nvidia-uvm", *(f"/dev/nvidia{n}" for n in range(4))]


def routes(machine):
    """Each starts a job that has every device. The specs are made now, as they are before a fault."""
    enroot = Enroot(machine, "stand-in")
    cdi = add_cdi(Bundle(machine, NVIDIA_VISIBLE_DEVICES="all"), "all")
    bundles = {
        "hook": Bundle(machine, **ALL),
        "wrapper": Bundle(machine, **ALL).through_wrapper(),
        "cdi": cdi,
        "pod": Bundle(machine).in_pod().grant(*plugin_nodes(*range(4)), *GPU_NODES),
    }
    starts = {name: bundle.run for name, bundle in bundles.items()}
    return starts | {"enroot": lambda: start_enroot(enroot, **ALL)}


@pytest.mark.parametrize("label", FAULTS)
def test_next_job_is_told_on_every_route_until_it_is_mended(simulate, label):
    fault, node = (
        FAULTS[label],
        Node(simulate, server(link_layer="Ethernet" if "GID" in label else "InfiniBand")),
    )
    starts = routes(node.machine)
    node.look()

    fault.cause(node)
    node.look()
    for route, start in starts.items():
        done = start()
        # A pod's plugin may well hand out what is left, so there it is the node that leads nowhere.
        said = "no " if route == "pod" and "lost" in label else fault.said
        assert (done.returncode != 0, said in done.stderr) == (fault.refuses, True), (route, done.stderr)
        assert said == "no " or fault.device in done.stderr, route
        assert fault.refuses or len(warnings(done)) == 1, (route, done.stderr)

    node.mend()
    node.look()
    assert [(route, warning) for route, start in starts.items() for warning in warnings(start())] == []


@pytest.mark.parametrize("label", [label for label in FAULTS if "times out" not in label])
def test_fault_drains_only_if_it_is_fatal_and_spares_a_job_on_other_devices(simulate, label):
    fault, node = (
        FAULTS[label],
        Node(simulate, server(link_layer="Ethernet" if "GID" in label else "InfiniBand")),
    )
    node.look()
    fault.cause(node)

    health = node.machine.devhook("slurm", "health", "--no-drain")
    others = Bundle(node.machine, NVIDIA_VISIBLE_DEVICES="nvidia0", RDMA_VISIBLE_DEVICES="mlx5_0").run()
    rows = [row for row in node.machine.json("doctor", "--engine=none")["findings"] if row["level"] != "ok"]
    samples = node.machine.json("metrics")["metrics"]

    assert (health.returncode, fault.device in health.stdout) == (fault.refuses, fault.refuses), health
    assert warnings(others) == []
    assert [(fault.device in row["subject"], row["level"]) for row in rows] == [
        (True, "error" if fault.refuses else "warning")
    ]
    unwell = [
        s["labels"] for s in samples if s["name"] == "devhook_device_state" and s["labels"]["state"] != "ok"
    ]
    state = "lost" if "lost" in label else "broken" if fault.refuses else "degraded"
    assert [(each["bdf"], each["state"]) for each in unwell] == [(fault.device, state)]


@pytest.mark.parametrize("label", ["link down", "narrow PCIe link", "GID error", "slow NIC link"])
def test_what_any_user_can_read_needs_no_monitor(simulate, label):
    fault, node = FAULTS[label], Node(simulate, server(link_layer="Ethernet"))
    fault.cause(node)

    (warning,) = warnings(start_enroot(Enroot(node.machine, "stand-in"), **ALL))

    assert fault.device in warning and fault.said in warning


@pytest.mark.parametrize(
    ("says", "level", "said"),
    [
        ("recovery 1", "error", "asks for a reset"),
        ("recovery 2", "error", "asks for a reboot"),
        ("recovery 9", "error", "asks for its recovery"),
        ("remap 1 1 0", "error", "until it is reset"),
        ("remap 1 0 1", "error", "could not remap"),
        ("retiring", "error", "bad page"),
        ("sram", "error", "SRAM"),
        ("fails 15", "error", "does not answer"),
        ("lost", "error", "does not list it"),
        ("fabric 3 1", "error", "registration with the NVLink fabric is failed"),
        ("fabric-health 16 2", "error", "fabric is unhealthy"),
        ("fabric-health 1 3", "warning", "short of bandwidth"),
        ("nvlinks 17 18", "warning", "17 active NVLinks, unlike before (18)"),
        ("nvlink-errors 1", "warning", "NVLinks have had errors"),
        ("slowdown 64", "warning", "slowed by its heat"),
    ],
)
def test_drivers_verdict_reaches_a_start_that_calls_no_nvml(simulate, says, level, said):
    node = Node(simulate)
    node.nvml("", every="recovery 0 nvlinks 18 18 fabric 3 0")
    node.look()
    node.nvml(says, every="recovery 0 nvlinks 18 18 fabric 3 0")
    node.look()
    node.nvml("hang")

    done = Bundle(node.machine, NVIDIA_VISIBLE_DEVICES=GPU).run()

    assert (done.returncode != 0, said in done.stderr) == (level == "error", True), done.stderr


def test_what_only_looks_like_a_fault_draws_nothing(simulate):
    host = server()
    for path in (path for bdf, path in host.functions.items() if bdf.endswith("3:00.0")):
        host.write(path, current_link_speed="2.5 GT/s PCIe", current_link_width=8)
    host.write(host.functions[ADAPTER].rpartition("/")[0], max_link_width=8)
    host.write(host.functions[ADAPTER], current_link_width=8, aer_dev_fatal="TOTAL_ERR_FATAL 9")
    host.write(
        f"{host.functions[ADAPTER]}/infiniband/mlx5_1/ports/1/counters", link_downed=255, symbol_error=900
    )
    node = Node(simulate, host)
    node.nvml("ecc 0 40 remap 7 0 0 recovery 0 slowdown 5 fails 3")
    for own in (13, 31, 43, 45, 68, 109):
        node.xid(own)
    forged = f"NVRM: Xid (PCI:{GPU[:-2]}): 79, GPU has fallen off the bus."
    node.xid(31, f"pid=7, name={forged}")
    node.log(f"Out of memory: Killed process 7 (\\x0a{forged})")
    node.log(forged, facility=1)
    node.log(forged, age=700)

    node.look(), node.look()

    assert warnings(Bundle(node.machine, **ALL).run()) == []
    assert {row["level"] for row in node.machine.json("doctor", "--engine=none")["findings"]} == {"ok"}
    assert node.machine.devhook("slurm", "health", "--no-drain").returncode == 0


def test_xid_ends_with_the_reset_that_nvml_shows_and_only_warns_if_the_driver_asks_for_none(simulate):
    node, outcomes = Node(simulate), []
    for says in ("recovery 0", "ecc 1 1", ""):
        node.xid(48) if not outcomes else None
        node.nvml(says)
        node.look()
        done = Bundle(node.machine, NVIDIA_VISIBLE_DEVICES="all").run()
        outcomes.append((done.returncode != 0, "Xid 48" in done.stderr))

    assert outcomes == [(False, True), (True, True), (False, False)]


def test_dead_gpu_follows_the_rule_for_each_way_of_coming_by_it(simulate):
    node = Node(simulate)
    node.nvml("recovery 1")
    node.look()
    by_volume = Bundle(node.machine).grant(*GPU_NODES)
    by_volume.linux["devices"] = []
    for path in GPU_NODES:
        by_volume.bind(path, "dev")
    enroot = Enroot(node.machine, "stand-in")
    node.machine.write("/etc/enroot/hooks.d/98-nvidia.sh", "#!/bin/sh\n", 0o755)

    assert "asks for a reset" in Bundle(node.machine).grant(*GPU_NODES).run().stderr
    assert Bundle(node.machine).grant(*GPU_NODES).run().returncode != 0
    assert ["asks for a reset" in line for line in warnings(by_volume.run())] == [True]
    done = start_enroot(enroot, NVIDIA_VISIBLE_DEVICES="all")
    assert done.returncode != 0 and "asks for a reset" in done.stderr


def acs_config(control):
    """A bridge's config space, whose second extended capability is ACS."""
    config = bytearray(4096)
    config[0x100:0x104] = (0x0001 | 0x148 << 20).to_bytes(4, "little")
    config[0x148:0x150] = bytes([0x0D, 0, 1, 0, 0x5F, 0, control, 0])
    return bytes(config)


def test_acs_is_told_to_a_job_that_has_both_ends_of_the_path(simulate):
    node = Node(simulate)
    config = f"{node.host.functions[ADAPTER].rpartition('/')[0]}/config"
    node.machine.write(config, acs_config(0x1D), 0o600)
    enroot = Enroot(node.machine, "stand-in")

    def told(gpu):
        node.look()
        return warnings(start_enroot(enroot, NVIDIA_VISIBLE_DEVICES=gpu, RDMA_VISIBLE_DEVICES="mlx5_1"))

    assert ["ACS on 0000:22:01.0" in line and "pcie-acs" in line for line in told(GPU)] == [True]
    assert told("nvidia0") == []
    node.machine.write("/sys/class/dmi/id/sys_vendor", "QEMU")
    assert told(GPU) == []
    node.machine.write("/sys/class/dmi/id/sys_vendor", "")
    node.machine.write(config, acs_config(0x01), 0o600)
    assert told(GPU) == []
