"""The programs that tests need, and what happens when one is missing."""

import os
import shutil
from pathlib import Path

import pytest

REPO = Path(__file__).resolve().parents[2]
TOOLS = REPO / ".tools"
BUILDS = ("source", "packaged")
# Which devhook a simulated machine gets, unless a test names one.
BUILD = os.environ.get("DEVHOOK_TEST_BUILD") or "source"


def missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}; `make test` as root installs it")


def need_root():
    if os.geteuid() != 0:
        missing("root")


def need(program):
    return shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin:/sbin") or missing(program)


def need_tool(pattern):
    """Something that scripts/setup puts under .tools."""
    return next(TOOLS.glob(pattern), None) or missing(f".tools/{pattern}")
