"""Sweeps take killed writers' files, and nothing else."""

import fcntl
import os

import pytest

from devhook.linux.files import write_atomically
from devhook.linux.temporaries import sweep


def test_next_write_sweeps_its_own_files_temporaries_alone(tmp_path):
    others = {".theirs.0123456789ab.tmp", ".ours.swap.tmp"}
    for name in (".ours.0123456789ab.tmp", *others):
        (tmp_path / name).touch()

    write_atomically(f"{tmp_path}/ours", "text")

    assert set(os.listdir(tmp_path)) == {"ours", *others}


@pytest.mark.parametrize(("module", "step"), [(fcntl, "flock"), (os, "fchmod"), (os, "rename")])
def test_sweep_in_the_middle_of_a_write_does_not_spoil_it(tmp_path, monkeypatch, module, step):
    def after_a_sweep(*arguments):
        monkeypatch.undo()
        sweep(str(tmp_path))
        return getattr(module, step)(*arguments)

    monkeypatch.setattr(module, step, after_a_sweep)
    write_atomically(f"{tmp_path}/record", "text")

    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"record": "text"}
