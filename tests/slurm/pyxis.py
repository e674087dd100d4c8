"""pyxis: the real one where PYXIS names its plugin, or else a stand-in that treats hooks as it does."""

import os
import shlex
from pathlib import Path

from tests.support.enroot import Enroot
from tests.support.machine import USER
from tests.support.oci import PROBE
from tests.support.tools import need

PLUGIN = os.environ.get("PYXIS")
PACKED_IMAGE = "/srv/work/image.sqsh"


class Pyxis:
    def __init__(self, machines):
        for machine in machines:
            self.enroot = Enroot(machine, "real" if PLUGIN else "stand-in")
            os.chown(machine.path(self.enroot.env["ENROOT_DATA_PATH"]), USER, USER)
            machine.write(f"{self.enroot.rootfs}/etc/environment", "PATH=/bin\n")
            if PLUGIN:
                self._install_real(machine)

    def _install_real(self, machine):
        plugin = machine.write("/usr/lib/spank_pyxis.so", Path(PLUGIN).read_bytes())
        machine.write("/etc/slurm/plugstack.conf", f"required {plugin}\n")
        # pyxis does not let a job choose enroot's directories.
        settings = shlex.join(f"{name}={value}" for name, value in self.enroot.env.items())
        machine.write(
            "/usr/local/sbin/enroot", f'#!/bin/sh\nexec env {settings} {self.enroot.program} "$@"\n', 0o755
        )
        machine.run(need("mksquashfs"), self.enroot.rootfs, PACKED_IMAGE, check=True)

    def another_image(self, machines, change):
        """Returns a copy of the usual one, to which `change(machine, rootfs)` was done."""
        rootfs = f"{self.enroot.rootfs}-{os.urandom(3).hex()}"
        for machine in machines:
            machine.run("cp", "-a", self.enroot.rootfs, rootfs, check=True)
            change(machine, rootfs)
            if PLUGIN:
                machine.run(need("mksquashfs"), rootfs, f"{rootfs}.sqsh", check=True)
        return f"{rootfs}.sqsh" if PLUGIN else rootfs

    def srun(self, *options, script=PROBE, name="", image=""):
        """The command line of a step whose tasks run `script` in one container on each node."""
        if PLUGIN:
            named = [f"--container-name={name}"] if name else []
            return [
                "srun",
                *options,
                f"--container-image={image or PACKED_IMAGE}",
                *named,
                "/bin/sh",
                "-c",
                script,
            ]
        settings = (f"{name}={value}" for name, value in self.enroot.env.items())
        stand_in = f"{self.enroot.machine.repo}/tests/standins/pyxis-task"
        return ["srun", *options, "env", *settings, "sh", stand_in, image or self.enroot.rootfs, name, script]
