"""`[defaults]` and `enforce = false`, through the shipped guards and real runtimes."""

import json

import pytest

from tests.support.cases import FIFTH, FIFTH_NODES, QUIET_POLICY
from tests.support.enroot import Enroot
from tests.support.machine import PROGRAM
from tests.support.oci import Bundle, shown, usable
from tests.support.routes import Job, warned, warnings
from tests.support.tools import REPO

DEFAULT = f'{QUIET_POLICY}\n[defaults]\nMELLANOX_VISIBLE_DEVICES = "mlx5_4"\n'
AS_SAVED = {
    "plain": DEFAULT.encode(),
    "windows": b"\xef\xbb\xbf" + DEFAULT.replace("\n", "\r\n").encode(),
    "dotted": f"defaults.MELLANOX_VISIBLE_DEVICES='mlx5_4'\n{QUIET_POLICY}".encode(),
}


@pytest.mark.parametrize("path", ["policy.toml", "policy.d/10-site.toml"])
@pytest.mark.parametrize("form", AS_SAVED)
def test_default_reaches_a_container_that_sets_nothing(machine, enroot_on, form, path):
    machine.write(f"/etc/devhook/{path}", AS_SAVED[form])

    for done in (Bundle(machine).run(), Bundle(machine).through_wrapper().run()):
        assert usable(done) == FIFTH_NODES
    assert {name for name in shown(enroot_on(machine).start()) if "mlx5" in name} == {"mlx5_4"}


@pytest.mark.parametrize("value", ["", "void"])
def test_default_leaves_a_container_that_declines(machine, value):
    machine.set_policy(DEFAULT)

    assert usable(Bundle(machine, MELLANOX_VISIBLE_DEVICES=value).run()) == set()


def test_default_of_a_broken_device_only_warns(machine):
    machine.set_policy(DEFAULT)
    machine.path("/dev/infiniband/uverbs4").unlink()

    assert "uverbs4 is missing" in "".join(warnings(Bundle(machine).run()))


@pytest.mark.source_only
def test_guards_skip_for_a_default_that_is_commented_out(machine, enroot_on):
    machine.set_policy((REPO / "examples/policy.toml").read_text())
    machine.write(PROGRAM, "#!/bin/sh\nexit 1\n", 0o755)
    enroot = enroot_on(machine)

    assert (Bundle(machine).run("true").returncode, enroot.start("true").returncode) == (0, 0)
    machine.set_policy(DEFAULT)
    assert Bundle(machine).run("true").returncode and enroot.start("true").returncode


@pytest.mark.parametrize("route", ["hook", "wrapper", "cdi", "enroot", "real-enroot"])
def test_report_only_starts_what_would_be_refused_and_records_why(machine, route):
    job = Job(machine, route, 3, 4, DEVHOOK_STRICT="1")
    machine.path("/dev/infiniband/uverbs4").unlink()
    assert job.run().returncode != 0

    machine.set_policy("enforce = false")
    done = job.run()

    assert "uverbs3" in usable(done)
    assert any("uverbs4 is missing" in warning for warning in warnings(done))
    (record,) = json.loads(job.why("--json").stdout)["warnings"]
    assert "uverbs4 is missing" in record["message"]


@pytest.mark.parametrize("wrapped", [False, True])
def test_report_only_withholds_what_policy_denies(machine, wrapped):
    machine.set_policy(f'enforce = false\ndeny = ["mlx5_4"]\n{QUIET_POLICY}')
    bundle = Bundle(machine, **FIFTH)

    done = (bundle.through_wrapper() if wrapped else bundle).run()

    assert "withheld" in warned(done) and usable(done) <= {"rdma_cm"}


@pytest.mark.parametrize("directory", ["/etc/devhook", "/etc/devhook/policy.d"])
def test_doctor_finds_an_empty_policy_directory_that_stops_every_job(machine, directory):
    enroot = Enroot(machine)
    machine.run("mkdir", "-p", "-m", "700", directory, check=True)

    assert enroot.start(**FIFTH).returncode != 0
    assert "users cannot read" in machine.devhook("doctor", "--engine=enroot").stdout
