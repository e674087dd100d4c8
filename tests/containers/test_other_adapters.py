"""Not every adapter is a ConnectX: what makes each kind whole, in real containers."""

import json

import pytest

from devhook.samples import gpu_node, six_adapters
from tests.support import hosts
from tests.support.cases import FIFTH, FIFTH_NODES, QUIET_POLICY
from tests.support.driver import install_libraries
from tests.support.oci import PROBE, Bundle, nodes, refusal, rows, shown, usable
from tests.support.routes import add_cdi, first_line, warned, warnings, with_verbs

EVERY = {"RDMA_VISIBLE_DEVICES": "all"}
OWN_NODES = (
    PROBE + 'for node in /dev/hfi1*; do [ ! -e $node ] || echo "node ${node#/dev/} $(try $node)"; done'
)
LINKS = PROBE + 'for link in /dev/infiniband/by-*/*; do echo "link ${link##*/} $(try $link)"; done'


@pytest.mark.parametrize("value", ["efa_0", "all", "void"])
def test_efa_pod_with_only_its_uverbs_node_starts(simulate, value):
    bundle = Bundle(simulate(hosts.efa()), RDMA_VISIBLE_DEVICES=value).in_pod()

    done = with_verbs(bundle, "efa").grant("/dev/infiniband/uverbs0").run()

    assert (usable(done), done.stderr) == ({"uverbs0"}, "")


def test_efa_host_without_rdma_ucm_starts_and_is_healthy(simulate):
    machine = simulate(hosts.efa(rdma_ucm=False))
    bundle = with_verbs(Bundle(machine, **EVERY), "efa")

    done = bundle.run()

    assert (usable(done), done.stderr) == ({"uverbs0"}, "")
    assert machine.devhook("check", "--pid", bundle.start()).returncode == 0
    assert {each["level"] for each in machine.json("doctor", "--engine=none")["findings"]} == {"ok"}


def cdi_without(machine, name, node):
    """A container whose spec was written when that node was not part of the device."""
    machine.devhook("cdi", "--output=/run/cdi", check=True)
    file = machine.path("/run/cdi/devhook.io-rdma.json")
    spec = json.loads(file.read_text())
    for edits in (device["containerEdits"] for device in spec["devices"]):
        edits["deviceNodes"] = [each for each in edits["deviceNodes"] if each["path"] != node]
    file.write_text(json.dumps(spec))
    return add_cdi(Bundle(machine), name, refresh=False)


def test_efa_by_a_cdi_spec_without_rdma_cm_starts(simulate):
    done = with_verbs(cdi_without(simulate(hosts.efa()), "efa_0", "/dev/infiniband/rdma_cm"), "efa").run()

    assert (usable(done), done.stderr) == ({"uverbs0"}, "")


@pytest.mark.parametrize("route", ["hook", "wrapper", "cdi"])
def test_omni_path_adapter_comes_with_the_node_that_psm2_opens(simulate, route):
    machine = simulate(hosts.omni_path())
    bundle = (
        add_cdi(Bundle(machine), "hfi1_1") if route == "cdi" else Bundle(machine, RDMA_VISIBLE_DEVICES="1")
    )

    done = with_verbs(bundle.through_wrapper() if route == "wrapper" else bundle, "hfi1verbs").run(OWN_NODES)

    assert (usable(done), done.stderr) == ({"uverbs1", "umad1", "issm1", "rdma_cm", "hfi1_1"}, "")


def test_omni_path_under_enroot(simulate, enroot_on):
    enroot = enroot_on(simulate(hosts.omni_path()))

    done = enroot.start(OWN_NODES, RDMA_VISIBLE_DEVICES="1", ENROOT_RESTRICT_DEV="y")

    assert usable(done) == {"uverbs1", "rdma_cm", "hfi1_1"}


