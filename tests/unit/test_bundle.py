"""What a config.json says about its container."""

import json

import pytest

from devhook.callers.oci_target import target_of
from devhook.oci.bundle import Bundle
from devhook.plan.stance import terms_by_family
from devhook.policy import Policy
from devhook.request import Request

NAMESPACE, SANDBOX = "io.kubernetes.pod.namespace", "io.kubernetes.cri.sandbox-namespace"


@pytest.fixture
def target(tmp_path):
    def read(process=None, **config):
        (tmp_path / "config.json").write_text(
            json.dumps({"root": {"path": "r"}, "process": process or {}, **config})
        )
        return target_of(Bundle(str(tmp_path)).config(), rootful=True, inherited_memlock=65536)

    return read


@pytest.mark.parametrize(
    ("annotations", "namespace"),
    [
        ({}, None),
        ({"io.container.manager": "libpod", "io.kubernetes.cri-o.ContainerType": "container"}, None),
        ({NAMESPACE: "a"}, "a"),
        ({SANDBOX: "a"}, "a"),
        ({NAMESPACE: "a", "io.container.manager": "libpod"}, "a"),
        ({NAMESPACE: "a", SANDBOX: "hpc"}, ""),
        ({NAMESPACE: "hpc", "io.kubernetes.cri-o.Labels": json.dumps({NAMESPACE: "a"})}, ""),
        ({"io.kubernetes.cri.container-type": "container"}, ""),
    ],
)
def test_pod_cannot_annotate_its_way_into_another_namespace(target, annotations, namespace):
    assert target(annotations=annotations).caller.namespace == namespace


def test_pod_with_no_annotations_is_known_by_its_cgroup(target):
    assert target(linux={"cgroupsPath": "kubepods-besteffort-pod1.slice:docker:abc"}).caller.namespace == ""


@pytest.mark.parametrize(
    ("capabilities", "rules", "privileged"),
    [
        (["CAP_SYS_ADMIN"], [{"allow": False}, {"allow": True, "access": "rwm"}], True),
        (["CAP_SYS_ADMIN"], [{"allow": False}], False),
        (["CAP_SYS_ADMIN"], [{"allow": True, "access": "m"}], False),
        (["CAP_SYS_ADMIN"], None, False),
        ([], [{"allow": True}], False),
    ],
)
def test_privileged_means_that_it_may_open_every_device_anyway(target, capabilities, rules, privileged):
    process = {"capabilities": {"bounding": capabilities}}

    assert target(process, linux={"resources": {"devices": rules}}).spec.privileged == privileged


def test_memlock_is_the_specs_or_the_runtimes_unless_a_capability_lifts_it(target):
    lifted = {"capabilities": {"bounding": ["CAP_IPC_LOCK"]}}

    assert target().spec.memlock == 65536
    assert target({"rlimits": [{"type": "RLIMIT_MEMLOCK", "soft": 5, "hard": 9}]}).spec.memlock == 5
    assert target(lifted).spec.memlock is None
    assert target({**lifted, "user": {"uid": 1000}}).spec.memlock == 65536


def toolkit_serves(target):
    return terms_by_family(Request({}), Policy({}), target)["nvidia"].stance.beside_tool


def test_cdi_hooks_mean_that_the_toolkit_serves_it(target):
    assert toolkit_serves(target(hooks={"createContainer": [{"path": "/usr/bin/nvidia-cdi-hook"}]}))


def test_containerds_own_gpu_hook_is_the_toolkit_too(target):
    hook = {
        "path": "/usr/bin/containerd",
        "args": ["containerd", "oci-hook", "--", "/usr/bin/nvidia-container-cli"],
    }

    assert toolkit_serves(target(hooks={"prestart": [hook]})) and not toolkit_serves(target())


@pytest.mark.parametrize(
    ("source", "namespace"),
    [("/var/lib/kubelet/pods/1/etc-hosts", ""), ("/data/pods/run/overlay-containers/1/userdata/hosts", None)],
)
def test_pod_is_known_by_the_kubelets_mounts(target, source, namespace):
    assert target(mounts=[{"destination": "/etc/hosts", "source": source}]).caller.namespace == namespace
