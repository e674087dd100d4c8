"""What a start cannot bring about at will: an overlong warning, an old kernel, and a lost race for room."""

import errno
import os
import select
import subprocess

import pytest

from devhook.container.stderr import tell_container
from devhook.linux import syscalls


@pytest.fixture
def init_with(monkeypatch):
    """Starts a process that stands in for both the container's init and its runtime."""
    started = []

    def start(stderr):
        started.append(
            subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=stderr)
        )
        monkeypatch.setattr(os, "getppid", lambda: started[-1].pid)
        return started[-1]

    yield start
    for process in started:
        process.communicate()


@pytest.fixture
def old_kernel(monkeypatch):
    def missing(_pid):
        raise OSError(errno.ENOSYS, "pidfd_open")

    monkeypatch.setattr(syscalls, "pidfd_open", missing)


def test_long_text_is_cut_between_characters_to_one_atomic_write(init_with):
    init = init_with(subprocess.PIPE)

    assert tell_container(init.pid, "x" + "é" * 9000)

    data = os.read(init.stderr.fileno(), 65536)
    assert len(data) <= select.PIPE_BUF and data.decode().endswith("é... (the rest: devhook why)\n")


@pytest.mark.parametrize(("mode", "expected"), [("a", "earlier\nwarning\n"), ("r", "earlier\n")])
def test_old_kernel_appends_only_where_the_container_may(init_with, old_kernel, tmp_path, mode, expected):
    log = tmp_path / "log"
    log.write_text("earlier\n")
    with log.open(mode) as stderr:
        told = tell_container(init_with(stderr).pid, "warning")

    assert (told, log.read_text()) == (mode == "a", expected)


def test_pipe_that_fills_after_the_check_for_room_is_given_up(init_with, monkeypatch):
    init = init_with(subprocess.PIPE)
    while tell_container(init.pid, "x" * 4000):
        pass

    with monkeypatch.context() as patch:
        patch.setattr(select, "select", lambda *sets: sets[:3])
        assert not tell_container(init.pid, "x" * 4000)
