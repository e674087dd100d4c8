"""Images with real loaders, and one way to start them through the hook, the wrapper or enroot."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.support.driver import compiled
from tests.support.enroot import Enroot
from tests.support.machine import USER
from tests.support.oci import Bundle
from tests.support.tools import missing, need, need_tool
from tests.support.verbs import needed_by

from .hosts import MULTIARCH

ROUTES = ("hook", "wrapper", "enroot")
every_route = pytest.mark.parametrize("route", ROUTES)
LOADER = "ld-linux-x86-64.so.2"
GLIBC = (LOADER, "libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1", "libutil.so.1")
COMPAT = "/usr/local/cuda/compat"


def system_library(name):
    path = Path(MULTIARCH, name)
    return str(path) if path.exists() else missing(name)


def initialised(done):
    """The libraries that the loader got as far as starting, in a run with LD_DEBUG=files."""
    return {os.path.basename(path) for path in re.findall(r"calling init: (\S+)", done.stderr)}


def listed(text):
    """The entries in the output of `ldconfig -p`, as name, kind and path."""
    return re.findall(r"^\t(\S+) \((.*)\) => (.*)$", text, re.MULTILINE)


def said(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


class Job:
    """Its image is busybox with Debian's or RHEL 8's glibc, or with none."""

    def __init__(self, machine, route="hook", glibc="debian", runtime="runc", owner=0):
        self.machine, self.route = machine, route
        self.enroot = Enroot(machine) if route == "enroot" else None
        self.bundle = None if self.enroot else Bundle(machine, runtime, owner)
        self.rootfs = (self.enroot or self.bundle).rootfs
        self.owner = USER if self.enroot else owner
        self.read_only, self.remap_root = False, True
        if route == "wrapper":
            self.bundle.through_wrapper()
        if glibc:
            self._add_glibc(glibc)

    def path(self, path):
        """From out here an absolute link in the image would lead to this machine, so none may be passed."""
        found = self.machine.path(self.rootfs + path)
        above = (self.machine.path(self.rootfs + str(parent)) for parent in Path(path).parents)
        assert not any(parent.is_symlink() and parent.readlink().is_absolute() for parent in above), path
        return found

    def vacate(self, path):
        place = self.path(path)
        place.parent.mkdir(parents=True, exist_ok=True)
        if place.is_dir() and not place.is_symlink():
            shutil.rmtree(place)
        place.unlink(missing_ok=True)
        return place

    def write(self, path, content, mode=0o644):
        self.vacate(path)
        self.machine.write(self.rootfs + path, content, mode)

    def copy(self, source, path):
        shutil.copy(source, self.vacate(path))

    def link(self, path, target):
        self.vacate(path).symlink_to(target)

    def _add_glibc(self, kind):
        sysroot = need_tool("el8/*/sysroot")
        is_debian = kind == "debian"
        self.libraries = MULTIARCH if is_debian else "/usr/lib64"
        for name in GLIBC:
            self.copy(Path(MULTIARCH if is_debian else sysroot / "lib64", name), f"{self.libraries}/{name}")
        self.copy(need("ldconfig") if is_debian else sysroot / "sbin/ldconfig", "/usr/sbin/ldconfig")
        for name in ("lib", "lib64", "sbin"):
            self.link(f"/{name}", f"usr/{name}")
        self.write("/etc/ld.so.conf", "include /etc/ld.so.conf.d/*.conf\n")
        for directory in ("/etc/ld.so.conf.d", "/var/cache/ldconfig", "/usr/bin", "/usr/lib"):
            self.path(directory).mkdir(parents=True, exist_ok=True)
        if is_debian:
            self.link(f"/usr/lib64/{LOADER}", f"../lib/x86_64-linux-gnu/{LOADER}")
            self.write("/etc/ld.so.conf.d/x86_64-linux-gnu.conf", f"/lib/x86_64-linux-gnu\n{MULTIARCH}\n")
        flags = (f"--sysroot={sysroot}", f"-B{sysroot}/usr/lib64", f"-L{sysroot}/usr/lib64", "-ldl")
        self.write("/bin/driver-program", compiled("driver-program.c", *flags), 0o755)
        self.ldconfig("new" if is_debian else "compat")

    def ldconfig(self, form="new"):
        self.machine.run("chroot", self.rootfs, "/sbin/ldconfig", "-c", form, check=True)

    def add_needs_of(self, *files):
        for path in needed_by(*files):
            self.copy(path, f"{MULTIARCH}/{os.path.basename(path)}")

    def add_libraries(self, *names):
        for name in names:
            self.copy(system_library(name), f"{MULTIARCH}/{name}")
        self.add_needs_of(*map(system_library, names))
        self.ldconfig()

    def add_compat(self, cached=False):
        """As in NVIDIA's images, where /usr/local/cuda is an alternative."""
        self.link("/usr/local/cuda", "/etc/alternatives/cuda")
        self.link("/etc/alternatives/cuda", "/usr/local/cuda-13.2")
        for stem in ("libcuda", "libnvidia-ptxjitcompiler"):
            source = need_tool(f"cuda-compat/cuda-compat/{stem}.so.*.*")
            self.copy(source, f"/usr/local/cuda-13.2/compat/{source.name}")
            self.link(f"/usr/local/cuda-13.2/compat/{stem}.so.1", source.name)
            self.link(f"/usr/local/cuda-13.2/compat/{stem}.so", f"{stem}.so.1")
        if cached:
            self.write("/etc/ld.so.conf.d/00-compat.conf", f"{COMPAT}\n")
            self.ldconfig()

    def add_layer(self, directory):
        """Puts a directory that is too big to copy under the image, as a container engine would."""
        self._own()
        upper, work = f"{self.rootfs}-upper", f"{self.rootfs}-work"
        options = f"lowerdir={directory},upperdir={upper},workdir={work}"
        self.machine.path(self.rootfs).rename(self.machine.path(upper))
        self.machine.run("mkdir", self.rootfs, work, check=True)
        self.machine.run("mount", "-t", "overlay", "-o", options, "overlay", self.rootfs, check=True)
        self.owner = 0

    def _own(self):
        if self.owner:
            self.machine.run("chown", "-hR", f"{self.owner}:{self.owner}", self.rootfs, check=True)

    def command(self, script, capabilities=None, gpus="0", **env):
        """Returns the command line, and the options with which the machine runs it."""
        env = {"NVIDIA_VISIBLE_DEVICES": gpus, "NVIDIA_DRIVER_CAPABILITIES": capabilities, **env}
        if capabilities is None and self.enroot:
            env["NVIDIA_DRIVER_CAPABILITIES"] = "compute,utility"
        lines = [f"{name}={value}" for name, value in env.items() if value is not None]
        script = f"export PATH=/usr/bin:/bin:/sbin; set -e; {script}"
        self._own()
        if self.enroot:
            # The stand-in gives the image's variables only to hooks.
            exports = "".join(f"export {shlex.quote(line)}; " for line in lines)
            argv = self.enroot.command(exports + script, lines, self.remap_root)
            return argv, {"user": USER, "env": self.enroot.env}
        self.bundle.process["env"][1:] = lines
        argv = self.bundle.save(script)
        config = self.machine.path(f"{self.bundle.directory}/config.json")
        spec = json.loads(config.read_text())
        spec["root"]["readonly"] = self.read_only
        config.write_text(json.dumps(spec))
        return argv, {}

    def run(self, *arguments, **env):
        argv, options = self.command(*arguments, **env)
        return self.machine.run(*argv, **options)

    def pause(self, script, *arguments, **env):
        """Starts the container, and returns a function that has it run the script and returns the output."""
        argv, options = self.command(f"echo up; read go; {script}", *arguments, **env)
        process = self.machine.spawn(*argv, **options)
        while (line := process.stdout.readline()) != "up\n":
            assert line.startswith(("time=", "devhook: warning", " ")), line

        def resume():
            print(file=process.stdin, flush=True)
            return process.stdout.read().splitlines()

        return resume

    def sharing_root(self):
        other = Job.__new__(Job)
        vars(other).update(vars(self))
        if self.bundle:
            other.bundle = Bundle(self.machine)
            self.machine.run("mount", "--bind", self.rootfs, other.bundle.rootfs, check=True)
            if self.route == "wrapper":
                other.bundle.through_wrapper()
        return other
