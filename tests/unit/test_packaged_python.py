"""The bundle's Python is built for glibc 2.17, and so has less in it than the one that runs the tests."""

import ctypes
import errno
import importlib
import marshal
import re
import runpy
import subprocess
from pathlib import Path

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


REWRITTEN = (
    "json.scanner",
    "json.decoder",
    "tomllib._re",
    "devhook.slurm.config",
    "devhook.formats.hostlist",
)


def test_patterns_that_the_build_compiles_are_those_that_re_would(monkeypatch):
    monkeypatch.syspath_prepend(REPO / "packaging/pyinstaller")
    compiled, count = runpy.run_path(REPO / "packaging/pyinstaller/archive.py")["_compiled"], 0
    for name in REWRITTEN:
        usual = importlib.import_module(name)
        rewritten = {"__name__": name, "__package__": usual.__package__}
        exec(marshal.loads(compiled(name, Path(usual.__file__).read_bytes(), False)), rewritten)

        patterns = {key: value for key, value in vars(usual).items() if isinstance(value, re.Pattern)}
        assert {key: rewritten[key] for key in patterns} == patterns
        assert all(rewritten[key].groupindex == value.groupindex for key, value in patterns.items())
        assert rewritten["re"] is not re and rewritten["re"].escape is re.escape
        count += len(patterns)
    assert count >= 8


def test_light_ctypes_has_what_the_source_uses_and_agrees_with_the_real_one():
    light = runpy.run_path(REPO / "packaging/pyinstaller/light_ctypes.py")
    source = "".join(path.read_text() for path in (REPO / "hook/devhook/linux").glob("*.py"))
    used = set(re.findall(r"ctypes\.(\w+)", source))

    assert "CDLL" in used and used <= light.keys()
    for name in (name for name in used if name.startswith("c_")):
        assert bytes(light[name](-2)) == bytes(getattr(ctypes, name)(-2))
    for arguments in ((b"a\0b",), (b"ab", 2), (b"ab", 9), (3,)):
        assert light["create_string_buffer"](*arguments).raw == ctypes.create_string_buffer(*arguments).raw
    assert (light["CDLL"](None, use_errno=True).close(-1), light["get_errno"]()) == (-1, errno.EBADF)
