"""A root filesystem in a directory, to be changed, inspected and then asked for its own answer."""

import os
import shutil
import subprocess
from pathlib import Path

from devhook.linux.image import Image
from devhook.linux.rooted import Root

from .machine import Machine
from .tools import need, need_root
from .verbs import add_verbs


class Rootfs:
    def __init__(self, top):
        self.top = Path(top)
        shutil.copy(need("busybox"), self.vacate("/bin/busybox"))
        self.root = Root(os.open(top, os.O_PATH))

    def path(self, path):
        return self.top / path.lstrip("/")

    def vacate(self, path):
        """Returns a place with a parent and nothing in it."""
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).unlink(missing_ok=True)
        return self.path(path)

    def write(self, path, content):
        self.vacate(path).write_bytes(os.fsencode(content))

    def move(self, path, to):
        self.path(path).rename(self.vacate(to))

    def add_verbs(self, *providers, programs=()):
        add_verbs(Machine(self.top), self.top, providers, programs)

    def image(self, **env):
        return Image(self.root, env)

    def ldconfig(self, *directories, form="new"):
        need_root()
        self.write("/etc/ld.so.conf", "\n".join(directories))
        subprocess.run([need("ldconfig"), "-X", "-r", self.top, "-c", form], capture_output=True, check=True)

    def run(self, *argv, **env):
        need_root()
        variables = [f"{name}={value}" for name, value in env.items()]
        # The variables are set inside, or they would steer this machine's loader as it starts chroot.
        command = [need("chroot"), self.top, "/bin/busybox", "env", "-i", *variables, *argv]
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30)

    def close(self):
        os.close(self.root.fd)
