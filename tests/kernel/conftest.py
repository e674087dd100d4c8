"""Runs the tests in guest/ on real kernels, in QEMU.

Both sides collect the same modules, so a test has the same node id on each. The host swaps every
test for a proxy. The first proxy runs all of the selected tests, in one guest for each boot.

DEVHOOK_GUEST_TIMEOUT is how many seconds a guest may go without reporting (default 300).
"""

import json
import sys
from pathlib import Path

import pytest

from .lab import layout
from .lab.reports import append_report

GUEST_TESTS = Path(__file__).with_name("guest")

# The guest reuses the byte code that the host writes while it collects.
sys.dont_write_bytecode = False


def pytest_configure(config):
    config.addinivalue_line("markers", "boots(*names): the guests that run this test (default: all x86 ones)")


def pytest_generate_tests(metafunc):
    if not metafunc.definition.path.is_relative_to(GUEST_TESTS):
        return
    marker = metafunc.definition.get_closest_marker("boots")
    names = marker.args if marker else tuple(layout.BOOTS)
    known = [*layout.BOOTS, layout.ARM64]
    if not names or not set(names) <= set(known):
        pytest.fail(f"{metafunc.definition.name}: boots{names} must be among {known}", False)
    metafunc.parametrize("boot", names, indirect=True)


if layout.IN_GUEST:

    def pytest_collection_modifyitems(items):
        selection = set(json.loads((layout.EXCHANGE / layout.SELECTION).read_text()))
        items[:] = [item for item in items if item.nodeid in selection]

    def pytest_runtest_logreport(report):
        append_report(layout.EXCHANGE / layout.REPORTS, report)

else:
    from .lab.proxy import GuestTest

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(collector):
        report = yield
        if collector.path.is_relative_to(GUEST_TESTS):
            report.result = [_on_host(node) for node in report.result]
        return report

    def _on_host(node):
        if not isinstance(node, pytest.Item):
            return node
        # Anything else, such as a unittest case, would rebind drivers on the host.
        if not hasattr(node, "callspec"):
            raise pytest.UsageError(f"{node.nodeid}: only pytest functions can run in a guest")
        return GuestTest.from_parent(node.parent, name=node.name, original=node)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(item, call):
        report = yield
        if isinstance(item, GuestTest) and call.when == "call":
            report.duration = item.result.seconds
        return report
