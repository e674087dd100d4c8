"""Installed outside the checkout, the command runs and has its hook files."""

import shutil
import subprocess
import sys

import pytest

from tests.support.tools import REPO, need


def run(*argv, cwd="/"):
    return subprocess.run(list(map(str, argv)), cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_command_runs(tmp_path, source):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, REPO)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        # A repository of the work tree, which may be ahead of its last commit.
        clone = tmp_path / "clone"
        shutil.copytree(REPO, clone, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "dist"))
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            run(need("git"), "-c", "user.name=test", "-c", "user.email=", *arguments, cwd=clone)
        requirement = f"git+file://{clone}"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(tmp_path / "venv/bin/pip", "install", "--quiet", requirement)
    devhook, python = tmp_path / "venv/bin/devhook", tmp_path / "venv/bin/python"

    assert "uverbs4" in run(devhook, "plan", "--host=six-adapters", "MELLANOX_VISIBLE_DEVICES=82:00.0")
    assert run(f"{devhook}-runtime", "--devhook-runtime=/bin/echo", "state", "x") == "state x\n"
    guards = "from devhook.install.guards import *\n"
    guards += "print(hook_json('/x'), *map(guard_script, (OCI_GUARD, ENROOT_HOOK)))"
    assert run(python, "-c", guards).count(f"exec {python} -I -m devhook ") == 2
