"""What the host's pytest runs in place of a guest test."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.arm64.builds import need_arm64
from tests.support.tools import need, need_tool

from . import layout
from .batch import run_batch
from .reports import Result
from .tools import LabError

BATCHES = pytest.StashKey[dict[str, Result]]()

# The guest acts on these. On the host they would hide its verdict.
GUEST_ONLY_MARKS = {"skip", "skipif", "xfail"}


class GuestTest(pytest.Item):
    def __init__(self, *, original: pytest.Function, **arguments) -> None:
        super().__init__(**arguments)
        self.original = original
        self.boot: str = original.callspec.params["boot"]
        self.own_markers += original.own_markers
        self.keywords.update({mark.name: mark for mark in self.own_markers})
        self.result = Result()

    def iter_markers_with_node(self, name=None):
        pairs = super().iter_markers_with_node(name)
        return ((node, mark) for node, mark in pairs if mark.name not in GUEST_ONLY_MARKS)

    def reportinfo(self):
        return self.original.reportinfo()

    def setup(self) -> None:
        if self.boot == layout.ARM64:
            need("qemu-system-aarch64"), need_tool("arm64-guest/ready"), need_arm64("devhook_*_arm64.deb")
        if BATCHES not in self.session.stash:
            self.session.stash[BATCHES] = self._run_boots()
        self.result = self.session.stash[BATCHES][self.nodeid]

    def runtest(self) -> None:
        for title, text in self.result.output.items():
            self.add_report_section("in the guest", title.removeprefix("Captured "), text)
        if self.result.failures:
            pytest.fail("\n\n".join(self.result.failures), pytrace=False)

    def _run_boots(self) -> dict[str, Result]:
        """Each guest has one CPU, so they run side by side, the longest first."""
        tests: dict[str, list[str]] = {}
        for item in self.session.items:
            if isinstance(item, GuestTest):
                tests.setdefault(item.boot, []).append(item.nodeid)
        boots = sorted(tests, key=lambda boot: -len(tests[boot]))
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            batches = pool.map(lambda boot: self._run_boot(boot, tests[boot]), boots)
            return {test: result for batch in batches for test, result in batch.items()}

    def _run_boot(self, boot: str, tests: list[str]) -> dict[str, Result]:
        try:
            return run_batch(boot, self.config.rootpath, tests)
        except (LabError, OSError) as error:
            return dict.fromkeys(tests, Result([f"cannot start guest {boot}: {error}"]))