def test_omni_path_without_that_node_only_warns_where_another_tool_grants_it(simulate):
    machine = simulate(hosts.omni_path())
    machine.set_policy(QUIET_POLICY)
    pod = Bundle(machine, RDMA_VISIBLE_DEVICES="hfi1_1").in_pod()
    pod.grant("/dev/infiniband/uverbs1", "/dev/infiniband/rdma_cm")

    for bundle in (pod, cdi_without(machine, "hfi1_1", "/dev/hfi1_1")):
        (warning,) = warnings(bundle.run())
        assert "/dev/hfi1_1 is missing" in warning and warning.endswith("[granted-by-others]")


def verbs(done):
    return sorted(name for name in nodes(done) if name.startswith("uverbs"))


def test_functions_that_manage_nvlink_are_left_out_of_all_and_keep_their_indices(simulate):
    machine = simulate(hosts.hgx_b200())
    machine.set_policy("[expect]\nmellanox = 6\nrdma = 6\n")

    done = with_verbs(Bundle(machine, MELLANOX_VISIBLE_DEVICES="all")).run()

    assert (verbs(done), done.stderr) == (["uverbs4", "uverbs5"], "")
    assert "issm0" not in nodes(done) and "mlx5_0" not in shown(done)
    assert verbs(Bundle(machine, MELLANOX_VISIBLE_DEVICES="1,4").run()) == ["uverbs1", "uverbs4"]
    assert verbs(add_cdi(Bundle(machine), "all").run()) == ["uverbs4", "uverbs5"]


def test_all_is_every_function_for_a_user_who_cannot_read_the_mark(simulate, enroot_on):
    host = hosts.hgx_b200()
    machine = simulate(host)
    machine.path(f"{host.functions[hosts.NVLINK_CARD[0]]}/vpd").chmod(0o600)

    assert len(verbs(enroot_on(machine).start(MELLANOX_VISIBLE_DEVICES="all"))) == 6


def with_extra_entries():
    host = six_adapters()
    for number in (3, 4):
        host.link(f"/dev/infiniband/by-ibdev/uverbs-mlx5_{number}", f"/dev/infiniband/uverbs{number}")
    host.node("/dev/infiniband/mlx5_perm_ctrl_local", 494, 0, 0o600)
    host.node("/dev/infiniband/mlx5_perm_ctrl_other_vhca", 494, 1, 0o600)
    return host


@pytest.mark.parametrize("volume", ["/dev/infiniband", "/dev"])
def test_cover_keeps_the_granted_adapters_links_and_what_others_gave(simulate, volume):
    machine = simulate(with_extra_entries())
    bundle = Bundle(machine, **FIFTH).bind(volume).grant("/dev/infiniband/mlx5_perm_ctrl_local")
    before = machine.state()

    done = bundle.run(LINKS)

    assert usable(done) == {*FIFTH_NODES, "by-ibdev/uverbs-mlx5_4", "mlx5_perm_ctrl_local"}
    assert rows(done, "link") == [["uverbs-mlx5_4", "opens"]]
    assert machine.state() == before


def test_cover_keeps_the_granted_adapters_links_under_enroot(simulate, enroot_on):
    done = enroot_on(simulate(with_extra_entries())).start(LINKS, **FIFTH)

    assert rows(done, "link") == [["uverbs-mlx5_4", "opens"]]


@pytest.mark.parametrize(
    ("variable", "module", "node"),
    [("NVIDIA_GDS", "nvidia-fs", "nvidia-fs0"), ("NVIDIA_GDRCOPY", "gdrdrv", "gdrdrv")],
)
def test_switch_warns_without_its_module_and_refuses_without_its_node(simulate, variable, module, node):
    host, env = gpu_node(), {"NVIDIA_VISIBLE_DEVICES": "0", variable: "enabled"}
    loaded = simulate(host)
    host.files["/proc/devices"] = host.files["/proc/devices"].replace(module, "other")
    unloaded = simulate(host)
    for machine in (loaded, unloaded):
        install_libraries(machine)

    assert warned(Bundle(unloaded, **env).run()) == ["gpu-set-up"]
    done = Bundle(loaded, **env).run()
    assert first_line(done).endswith(f"({node} is missing)") and refusal(done)
