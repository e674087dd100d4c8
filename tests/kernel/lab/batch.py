"""One boot, running a list of tests in one pytest process."""

import compileall
import json
import os
import shlex
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from tests.support.tools import TOOLS

from . import layout
from .kernels import arm64_kernel, fetch_kernel
from .modules import build_modules
from .qemu import run_machine
from .reports import Result, read_results

CONSOLE_LINES = 60
ARM64_PYTHON = TOOLS / "python-arm64/bin/python"


def run_batch(boot: str, root: Path, tests: list[str]) -> dict[str, Result]:
    """Return a result for every node id in `tests`, whatever happens to the guest."""
    patience = float(os.environ.get("DEVHOOK_GUEST_TIMEOUT", 300))
    if boot == layout.ARM64:
        kernel, cgroup_version, modules = arm64_kernel(), 2, []
    else:
        series, cgroup_version = layout.BOOTS[boot]
        kernel = fetch_kernel(series)
        modules = build_modules(kernel)
    compile_project(root)
    with tempfile.TemporaryDirectory(prefix="devhook-guest-") as folder:
        exchange = Path(folder)
        for module in modules:
            shutil.copy(module, exchange)
        (exchange / "run-tests").write_text(_script(boot, root, tests, patience))
        (exchange / layout.SELECTION).write_text(json.dumps(tests))
        (exchange / layout.REPORTS).touch()
        ending = run_machine(kernel, cgroup_version, exchange, patience)
        results = read_results(exchange / layout.REPORTS)
        console = (exchange / "console").read_bytes().decode(errors="replace").replace("\r", "")

    tail = "\n".join(console.splitlines()[-CONSOLE_LINES:])
    for test in tests:
        result = results.setdefault(test, Result())
        if not result.finished:
            result.failures.append(f"guest {boot} {ending} without finishing this test. Console:\n{tail}")
    return results


def compile_project(root: Path) -> None:
    """Compiling is many times slower under emulation, and the guest's byte code dies with it."""
    for folder in ("hook", "tests"):
        compileall.compile_dir(root / folder, quiet=2)


def _script(boot: str, root: Path, tests: list[str], patience: float) -> str:
    python = ARM64_PYTHON if boot == layout.ARM64 else Path(sys.executable)
    environment = {
        layout.BOOT_VARIABLE: boot,
        "HOME": "/root",
        "LANG": "C.UTF-8",
        "PATH": f"{python.parent}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TMPDIR": "/scratch",
    }
    if boot == layout.ARM64:
        # pytest is pure Python, so this machine's serves.
        environment["PYTHONPATH"] = f"{root}/hook:{sysconfig.get_path('purelib')}"
    command = ["env", *(f"{name}={value}" for name, value in environment.items())]
    command += [str(python), "-m", "pytest", f"--rootdir={root}", "-p", "no:cacheprovider"]
    command += ["-o", "addopts=", "-vv", "--color=no", "--tb=short", "--continue-on-collection-errors"]
    # Puts a stuck test's stack on the console before the host gives up.
    command += ["-o", f"faulthandler_timeout={patience * 0.8}"]
    command += dict.fromkeys(test.partition("::")[0] for test in tests)
    return f"cd {shlex.quote(str(root))} && exec {shlex.join(command)}\n"
