"""Whatever an image has where devhook reads or writes, the host is unchanged and the start ends."""

import os
import random
import struct
import time

import pytest

from .hosts import HOSTS_CUDA, MULTIARCH, version
from .jobs import COMPAT, Job, said
from .test_support import SOCKETS, add_socket

VICTIM = "/srv/work/victim"
FILES = (
    "/etc/ld.so.cache",
    "/etc/ld.so.conf",
    "/etc/OpenCL/vendors/nvidia.icd",
    f"{COMPAT}/libcuda.so.595.45.04",
    "/opt/path/libcuda.so.1",
)
DIRECTORIES = (
    "/etc/ld.so.conf.d",
    "/etc/OpenCL",
    "/etc/vulkan",
    "/usr/share",
    "/usr/lib/firmware",
    "/usr/lib32",
    "/usr/lib/i386-linux-gnu",
    "/run",
    "/var/run",
    "/tmp/nvidia-mps",
)
# Without these an image runs no glibc program, so they are tried apart from the rest.
VITAL = ("/etc", MULTIARCH, "/usr/bin", f"{MULTIARCH}/libcuda.so.1", "/.devhook-driver")
KINDS = ("absolute", "climbing", "through proc", "to a volume", "loop", "fifo", "garbage", "directory")


def spoil(job, path, kind):
    victim = VICTIM + ("/file" if path in FILES or ".so." in path.removesuffix(".conf.d") else "")
    targets = {
        "absolute": victim,
        "climbing": "../" * 12 + victim,
        "through proc": f"/proc/self/root{victim}",
        "to a volume": victim.replace(VICTIM, "/volume"),
        "loop": os.path.basename(path),
    }
    if kind in targets:
        job.link(path, targets[kind])
    elif kind == "fifo":
        os.mkfifo(job.vacate(path))
    elif kind == "garbage":
        job.write(path, random.Random(path).randbytes(4096))
    else:
        job.vacate(path).mkdir()


def start_harmlessly(job, script):
    machine = job.machine
    if job.bundle:
        job.bundle.mounts.append({"destination": "/volume", "source": VICTIM, "options": ["rbind"]})
    listing = ("find", VICTIM, "/etc/ld.so.cache", "/etc/ld.so.conf.d", "-printf", "%p %y %s %i %C@\n")
    before, started = (machine.state(), machine.run(*listing).stdout), time.monotonic()

    done = job.run(script, "all", LD_LIBRARY_PATH="/opt/path")

    assert time.monotonic() - started < 15
    assert (machine.state(), machine.run(*listing).stdout) == before
    assert "cannot go on" not in done.stderr, done.stderr
    return done


@pytest.fixture
def machine(machine):
    machine.write(f"{VICTIM}/file", "the host's", 0o666)
    machine.path(VICTIM).chmod(0o777)
    machine.write(f"/usr/lib/firmware/nvidia/{version()}/gsp_tu10x.bin", "")
    for path in (*SOCKETS, "/tmp/nvidia-mps/control"):
        add_socket(machine, path)
    return machine


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("paths", [FILES, DIRECTORIES], ids=["files", "directories"])
@pytest.mark.parametrize("route", ["hook", "enroot"])
def test_oddity_beside_the_libraries_does_not_stop_a_start(machine, route, paths, kind):
    job = Job(machine, route)
    for path in paths:
        spoil(job, path, kind)

    done = start_harmlessly(job, f"[ -s {MULTIARCH}/libcuda.so.1 ]")

    said(done)


@pytest.mark.parametrize("kind", ["absolute", "to a volume", "loop", "fifo", "garbage"])
@pytest.mark.parametrize("path", VITAL)
def test_oddity_in_the_libraries_way_starts_or_refuses(machine, path, kind):
    job = Job(machine)
    spoil(job, path, kind)

    done = start_harmlessly(job, "true")

    assert done.returncode == 0 or "devhook: refusing" in done.stderr or "devhook" not in done.stderr


@pytest.mark.parametrize("damage", ["empty", "cut short", "endless count", "wild offsets", "huge"])
def test_damaged_cache_leaves_the_driver_loadable(machine, damage):
    job = Job(machine)
    cache = job.path("/etc/ld.so.cache")
    good = cache.read_bytes()
    damaged = {
        "empty": b"",
        "cut short": good[:100],
        "endless count": good[:20] + b"\xff" * 4 + good[24:],
        "wild offsets": good[:52] + struct.pack("=II", 2**31, 2**31) + good[60:],
        "huge": good,
    }
    cache.write_bytes(damaged[damage])
    if damage == "huge":
        os.truncate(cache, 2**34)

    assert said(start_harmlessly(job, "driver-program cuda")) == [HOSTS_CUDA]


@pytest.mark.parametrize("kind", ["absolute", "fifo", "garbage"])
def test_oddities_do_not_stop_a_start_through_the_wrapper(machine, kind):
    job = Job(machine, "wrapper")
    for path in (*FILES, "/etc/ld.so.conf.d", "/etc/vulkan", "/usr/share", "/run"):
        spoil(job, path, kind)

    said(start_harmlessly(job, f"[ -s {MULTIARCH}/libcuda.so.1 ]"))
