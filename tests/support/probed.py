"""Images for `devhook test`, whose device libraries are the stand-in that is standins/probed.c."""

import os
import re
import shutil
from pathlib import Path

from devhook.probe import GLIBC_PARTS

from .driver import compiled
from .tools import need_tool
from .verbs import LIBRARIES, needed_by

LOG = "/log/calls"
TESTED = {"DEVHOOK_TEST": "1", "STAND_IN_LOG": LOG}


def stand_in(glibc="debian"):
    sysroot = glibc == "el8" and need_tool("el8/*/sysroot")
    old = (
        f"--sysroot={sysroot}",
        f"-B{sysroot}/usr/lib64",
        f"-L{sysroot}/usr/lib64",
        "-idirafter/usr/include",
    )
    return compiled("probed.c", "-shared", "-fPIC", *(old if sysroot else ()), "-ldl")


def furnish(machine, rootfs, *names, glibc="debian"):
    """Debian's glibc is only libc and its loader, as in an image that is cut to size. RHEL 8's is 2.28."""
    loader = next(path for path in needed_by("/bin/true") if os.path.basename(path).startswith("ld"))
    if glibc == "el8":
        source, libraries, parts = need_tool("el8/*/sysroot") / "lib64", "/lib64", GLIBC_PARTS
    else:
        source, libraries, parts = Path(LIBRARIES), LIBRARIES, ()
    for path in (loader, *(f"{libraries}/{name}" for name in ("libc.so.6", *parts))):
        machine.write(rootfs + path, "")
        shutil.copy(source / os.path.basename(path), machine.path(rootfs + path))
    for name in names or ["libibverbs.so.1"]:
        machine.write(rootfs + os.path.join(libraries, name), stand_in(glibc))
    machine.path(rootfs + LOG).parent.mkdir()
    machine.path(rootfs + LOG).parent.chmod(0o1777)
    owner = machine.path(rootfs).stat().st_uid
    machine.run("chown", "-hR", f"{owner}:{owner}", rootfs, check=True)


def calls(machine, rootfs):
    log = machine.path(rootfs + LOG)
    return sorted(log.read_text().splitlines()) if log.exists() else []


def about_the_test(done):
    """Leaves out the other checks' warnings, such as that the stand-in has no provider."""
    assert done.returncode == 0, done.stdout + done.stderr
    return re.findall(r"(?m)^devhook: warning: (.*\[(?:not-tested|test-failed|gpudirect)\])\r?$", done.stderr)
