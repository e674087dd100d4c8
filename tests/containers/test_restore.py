"""`restore` from a checkpoint, with real runtimes and a stand-in for CRIU."""

import pytest

from tests.support.cases import FIFTH, FIFTH_NODES
from tests.support.machine import PROGRAM
from tests.support.oci import Bundle, refusal
from tests.support.restore import passing_on_to_echo, restore

REASON = "cannot be given or verified in a restore from a checkpoint"
NODES = [f"/dev/infiniband/{name}" for name in sorted(FIFTH_NODES)]


@pytest.mark.parametrize("runtime", ["runc", "current-runc"])
@pytest.mark.parametrize("route", ["hook", "cdi"])
def test_hook_that_runc_runs_too_early_refuses_with_the_reason(machine, route, runtime):
    bundle = Bundle(machine, runtime, **(FIFTH if route == "hook" else {}))
    if route == "cdi":
        hook = {"path": PROGRAM, "args": ["devhook", "prestart", "--cdi", "rdma=mlx5_4"]}
        bundle.grant(*NODES).hooks = {"createRuntime": [hook]}

    assert REASON in refusal(restore(bundle))
    assert REASON in machine.devhook("why", bundle.name).stdout


@pytest.mark.parametrize("runtime", ["runc", "crun"])
def test_wrapper_refuses_with_the_reason(machine, runtime):
    assert REASON in refusal(restore(Bundle(machine, runtime, **FIFTH).through_wrapper()))


def test_wrapper_passes_on_a_container_that_asks_for_nothing(machine):
    assert " restore --image-path " in restore(passing_on_to_echo(Bundle(machine))).stdout


def test_all_for_hardware_that_the_host_lacks_stops_no_restore(machine):
    by_hook, by_wrapper = (Bundle(machine, AMD_VISIBLE_DEVICES="all") for _ in range(2))

    assert REASON not in restore(by_hook).stderr
    assert " restore --image-path " in restore(passing_on_to_echo(by_wrapper)).stdout


@pytest.mark.parametrize("in_pod", [False, True])
def test_wrapper_passes_on_only_a_spec_that_has_every_node(machine, in_pod):
    whole, partial = (passing_on_to_echo(Bundle(machine, **FIFTH)) for _ in range(2))
    if in_pod:
        whole.in_pod(), partial.in_pod()

    assert " restore --image-path " in restore(whole.grant(*NODES)).stdout
    assert REASON in refusal(restore(partial.grant("/dev/infiniband/uverbs4")))
