"""conda-forge's Apptainer, as a site would have it in /usr/bin."""

import os
import re
import shutil
import stat

from .machine import USER
from .oci import PROBE
from .tools import need_tool

NAMES = ("apptainer", "singularity")
RUNSCRIPT = '#!/bin/sh\necho "run $*"\n'


class Apptainer:
    def __init__(self, machine, install=True):
        self.machine, self.prefix = machine, need_tool("apptainer").resolve()
        self.env = {"HOME": machine.add_user()["HOME"]}
        # What a test changes of the installation stays in the machine.
        layers = f"lowerdir={self.prefix},upperdir=/srv/apptainer/upper,workdir=/srv/apptainer/work"
        machine.run("mkdir", "-p", "/srv/apptainer/upper", "/srv/apptainer/work", check=True)
        machine.run("mount", "-t", "overlay", "-o", layers, "overlay", self.prefix, check=True)
        for name in NAMES:
            machine.path(f"/usr/bin/{name}").symlink_to(self.prefix / "bin/apptainer")
        self.configure(**{"binary path": f"{self.prefix}/bin:$PATH:"})
        if not machine.path("/dev/fuse").exists():
            os.mknod(machine.path("/dev/fuse"), stat.S_IFCHR, os.makedev(10, 229))
            machine.path("/dev/fuse").chmod(0o666)
        machine.path("/dev/stdout").symlink_to("fd/1")
        self.sandbox = self.image("sandbox")
        if install:
            machine.devhook("install", "apptainer", check=True)

    def configure(self, **settings):
        file = self.machine.path(self.prefix / "etc/apptainer/apptainer.conf")
        kept = (line for line in file.read_text().splitlines() if line.partition(" =")[0] not in settings)
        file.write_text("\n".join((*kept, *(f"{key} = {value}" for key, value in settings.items()), "")))

    def make_setuid(self):
        """It then runs only from the prefix that it was built for."""
        settings = self.machine.run("/usr/bin/apptainer", "buildcfg", check=True).stdout
        built_for = re.search(r"(?m)^PREFIX=(.*)", settings)[1]
        script = 'mount -t tmpfs -o mode=755 none "$1"; mkdir -p "$2"; mount --bind "$3" "$2"'
        top = "/".join(built_for.split("/")[:2])
        self.machine.run("sh", "-ec", script, "", top, built_for, self.prefix, check=True)
        for name in NAMES:
            self.machine.run("ln", "-sf", f"{built_for}/bin/apptainer", f"/usr/bin/{name}", check=True)
        starter = self.machine.path(self.prefix / "libexec/apptainer/bin/starter-suid")
        shutil.copy(starter.with_name("starter"), starter)
        starter.chmod(0o4755)

    def image(self, name):
        """A sandbox of busybox, with the scripts that Apptainer puts in every image."""
        plain, sandbox = self.machine.image(f"{name}.plain"), f"{self.machine.scratch}/{name}"
        self.machine.run("/usr/bin/apptainer", "-s", "build", "--sandbox", sandbox, plain, check=True)
        for name in ("passwd", "group"):
            self.machine.write(
                f"{sandbox}/etc/{name}", "root:x:0:" + "0::/root:/bin/sh" * (name == "passwd") + "\n"
            )
        self.machine.write(f"{sandbox}/.singularity.d/runscript", RUNSCRIPT, 0o755)
        return sandbox

    def sif(self, sandbox=None):
        sandbox = sandbox or self.sandbox
        self.machine.run("/usr/bin/apptainer", "-s", "build", "-F", f"{sandbox}.sif", sandbox, check=True)
        return f"{sandbox}.sif"

    def command(self, *options, script=PROBE, image=None):
        return ["apptainer", "exec", *options, image or self.sandbox, "sh", "-c", script]

    def call(self, *argv, user=USER, stdin="", **env):
        return self.machine.run(*argv, user=user, env=self.env | env, cwd=self.env["HOME"], stdin=stdin)

    def exec(self, *options, script=PROBE, image=None, user=USER, **env):
        return self.call(*self.command(*options, script=script, image=image), user=user, **env)
