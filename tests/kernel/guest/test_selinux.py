"""With SELinux enforcing, devhook refuses a container exactly when its nodes would not open."""

from functools import partial
from pathlib import Path

import pytest

from tests.support.machine import USER
from tests.support.oci import PROBE, Bundle, nodes, refusal, rows, usable

from ..lab.layout import HCA_FUNCTIONS
from . import selinux
from .containers import container, names

pytestmark = pytest.mark.boots("6.12-v2")

NODES = Path("/dev/infiniband")
BOOLEAN = "container_use_devices"
REMEDY = f"setsebool -P {BOOLEAN} on"
FIRST_MAPPED_ID = 200000


@pytest.fixture
def hca(request, hcas):
    """An adapter with labelled nodes, on a host that enforces the stand-in policy."""
    selinux.load_policy()
    adapter = hcas.bind(HCA_FUNCTIONS[0])
    for node in NODES.iterdir():
        selinux.set_type(node, "infiniband_device_t")
    request.addfinalizer(partial(selinux.set_boolean, BOOLEAN, False))
    request.addfinalizer(partial(selinux.set_enforcing, False))
    selinux.set_enforcing(True)
    return adapter


def with_volume(machine, hca, domain="container_t"):
    bundle = container(machine, RDMA_VISIBLE_DEVICES=hca.name).bind(str(NODES))
    bundle.linux["resources"]["devices"].append({"allow": True, "access": "rw", "type": "c"})
    return selinux.confine(bundle, domain)


def with_user_namespace(machine, hca, owner=FIRST_MAPPED_ID):
    for folder in (Path(machine.scratch), *Path(machine.scratch).parents[:-2]):
        folder.chmod(0o755)
    bundle = Bundle(machine, owner=owner, RDMA_VISIBLE_DEVICES=hca.name).in_user_namespace(owner)
    return selinux.confine(bundle.grant(str(hca.uverbs), f"{NODES}/rdma_cm"))


def rootless(machine, hca):
    bundle = with_user_namespace(machine, hca, USER)
    machine.run("install", "-d", "-o", USER, f"{bundle.directory}/state", check=True)
    bundle.user = USER
    del bundle.linux["resources"]
    for kind in ("uid", "gid"):
        bundle.linux[f"{kind}Mappings"][0]["size"] = 1
    return bundle


def without_hook(bundle):
    bundle.hooks = {}
    return bundle


def really_opens(bundle, hca):
    return nodes(bundle.run())[hca.uverbs.name] == "opens"


@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_rootful_container_opens_the_nodes_that_were_made_for_it(machine, hca, hcas, runtime):
    hidden = hcas.bind(HCA_FUNCTIONS[1])
    bundle = selinux.confine(container(machine, runtime, RDMA_VISIBLE_DEVICES=hca.name))

    done = bundle.run(PROBE + "echo label $(grep -o 'container_[a-z_]*' /proc/self/attr/current)")

    assert usable(done) == names(hca) | {"rdma_cm"}
    assert rows(done, "label") == [["container_t"]]
    assert hidden.name not in done.stdout


@pytest.mark.parametrize("bound", [with_volume, with_user_namespace, rootless])
def test_bound_nodes_are_refused_until_the_boolean_lets_them_open(machine, hca, bound):
    assert not really_opens(without_hook(bound(machine, hca)), hca)
    message = refusal(bound(machine, hca).run())
    assert REMEDY in message and str(hca.uverbs) in message and "infiniband_device_t" in message

    selinux.set_boolean(BOOLEAN, True)

    assert really_opens(bound(machine, hca), hca)


def test_permissive_domain_is_not_refused(machine, hca):
    assert really_opens(with_volume(machine, hca, "permissive_container_t"), hca)


def test_permissive_host_refuses_nothing(machine, hca):
    selinux.set_enforcing(False)

    assert really_opens(with_volume(machine, hca), hca)


def test_node_that_opens_but_may_not_be_mapped_is_refused(machine, hca):
    assert really_opens(without_hook(with_volume(machine, hca, "mapless_container_t")), hca)
    assert REMEDY in refusal(with_volume(machine, hca, "mapless_container_t").run())


def test_label_that_the_policy_does_not_define_counts_as_unlabeled(machine, hca):
    selinux.set_boolean(BOOLEAN, True)
    selinux.set_type(hca.uverbs, "undefined_t")

    assert not really_opens(without_hook(with_volume(machine, hca)), hca)
    # A pod's nodes are first looked at with root's capabilities, which show such a label as it is.
    message = refusal(with_volume(machine, hca).in_pod().run())
    assert "unlabeled_t" in message and str(hca.uverbs) in message


@pytest.mark.parametrize("bound", [with_volume, with_user_namespace])
def test_check_reports_denied_nodes_of_a_container_that_the_hook_never_saw(machine, hca, bound):
    bundle = without_hook(bound(machine, hca))
    pid = bundle.start()

    report = machine.json("check", "--pid", pid)
    assert nodes(bundle.exec())[hca.uverbs.name] == "closed"
    assert report["usable"] == []
    assert any(str(hca.uverbs) in p["problem"] and REMEDY in p["remedy"] for p in report["problems"]), report

    selinux.set_boolean(BOOLEAN, True)

    report = machine.json("check", "--pid", pid)
    assert (report["usable"], report["problems"]) == ([hca.name], [])
    assert nodes(bundle.exec())[hca.uverbs.name] == "opens"
