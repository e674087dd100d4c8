"""What an image requires, against what the host's driver and GPU have."""

import pytest

from devhook.families.nvidia.requirements import Platform, holds
from devhook.model.spec import Given
from devhook.samples.builder import SimulatedHost
from tests.support.plans import plan_for

T4_ON_550 = Platform(cuda=(12, 4), driver=(550, 54, 15), arch=(7, 5), brands={"tesla", "nvidia"})


def host_with(model="Tesla T4", pci_id="10de:1eb8"):
    host = SimulatedHost()
    host.nvidia_driver()
    host.gpu("0000:10:00.0", model, pci_id)
    return host


def findings(plan):
    return [(finding.level, finding.text) for finding in plan.findings if finding.check == "cuda-version"]


@pytest.mark.parametrize(
    ("requirement", "is_met"),
    [
        ("cuda>=12.4", True),
        ("CUDA>=12.4.0", True),
        ("cuda>=12.10", False),
        ("cuda=12.4,driver<551", True),
        ("cuda>=13 brand=tesla,driver>=535,driver<536", False),
        ("cuda>=13 brand=tesla,driver>=535,driver<536 brand=Tesla,driver>=550,driver<551", True),
        ("brand=geforce", False),
        ("brand!=geforce,arch>=7.0", True),
        ("arch>7.5", False),
        (" , ", True),
        ("cuda>=13 ,", False),
        ("colour=red", True),
        ("cuda>=" + "9" * 5000, True),
    ],
)
def test_requirement(requirement, is_met):
    assert holds(requirement, T4_ON_550) == is_met


def test_major_version_ahead_warns_with_both_versions_and_the_ways_out():
    (warning,) = plan_for(host_with(), nvidia="0", NVIDIA_REQUIRE_CUDA="cuda>=13.0 brand=titan").warnings

    assert "needs cuda>=13.0" in warning and "driver 550.54.15 has CUDA 12.4" in warning
    assert "older CUDA" in warning and "cuda-compat" in warning and "upgraded" in warning


@pytest.mark.parametrize(
    ("env", "levels"),
    [
        ({"NVIDIA_REQUIRE_CUDA": "cuda>=12.4"}, []),
        ({"NVIDIA_REQUIRE_CUDA": "cuda>=12.8"}, ["note"]),
        ({"CUDA_VERSION": "13.0.1"}, ["refuse"]),
        ({"CUDA_VERSION": "13.0.1", "NVIDIA_REQUIRE_CUDA": ""}, []),
        ({"NVIDIA_REQUIRE_ARCH": "arch>=8.0"}, ["refuse"]),
        ({"NVIDIA_REQUIRE_JETPACK_HOST_MOUNTS": "cuda>=99"}, []),
        ({"NVIDIA_REQUIRE_CUDA": "cuda>=13", "NVIDIA_DISABLE_REQUIRE": "True"}, []),
        ({"NVIDIA_REQUIRE_CUDA": "cuda>=13", "NVIDIA_DISABLE_REQUIRE": "0"}, ["refuse"]),
    ],
)
def test_level(env, levels):
    plan = plan_for(host_with(), {"checks": {"cuda-version": "refuse"}}, nvidia="0", **env)

    assert [level for level, _ in findings(plan)] == levels


def test_ways_out_are_only_those_that_can_help():
    geforce = host_with("NVIDIA GeForce RTX 4090", "10de:2684")
    (too_new,) = plan_for(geforce, nvidia="0", NVIDIA_REQUIRE_CUDA="cuda>=13.0").warnings
    (other_gpu,) = plan_for(host_with(), nvidia="0", NVIDIA_REQUIRE_ARCH="arch>=8.0").warnings

    assert "older CUDA" in too_new and "cuda-compat" not in too_new
    assert "another kind of GPU" in other_gpu and "driver" not in other_gpu


def test_brand_comes_from_the_model():
    env = {"nvidia": "0", "NVIDIA_REQUIRE_CUDA": "cuda>=13 brand=nvidia,driver>=550,driver<551"}

    assert not findings(plan_for(host_with("NVIDIA H100 80GB HBM3", "10de:2330"), **env))
    assert findings(plan_for(host_with("NVIDIA GeForce RTX 4090", "10de:2684"), **env))


@pytest.mark.parametrize("value", ["all", "void"])
def test_pod_is_judged_only_if_it_has_a_gpu(value):
    def in_pod(*paths):
        target = {"namespace": "a", "given": Given(frozenset(paths))}
        return findings(plan_for(host_with(), target=target, nvidia=value, NVIDIA_REQUIRE_CUDA="cuda>=13"))

    assert in_pod("/dev/nvidia0") and not in_pod()


def test_driver_newer_than_any_known_meets_every_cuda():
    host = host_with()
    host.write("/sys/module/nvidia", version="999.1")

    assert not findings(plan_for(host, nvidia="0", NVIDIA_REQUIRE_CUDA="cuda>=99"))
