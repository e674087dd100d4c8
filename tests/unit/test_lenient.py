"""A read error that leaves it open whether a lenient family's variable only warns."""

import errno

import pytest

from devhook.host.pci import DEVICES
from devhook.inventory import Inventory
from devhook.plan import make_plan
from devhook.plan.target import Target
from devhook.policy import Policy
from devhook.request import Request
from devhook.samples import amd_slingshot, six_adapters
from devhook.snapshot import SnapshotHost
from tests.support.plans import chosen, plan_for, refused


def unsure_host(unread):
    host = six_adapters()
    host.function("0000:e0:00.0", "8086:1521", "0x020000", "igb")
    function = f"{DEVICES}/0000:e0:00.0"
    paths = [DEVICES] if unread == "bus" else [f"{function}/class", f"{function}/vendor"]
    return host.snapshot() | {"errors": dict.fromkeys(paths, errno.EIO)}


@pytest.mark.parametrize("family", ["amd", "cxi"])
@pytest.mark.parametrize("unread", ["bus", "function"])
class TestUnsureHost:
    @pytest.mark.parametrize("value", ["0", "name", "all", "all,name", "0-99999"])
    def test_refusal_gives_the_error_first_and_once(self, family, unread, value):
        lines = refused(plan_for(unsure_host(unread), **{family: value})).splitlines()

        assert [line for line in lines if "Input/output error" in line] == lines[:1]

    def test_container_that_wants_none_starts(self, family, unread):
        assert chosen(plan_for(unsure_host(unread), **{family: "none"})) == []


class FailsOnce(SnapshotHost):
    def __init__(self, host, path):
        super().__init__(host.snapshot())
        self.failing = path

    def fail_at(self, path):
        if path == self.failing:
            self.failing = None
            raise OSError(errno.EIO, "Input/output error", path)

    def entries(self, path):
        self.fail_at(path)
        return super().entries(path)

    def stat(self, path):
        self.fail_at(path)
        return super().stat(path)

    def plan(self, **env):
        return make_plan(Request(env), Inventory(self), Policy({}), Target())


@pytest.mark.parametrize("env", [{"AMD_VISIBLE_DEVICES": "name"}, {"CXI_VISIBLE_DEVICES": "auto"}])
def test_error_that_does_not_come_again_is_still_named(env):
    assert f"{DEVICES}: Input/output error" in refused(FailsOnce(six_adapters(), DEVICES).plan(**env))


def test_toolkit_that_cannot_be_looked_up_is_named_only_where_it_decides():
    toolkit = "/usr/bin/amd-container-runtime"
    unknown, known = (FailsOnce(amd_slingshot(), toolkit).plan(AMD_VISIBLE_DEVICES=index) for index in "90")

    assert f"{toolkit}: Input/output error" in refused(unknown)
    assert chosen(known) == ["renderD128"]
