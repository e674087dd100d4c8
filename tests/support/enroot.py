"""enroot: the real one where it is on PATH, and everywhere a stand-in that keeps its contract with hooks."""

import os
import shutil
from pathlib import Path

import pytest

from .machine import USER
from .oci import PROBE
from .tools import REPO


class Enroot:
    def __init__(self, machine, kind="stand-in"):
        self.machine, self.kind = machine, kind
        home = machine.add_user()["HOME"]
        self.rootfs = machine.image("home/data/job", USER)
        self.env = {
            f"ENROOT_{name.upper()}_PATH": f"{home}/{name}" for name in ("data", "runtime", "cache", "config")
        }
        self.env["ENROOT_SYSCONF_PATH"] = "/etc/enroot"
        self.add_hook("99-devhook.sh", (REPO / "enroot/hooks.d/99-devhook.sh").read_text())
        if kind == "real":
            # enroot is in no package registry, so even CI goes without it.
            self.program = shutil.which("enroot") or pytest.skip("enroot is not on PATH")
            prefix = Path(self.program).parents[1]
            self.stock = next(path for path in (prefix / "etc/enroot", Path("/etc/enroot")) if path.is_dir())
            machine.write(
                "/etc/enroot/mounts.d/system.fstab", (self.stock / "mounts.d/10-system.fstab").read_text()
            )
            self.add_hook("10-devices.sh", (self.stock / "hooks.d/10-devices.sh").read_text())
            self.env["PATH"] = f"{os.path.dirname(self.program)}:/usr/bin:/bin"

    def add_hook(self, name, script):
        self.machine.write(f"/etc/enroot/hooks.d/{name}", script, 0o755)

    def command(self, script, image_env=(), remap_root=False):
        path, text = f"{self.rootfs}/etc/environment", "".join(f"{line}\n" for line in image_env)
        file = self.machine.path(path)
        # Only if it changes, for starts that run side by side share it.
        if file.is_symlink() or not file.is_file() or file.read_bytes() != text.encode():
            self.machine.write(path, text)
        if self.kind == "real":
            return [self.program, "start", *(["--root"] if remap_root else []), "job", "sh", "-c", script]
        identity = ["--map-root-user"] if remap_root else ["--map-current-user", "--keep-caps"]
        stand_in = f"{self.machine.repo}/tests/standins/enroot-start"
        return [
            "/usr/bin/unshare",
            *identity,
            "--mount",
            "--propagation=unchanged",
            "/bin/sh",
            stand_in,
            self.rootfs,
            script,
        ]

    def start(self, script=PROBE, image_env=(), remap_root=False, **env):
        return self.machine.run(*self.command(script, image_env, remap_root), user=USER, env=self.env | env)

    def spawn(self, **env):
        job = self.machine.spawn(*self.command("echo up; cat"), user=USER, env=self.env | env)
        while (line := job.stdout.readline()) != "up\n":
            assert line.startswith("devhook: warning"), line
        return job
