"""The bundle's Python is built for glibc 2.17, and so has less in it than the one that runs the tests."""

import re
import subprocess

from tests.support.tools import REPO, need_tool

SOURCE = "".join(path.read_text() for path in (REPO / "hook").rglob("*.py"))
MODULES = "os|signal|select|fcntl|socket|time|errno"
PRINT_MISSING = """
import importlib, sys
for name in sys.argv[1:]:
    module, attribute = name.split(".")
    if not hasattr(importlib.import_module(module), attribute):
        print(name)
"""


def test_it_has_every_system_call_that_the_source_names():
    names = set(re.findall(rf"(?<![\w./])(?:{MODULES})\.\w+", SOURCE))
    argv = [need_tool("python/bin/python"), "-c", PRINT_MISSING, *names]

    assert "os.fork" in names
    assert subprocess.run(argv, capture_output=True, text=True, check=True).stdout == ""
