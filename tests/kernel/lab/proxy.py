"""What the host's pytest runs in place of a guest test."""

import pytest

from .batch import run_batch
from .reports import Result
from .tools import LabError

BATCHES = pytest.StashKey[dict[str, dict[str, Result]]]()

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
        batches = self.session.stash.setdefault(BATCHES, {})
        if self.boot not in batches:
            batches[self.boot] = self._run_boot()
        self.result = batches[self.boot][self.nodeid]

    def runtest(self) -> None:
        for title, text in self.result.output.items():
            self.add_report_section("in the guest", title.removeprefix("Captured "), text)
        if self.result.failures:
            pytest.fail("\n\n".join(self.result.failures), pytrace=False)

    def _run_boot(self) -> dict[str, Result]:
        selected = [item for item in self.session.items if isinstance(item, GuestTest)]
        tests = [item.nodeid for item in selected if item.boot == self.boot]
        try:
            return run_batch(self.boot, self.config.rootpath, tests)
        except (LabError, OSError) as error:
            return dict.fromkeys(tests, Result([f"cannot start guest {self.boot}: {error}"]))
