"""The comparison that the other tests rest on lets additions through, and nothing else."""

import pytest

from .comparison import losses

OLD = {"nodes": [{"path": "/dev/a"}], "findings": [{"level": "error", "finding": "it is gone"}], "pid": 7}


def test_additions_and_rewording_are_no_loss():
    findings = [{"level": "note", "finding": "new"}, {"level": "error", "finding": "missing", "check": "x"}]

    assert (
        losses(OLD, {"nodes": [{"path": "/dev/a", "mode": 6}], "findings": findings, "pid": 8, "more": 1})
        == []
    )


@pytest.mark.parametrize(
    "change",
    [
        {"nodes": [{"path": "/dev/b"}]},
        {"nodes": [{"path": "/dev/a"}, {"path": "/dev/b"}]},
        {"findings": []},
        {"findings": [{"level": "error"}]},
        {"findings": [{"level": "warning", "finding": "it is gone"}]},
        {"pid": "7"},
    ],
)
def test_other_changes_are_losses(change):
    assert losses(OLD, OLD | change)
